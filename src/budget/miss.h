/*
 * Allocation's slow path. It tries, in order: the arenas and the heap; uses that have completed;
 * other threads' caches; growth within the budget; the wait queue.
 */
#ifndef PINPOOL_BUDGET_MISS_H
#define PINPOOL_BUDGET_MISS_H

#include "budget/queue.h"

/* Takes back the blocks that were withheld for children that have exited. */
void pp_budget_review_withheld(struct budget *budget);

/* Blocks until it is served or refused. After CANCELLED, release its block if it has one. */
pinpool_status pp_request_run(struct request *request);

/*
 * The same for a caller with its own loop, and its own clock. It steps while the status is
 * NO_ROOM_YET, and may give up at any time. The end takes the last status, and gives the final one.
 */
pinpool_status pp_request_begin(struct request *request, int64_t now);
pinpool_status pp_request_step(struct request *request, int64_t now);
pinpool_status pp_request_end(struct request *request, pinpool_status status);

/* For a channel or a registration that was served: call it once the memory is pinned, or not. */
void pp_request_end_turn(struct request *request);

#endif
