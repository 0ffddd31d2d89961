/* Events that are not in use, kept per context: an event only works on its context's streams. */
#ifndef PINPOOL_STREAM_EVENT_POOL_H
#define PINPOOL_STREAM_EVENT_POOL_H

#include "base/hash.h"
#include "base/list.h"
#include "base/lock.h"
#include "gpu/gpu.h"

/* An event, and while it is in flight, whose use it marks. */
struct use {
    struct list link;
    gpu_event event;
    void *owner;    /* NULL for a fence, and once a later use has taken its place */
    uint64_t fence; /* its position, or 0 if this is no fence */
    int64_t tick;   /* of its record */
    struct hash_node by_owner;
};

struct event_pool {
    struct event_pool *next;
    gpu_context context;
    uint64_t context_id; /* handles are reused, ids are not */
    struct list spare;
};

struct event_pools {
    struct lock lock; /* RANK_EVENTS: guards the pools */
    struct event_pool *first;
    _Atomic size_t events;
};

static inline struct use *use_at(struct list *node)
{
    return CONTAINER_OF(node, struct use, link);
}

/* If so, its events are gone and must not be named to the driver. */
static inline bool event_pool_has_ended(const struct event_pool *pool)
{
    return pp_gpu_context_has_ended(pool->context, pool->context_id);
}

void pp_event_pools_init(struct event_pools *pools);
/* Every use has been put back. */
void pp_event_pools_destroy(struct event_pools *pools);
/* Destroys the spare events. */
void pp_event_pools_trim(struct event_pools *pools);

pinpool_status pp_event_pool_for(struct event_pools *pools, gpu_stream stream,
                                 struct event_pool **pool);
pinpool_status pp_event_pool_get(struct event_pools *pools, struct event_pool *pool,
                                 struct use **use);
/* Empties uses. */
void pp_event_pool_put(struct event_pools *pools, struct event_pool *pool, struct list *uses);

#endif
