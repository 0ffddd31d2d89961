/* Whether waiting can help a request: what the heap would offer once blocks have come back. */
#ifndef PINPOOL_ARENA_FORECAST_H
#define PINPOOL_ARENA_FORECAST_H

#include "arena/heap.h"
#include "arena/size_class.h"

/*
 * Whether the shape could be served if every block came back, except those with one of the state
 * bits in staying. That is from a slot or a run, or by replacing idle memory within the budget.
 * May visit every block, so it is for requests that have met the budget.
 */
bool pp_forecast_room(struct heap *heap, const struct shape *shape, uint64_t staying,
                      size_t budget);

/*
 * Keeps such room for a waiter, from all who came after it: the first place that will do, after
 * skipping so many. False if there is none, or if an earlier waiter has a claim; there is one claim
 * at a time. Either way the waiter's last claim is over.
 */
bool pp_forecast_claim(struct heap *heap, const struct shape *shape, uint64_t staying,
                       size_t budget, unsigned skip);
void pp_forecast_drop_claim(struct heap *heap, const struct shape *shape);

#endif
