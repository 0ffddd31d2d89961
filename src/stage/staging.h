/*
 * What a pool keeps for its transfers: for each device a thread pool, and copy streams.
 *
 * A copy stream serves one transfer at a time, and stays with the caller's stream until that
 * transfer has completed. So a stream that is behind never has more than one transfer's slices
 * pending, and keeps no copy stream from others.
 */
#ifndef PINPOOL_STAGE_STAGING_H
#define PINPOOL_STAGE_STAGING_H

#include "gpu/copy.h"
#include "stage/host_copy.h"
#include "stage/slices.h"
#include "stage/thread_pool.h"

struct copy_stream {
    struct copy_stream *next;
    atomic_bool taken; /* whoever sets it owns the rest */
    uint64_t served;   /* the id of the caller's stream */
    gpu_stream stream;
    gpu_event begun; /* on the caller's stream */
    gpu_event ended;
    gpu_event copied[MAX_SLICES]; /* made on need */
};

/* One context's. Device states and copy streams are only ever added, at the front. */
struct device_state {
    struct device_state *next;
    gpu_context context;
    uint64_t context_id;
    struct thread_pool threads;
    _Atomic(struct copy_stream *) copy_streams;
    struct copier to_slices;
    struct copier from_slices;
};

/* A small pool of ordinary memory, for private copies of uploads. NULL if it cannot be made. */
pinpool_pool *pp_staging_scratch(pinpool_pool *pool);
pinpool_status pp_staging_device(pinpool_pool *pool, gpu_context context, uint64_t context_id,
                                 struct device_state **state);
/* Needs the device's context. The copy stream's last transfer has completed. */
pinpool_status pp_staging_take_stream(struct device_state *state, struct polling polling,
                                      uint64_t stream_id, struct copy_stream **copy_stream);
/* Waits without keeping a processor busy. A thread with an interrupt check never waits long here.
 */
pinpool_status pp_await_sleeping(struct polling polling, gpu_event event);

#endif
