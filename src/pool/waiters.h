/*
 * The allocations that wait at the budget, in order of arrival.
 *
 * The first in line tries whenever something changes. A patient request, one that also waits for
 * other threads' frees, tries only when it is first. An impatient one must not be held up by those
 * frees, nor by a stream that it has no need of, so it may take what is left each time the first
 * has tried and failed: that is, what no earlier waiter has claimed.
 */
#ifndef PINPOOL_POOL_WAITERS_H
#define PINPOOL_POOL_WAITERS_H

#include "base/list.h"
#include "base/lock.h"

struct waiters {
    _Atomic size_t count; /* every free reads this */
    _Atomic uint64_t cancellations;
    _Alignas(CACHE_LINE) struct lock lock; /* RANK_WAITERS: guards the rest, and each waiter */
    struct list line;
    uint64_t clock;      /* orders attempts and arrivals */
    uint64_t first_miss; /* when the first in line began its last failed attempt */
    uint64_t total;
};

struct waiter {
    struct list link;
    pthread_cond_t wakeup;
    bool woken;
    bool patient;
    uint64_t cancellations; /* when its call began */
    uint64_t since;         /* its arrival, or the start of its last attempt */
};

enum turn { TURN_FIRST, TURN_LEFTOVERS, TURN_NONE, TURN_CANCELLED };

void pp_waiters_init(struct waiters *waiters);
void pp_waiters_destroy(struct waiters *waiters);
/* Tells the first in line that memory may have come back. */
void pp_waiters_notify(struct waiters *waiters);
void pp_waiters_cancel(struct waiters *waiters);
/* Gives the number in line. Once that is 0, no earlier waiter will touch the pool again. */
size_t pp_waiters_usage(struct waiters *waiters, uint64_t *total);

/* The caller sets patient and cancellations. */
void pp_waiter_join(struct waiters *waiters, struct waiter *waiter);
enum turn pp_waiter_begin_turn(struct waiters *waiters, struct waiter *waiter);
/* Ends a turn that gave no block, and sleeps until woken or until the given time. */
void pp_waiter_rest(struct waiters *waiters, struct waiter *waiter, enum turn turn, int64_t until);
void pp_waiter_leave(struct waiters *waiters, struct waiter *waiter);

#endif
