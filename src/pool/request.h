/* An allocation that has missed the thread's cache. miss.c tries for it, and line.c waits. */
#ifndef PINPOOL_POOL_REQUEST_H
#define PINPOOL_POOL_REQUEST_H

#include "pool/pool.h"

struct request {
    pinpool_pool *pool;
    struct thread_cache *cache;
    struct shape shape;
    int64_t timeout_ms;
    int64_t started;
    int64_t deadline;
    int64_t traced_until; /* of its wait */
    uint64_t cancellations;
    bool uses_in_flight;     /* at its last poll */
    struct dossier *dossier; /* in the debug mode */
    struct waiter *waiter;   /* while it is in line */
    void *ptr;               /* the result */
};

static inline bool is_settled(const struct request *request, pinpool_status status)
{
    return status != PINPOOL_OK || request->ptr;
}

/* For both, OK with no result means that the pool is at its budget. Only the first polls. */
pinpool_status pp_request_attempt(struct request *request);
pinpool_status pp_request_take_or_grow(struct request *request, bool overtaking);

/* Waits at the budget, if that can help, until the request is settled. */
pinpool_status pp_request_wait(struct request *request);
/* Inside an interrupt check, takes the thread's waiting request out of the line meanwhile. */
void pp_request_make_way(void);

#endif
