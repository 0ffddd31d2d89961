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

#endif
