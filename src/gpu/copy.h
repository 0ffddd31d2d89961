/* Copies, and what they need to know. */
#ifndef PINPOOL_GPU_COPY_H
#define PINPOOL_GPU_COPY_H

#include "gpu/gpu.h"

/* Relaxed capture mode and a context, which every call below needs. */
struct gpu_scope {
    int outer_mode;
    gpu_context context;
};

/* For a copy on a stream, which any context may enqueue: the stream's, if the thread has none. */
pinpool_status pp_gpu_enter_for(struct gpu_scope *scope, gpu_stream stream);
void pp_gpu_leave(const struct gpu_scope *scope);

/* Makes the stream's later work wait for the event's last record. */
pinpool_status pp_gpu_order_after(gpu_stream stream, gpu_event event);
/* It may keep a processor busy, as the context's flags say. */
pinpool_status pp_gpu_await_stream(gpu_stream stream);
pinpool_status pp_gpu_is_idle(gpu_stream stream, bool *idle);
pinpool_status pp_gpu_is_complete(gpu_event event, bool *complete);

enum gpu_memory { GPU_MEMORY_ORDINARY, GPU_MEMORY_PINNED, GPU_MEMORY_DEVICE /* or managed */ };

/* The allocation, pin or reserved range around an address. It is empty for ordinary memory. */
struct gpu_region {
    enum gpu_memory kind;
    uintptr_t start;
    size_t size;
    bool is_managed;
};

pinpool_status pp_gpu_locate(uintptr_t address, struct gpu_region *region);

static inline bool gpu_region_has(const struct gpu_region *region, uintptr_t address, size_t size)
{
    return address - region->start < region->size &&
           size <= region->size - (address - region->start);
}

enum gpu_direction { GPU_TO_DEVICE, GPU_TO_HOST };
enum { MAX_GPU_COPIES = 256 };

/* Copies that are enqueued together, and may run in any order. */
struct gpu_copies {
    enum gpu_direction direction;
    bool is_pinned; /* CUDA's batch call is slow for ordinary memory */
    size_t count;
    size_t enqueued; /* after a failure, the next is the one that failed */
    uintptr_t devices[MAX_GPU_COPIES];
    void *hosts[MAX_GPU_COPIES];
    size_t sizes[MAX_GPU_COPIES];
};

static inline void gpu_copies_begin(struct gpu_copies *copies, enum gpu_direction direction,
                                    bool is_pinned)
{
    copies->direction = direction;
    copies->is_pinned = is_pinned;
    copies->count = 0;
}

static inline void gpu_copies_add(struct gpu_copies *copies, uintptr_t device, void *host,
                                  size_t size)
{
    copies->devices[copies->count] = device;
    copies->hosts[copies->count] = host;
    copies->sizes[copies->count++] = size;
}

/* INVALID if CUDA refuses the addresses. */
pinpool_status pp_gpu_copy(struct gpu_copies *copies, gpu_stream stream);
/*
 * Enqueues uploads whose sources CUDA has read when this returns. False if it cannot, as on an old
 * driver or the legacy stream. CUDA does not check that the targets are device memory.
 */
bool pp_gpu_copy_reading_now(struct gpu_copies *copies, gpu_stream stream);

#endif
