/* The one way to wait for something that nothing announces, such as a stream's progress. */
#ifndef PINPOOL_POOL_POLLING_H
#define PINPOOL_POOL_POLLING_H

#include "base/clock.h"

#include <pinpool.h>
#include <stdbool.h>

/* A copy of one that has not paused yet is another wait, which the same cancellation ends. */
struct polling {
    pinpool_pool *pool;
    const char *what; /* for the message; NULL if pinpool_cancel_waits does not end it */
    int64_t deadline;
    bool is_interruptible;
    bool spins;             /* as pp_backoff_spin does */
    uint64_t cancellations; /* when it began */
    struct backoff backoff;
};

/* Until pp_polling_end, destroying the pool gives BUSY. */
struct polling pp_polling_begin(pinpool_pool *pool, const char *what, int64_t deadline);
/* From here on another thread may destroy the pool. */
void pp_polling_end(const struct polling *polling);
/* CANCELLED after pinpool_cancel_waits or an interrupt; or TIMEOUT, with no message. */
pinpool_status pp_polling_check(const struct polling *polling);
/* The same, but if it is OK this sleeps until the next look is due. */
pinpool_status pp_polling_pause(struct polling *polling);

#endif
