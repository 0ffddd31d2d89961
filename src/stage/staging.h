/* What a pool keeps for its transfers: helper threads, and events. */
#ifndef PINPOOL_STAGE_STAGING_H
#define PINPOOL_STAGE_STAGING_H

#include "gpu/copy.h"
#include "pool/pool.h"
#include "stage/host_copy.h"
#include "stage/thread_pool.h"

enum { MAX_STEPS_IN_FLIGHT = 8 };

/*
 * One transfer's events. After an upload they stay with its stream until that has completed. So a
 * stream that is behind never has more than one transfer's slices pending.
 */
struct event_set {
    struct event_set *next;
    gpu_context context;
    uint64_t context_id;
    atomic_bool taken; /* whoever sets it owns the rest */
    uint64_t stream_id;
    bool is_pending; /* the last transfer may not have reached ended */
    gpu_event ended;
    gpu_event steps[MAX_STEPS_IN_FLIGHT];
};

struct staging {
    struct thread_pool threads;
    struct pool_client client;
    _Atomic(struct event_set *) event_sets; /* only ever added to, at the front */
    _Atomic(pinpool_pool *) scratch;
    struct copier to_slices;
    struct copier from_slices;
};

/* NULL if memory ran out. */
struct staging *pp_staging_of(pinpool_pool *pool);
/* A small pool of ordinary memory, for private copies of uploads. NULL if it cannot be made. */
pinpool_pool *pp_staging_scratch(pinpool_pool *pool);
/* Waits for the stream's last upload. To give the events back, clear taken. */
pinpool_status pp_staging_take_events(struct staging *staging, struct polling polling,
                                      gpu_stream stream, struct event_set **events);

#endif
