/* Whether waiting can help a request: what the heap would offer once blocks have come back. */
#ifndef PINPOOL_ARENA_FORECAST_H
#define PINPOOL_ARENA_FORECAST_H

#include "arena/heap.h"
#include "arena/size_class.h"

/*
 * Whether the shape could be served if every block came back, except those with one of the state
 * bits in staying. That is from a slot or a run, or by replacing idle chunks within the budget.
 * May visit every block, so it is for requests that have met the budget.
 */
bool pp_forecast_room(struct heap *heap, const struct shape *shape, uint64_t staying,
                      size_t budget);

/*
 * Keeps for the first waiter the room that pending blocks alone will make, if they will. Otherwise
 * later, smaller requests could take each piece as it came back, for ever. Replaces the last claim.
 */
void pp_forecast_claim(struct heap *heap, const struct shape *shape, size_t budget);
void pp_forecast_drop_claim(struct heap *heap);

#endif
