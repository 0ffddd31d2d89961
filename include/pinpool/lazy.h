/*
 * Lazy records, for a framework that may name a stream before it enqueues the work, as PyTorch
 * does. A named stream is recorded when the block is freed, so it must live until then.
 *
 *   cutorch                          at::HostAllocator      here
 *   THCCachingHostAllocator          getHostAllocator       pinpool_lazy_default
 *   its malloc and free              allocate, the deleter  pinpool_lazy_alloc, pinpool_lazy_free
 *   recordEvent, THCudaHostRecord    record_event           pinpool_lazy_record
 *   emptyCache                       empty_cache            pinpool_lazy_flush, then pinpool_trim
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_LAZY_H
#define PINPOOL_LAZY_H

#include <pinpool.h>

/* A flag for pinpool_lazy_adopt: the block may outlive the streams that are named for it. */
#define PINPOOL_LAZY_RECORD_AT_ONCE 1U

#ifdef __cplusplus
extern "C" {
#endif

/* A stream, with what another thread would need to record on it. */
typedef struct pinpool_device_stream {
    struct CUstream_st *stream; /* NULL is the legacy stream, however the caller is compiled */
    int64_t device;             /* whose legacy stream is meant; for other streams only a hint */
} pinpool_device_stream;

/*
 * Allocates as pinpool_alloc does, a block that only pinpool_lazy_free may free. If it is live at a
 * fork, its memory is not reused until the child and its own children exit or exec. Each such child
 * costs the parent a descriptor. The memory is unpinned instead: in a trim, near the budget, and
 * when the pool grows beside much of it.
 */
PINPOOL_API pinpool_status pinpool_lazy_alloc(pinpool_pool *pool, size_t size, void **ptr);

/*
 * Allocates count such blocks, or none. What the pool's free memory cannot hold is pinned in one
 * call, so the blocks take little more than their sizes. Each is freed on its own.
 */
PINPOOL_API pinpool_status pinpool_lazy_alloc_batch(pinpool_pool *pool, const size_t *sizes,
                                                    size_t count, void **ptrs);

/*
 * Makes the live block at ptr such a block from now on. With PINPOOL_LAZY_RECORD_AT_ONCE it is kept
 * for forked children, but its records are not put off. No other call on the block may run beside
 * this one. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_lazy_adopt(void *ptr, unsigned flags);

/*
 * Says that work on stream uses the block around ptr, until that is freed. It records at once, as
 * pinpool_record does, under capture, on a per-thread stream, and for a block that is not lazy.
 * The legacy stream means two: that of the device's primary context, and that of the context which
 * is current at the free. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_lazy_record(const void *ptr, pinpool_device_stream stream);

/*
 * Waits as pinpool_wait does, and also for the work so far on the streams that were named since the
 * last such wait. Gives BUSY while one of them is capturing. In a forked child it gives OK if the
 * block was known to have no use at the fork, and otherwise FORKED. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_lazy_wait(const void *ptr, int64_t timeout_ms);

/*
 * Waits for all work on every GPU, for memory whose uses nobody has named. It breaks no capture,
 * but stalls other threads' CUDA calls, as pinpool_free_host does.
 */
PINPOOL_API pinpool_status pinpool_lazy_synchronize(void);

/*
 * Records on the streams named for the block, and on count more, and frees it. Any block will do,
 * but no per-thread stream.
 * If one of them is capturing now, the record and the free are put off until a pinpool_lazy_flush
 * after that capture. This makes CUDA calls, so it is not for a host function. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_lazy_free(void *ptr, const pinpool_device_stream *more,
                                             size_t count);

/* Finishes the frees that were put off, where it can. pinpool_lazy_alloc and _free call it too. */
PINPOOL_API void pinpool_lazy_flush(void);

/*
 * As pinpool_default; but if it makes the pool, and neither options nor PINPOOL_CONF names a
 * source, that is shared_or_hostalloc.
 */
PINPOOL_API pinpool_status pinpool_lazy_default(const char *options, pinpool_pool **pool);

/* Gives the present epoch, a number that each fork raises. Only later forks are followed. */
PINPOOL_API uint32_t pinpool_lazy_fork_epoch(void);

/*
 * Gives nonzero while a child that was forked between two epochs, or a child of that one, has
 * neither exited nor called exec. It is for shared memory that is no pool's.
 */
PINPOOL_API int pinpool_lazy_child_runs(uint32_t since, uint32_t until);

/* Gives how many blocks were reused while a forked child could read them, which is always 0. */
PINPOOL_API uint64_t pinpool_lazy_taken_from_children(void);

/*
 * Names streams that last until pinpool_shutdown. While one of them is busy, no pool unpins idle
 * memory merely because it grows, since that would wait for the stream.
 */
PINPOOL_API pinpool_status pinpool_lazy_watch(const pinpool_device_stream *streams, size_t count);

#ifdef __cplusplus
}
#endif

#endif
