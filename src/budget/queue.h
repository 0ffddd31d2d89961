/*
 * The one queue of requests that have met the budget, in order of arrival.
 *
 * Whichever thread comes by serves the whole queue from free memory, and reviews each waiter's
 * plan. So nobody depends on another waiter's thread being scheduled. Only growth, and taking a
 * slice, are left to a waiter's own thread, and its room is kept meanwhile.
 *
 * A request that waits for frees is served in its turn. Any other takes what earmarks leave.
 */
#ifndef PINPOOL_BUDGET_QUEUE_H
#define PINPOOL_BUDGET_QUEUE_H

#include "budget/request.h"

/* A waiter takes a step at least this often. A review can walk the whole heap. */
#define REVIEW_PERIOD (20 * MILLISECOND)

void pp_queue_init(struct wait_queue *queue);
void pp_queue_destroy(struct wait_queue *queue);
/* Tells the first waiter that memory may have come back. */
void pp_queue_notify(struct wait_queue *queue);
void pp_queue_cancel(struct wait_queue *queue);

struct queue_usage {
    size_t length; /* includes those that have their verdict, and have yet to leave */
    size_t waiting;
    uint64_t total_waits;
};

struct queue_usage pp_queue_usage(struct wait_queue *queue);

/* Joins at the back; or just before outer, if that is not NULL, and with its arrival. */
void pp_queue_join(struct request *request, struct request *outer);
/* Serves everyone, and gives this request's verdict. Its step lasts until pp_queue_end_step. */
pinpool_status pp_queue_serve(struct request *own, int64_t now);
pinpool_status pp_queue_end_step(struct request *request, int64_t now);
/* Whether the next step is due: it has been settled or woken, or its review period is over. */
bool pp_queue_is_due(struct request *request, int64_t now);
/* Sleeps until it is woken, or until then. */
void pp_queue_rest(struct request *request, int64_t until);
/* Its overdraft was refused, so the queue judges it by the share from now on. */
void pp_queue_note_full_host(struct request *request);
void pp_queue_leave(struct request *request);

#endif
