/* Copies, and the streams that the library makes for them. */
#ifndef PINPOOL_GPU_COPY_H
#define PINPOOL_GPU_COPY_H

#include "gpu/gpu.h"

/* Relaxed capture mode and a context, which every call below needs. */
struct gpu_scope {
    int outer_mode;
    gpu_context context;
};

/* context may be NULL, for the thread's own. */
pinpool_status pp_gpu_enter(struct gpu_scope *scope, gpu_context context);
/* For a copy on a stream, which any context may enqueue: the stream's, if the thread has none. */
pinpool_status pp_gpu_enter_for(struct gpu_scope *scope, gpu_stream stream);
void pp_gpu_leave(const struct gpu_scope *scope);

/* It is not ordered with the legacy stream. */
pinpool_status pp_gpu_create_stream(gpu_stream *stream);
void pp_gpu_destroy_stream(gpu_stream stream);
/* Makes the stream's later work wait for the event's last record. */
pinpool_status pp_gpu_order_after(gpu_stream stream, gpu_event event);
/* These keep a processor busy while they wait. */
pinpool_status pp_gpu_await_stream(gpu_stream stream);
pinpool_status pp_gpu_await_event(gpu_event event);
pinpool_status pp_gpu_is_complete(gpu_event event, bool *complete);

enum gpu_memory { GPU_MEMORY_ORDINARY, GPU_MEMORY_PINNED, GPU_MEMORY_DEVICE /* or managed */ };

pinpool_status pp_gpu_classify(const void *address, enum gpu_memory *kind);
/* INVALID if CUDA refuses the addresses. */
pinpool_status pp_gpu_copy_to_device(void *device, const void *host, size_t size,
                                     gpu_stream stream);
pinpool_status pp_gpu_copy_to_host(void *host, const void *device, size_t size, gpu_stream stream);

#endif
