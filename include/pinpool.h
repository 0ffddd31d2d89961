/*
 * pinpool: a caching allocator for pinned host memory, with stream-ordered release.
 *
 * Allocate, fill, enqueue the copy, then call pinpool_free_async. The block is handed out again
 * only once the copy has completed. Every call is thread-safe unless its comment says otherwise.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_H
#define PINPOOL_H

#include <stddef.h>
#include <stdint.h>

#define PINPOOL_VERSION_MAJOR 1
#define PINPOOL_VERSION_MINOR 2
#define PINPOOL_VERSION_PATCH 0

/* Values of timeout_ms, beside 0 (never wait) and a number of milliseconds. */
#define PINPOOL_WAIT_FOREVER ((int64_t)-1)
#define PINPOOL_WAIT_DEFAULT ((int64_t)-2)

/* A flag for pinpool_register: neither the GPU nor the CPU will write to the memory. */
#define PINPOOL_REGISTER_READ_ONLY 1U

/* With debug=on a freed block is filled with these 16 bits: NaN as any float of 2 to 8 bytes. */
#define PINPOOL_POISON 0x7ff5

#if defined(__GNUC__)
#define PINPOOL_API __attribute__((visibility("default")))
#else
#define PINPOOL_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* What cudaStream_t and CUstream point to. */
struct CUstream_st;

typedef struct pinpool_pool pinpool_pool;

/* After any status but PINPOOL_OK, pinpool_last_error has the details. */
typedef enum pinpool_status {
    PINPOOL_OK = 0,
    PINPOOL_ERR_INVALID = 1,         /* a bad argument or option */
    PINPOOL_ERR_UNKNOWN_POINTER = 2, /* not a live block of any pool */
    PINPOOL_ERR_BUDGET = 3,          /* no room under max_pinned, and waiting would not help */
    PINPOOL_ERR_TIMEOUT = 4,         /* the time ran out first */
    PINPOOL_ERR_CANCELLED = 5,       /* by pinpool_cancel_waits, or pinpool_set_interrupt */
    PINPOOL_ERR_NO_MEMORY = 6,       /* the host or the driver refused */
    PINPOOL_ERR_NO_DEVICE = 7,       /* there is no driver, or no such GPU */
    PINPOOL_ERR_CUDA = 8,            /* a CUDA call failed, or the device was reset */
    PINPOOL_ERR_BUSY = 9,            /* something else is still using it */
    PINPOOL_ERR_FORKED = 10,         /* the pool belongs to the parent process */
    PINPOOL_ERR_UNSUPPORTED = 11,    /* not with this driver, or not under capture */
    PINPOOL_ERR_IO = 12              /* a file or a channel failed */
} pinpool_status;

/* This struct only ever grows at its end. */
typedef struct pinpool_block {
    void *base;
    size_t size;      /* as asked for */
    void *device_ptr; /* base as a kernel addresses it; NULL on the pageable source */
    pinpool_pool *pool;
} pinpool_block;

/* This struct only ever grows at its end. Exact whenever no other call is running. */
typedef struct pinpool_stats {
    uint64_t live_bytes;         /* allocated and not freed, as asked for */
    uint64_t pending_bytes;      /* freed, with a stream still to finish; as asked for */
    uint64_t held_bytes;         /* freed, with no end in sight; as asked for */
    uint64_t cached_bytes;       /* pinned and free */
    uint64_t largest_free_bytes; /* the longest free run of pages */
    uint64_t pinned_bytes;
    uint64_t peak_pinned_bytes;
    uint64_t total_pinned_bytes; /* ever pinned */
    uint64_t pin_calls;
    uint64_t unpin_calls;
    uint64_t max_pinned_bytes; /* the budget; if it is the default, live blocks may exceed it */
    uint64_t reserved_bytes;
    uint64_t metadata_bytes; /* ordinary memory spent on bookkeeping */
    uint64_t live_blocks;
    uint64_t total_blocks;      /* ever allocated */
    uint64_t waiters;           /* calls waiting at the budget now */
    uint64_t total_waits;       /* calls that ever waited there */
    uint64_t streams;           /* streams with uses in flight */
    uint64_t events;            /* CUDA events that the pool owns */
    uint64_t event_queries;     /* ever made */
    uint64_t writes_after_free; /* ever found; only debug=on looks for them */
} pinpool_stats;

/* What a pool chose, and what it knew of the host. This struct only ever grows at its end. */
typedef struct pinpool_description {
    const char *source; /* the one that it pins with, so never "auto"; these texts are constants */
    int64_t device;     /* -1 before the first pin, and on the pageable source */
    int64_t numa_node;  /* that its memory is asked for on; -1 while that is left to the kernel */
    uint64_t ram_bytes;
    uint64_t cgroup_limit_bytes; /* 0 if there is none */
    uint64_t ranks;              /* on this host, which share the default budget */
    const char *ranks_from;      /* the launcher's variable, or NULL */
    const char *source_reason;   /* why auto or shared_or_hostalloc uses that source, or NULL */
} pinpool_description;

/* A point on a stream. A plain value: copy it freely, and never release it. {0, 0} is reached. */
typedef struct pinpool_fence {
    uint64_t timeline; /* the same for one stream's fences outside capture, and never another's */
    uint64_t position; /* rises along the timeline: a fence that is reached implies all below it */
} pinpool_fence;

/*
 * Makes a pool. options is NULL, or a string such as "max_pinned=4G,reserve=256M". CUDA is not
 * touched before the first pin, unless the options name a reserve, a device, or a source that a
 * driver may lack.
 */
PINPOOL_API pinpool_status pinpool_create(const char *options, pinpool_pool **pool);

/*
 * Gives the process's own pool, making it on first use. The environment's PINPOOL_CONF wins over
 * options. Once the pool exists, NULL or the same settings return it, and others give BUSY.
 */
PINPOOL_API pinpool_status pinpool_default(const char *options, pinpool_pool **pool);

/*
 * Waits for pending blocks, then releases everything. Gives BUSY, and leaves the pool usable, while
 * it has live blocks, waiters, staged copies, channels, registrations, or blocks that a graph
 * holds. After any other status the pool is gone. Frees may run beside this call; no other call on
 * the pool may. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_destroy(pinpool_pool *pool);

/*
 * Destroys the default pool and frees the library's globals. Gives BUSY, changing nothing, while
 * another pool exists. No other call may run beside it. The library can be used again afterwards.
 */
PINPOOL_API pinpool_status pinpool_shutdown(void);

/*
 * Allocates a block that the CPU may write at once. It is aligned to 64 bytes, or to 4 KiB if it is
 * that large. At the budget this waits if pending blocks can make room, and otherwise gives BUDGET.
 * Size 0 gives OK and NULL. On failure *ptr is NULL.
 */
PINPOOL_API pinpool_status pinpool_alloc(pinpool_pool *pool, size_t size, void **ptr);

/*
 * Allocates with an alignment and a timeout. alignment is 0, or a power of two up to 2 MiB. At the
 * budget it also waits for other threads' frees, first come first served, and then gives TIMEOUT.
 * If no free could make room, it gives BUDGET at once.
 * timeout_ms is 0 or more, PINPOOL_WAIT_FOREVER, or PINPOOL_WAIT_DEFAULT to wait as pinpool_alloc.
 */
PINPOOL_API pinpool_status pinpool_alloc_ex(pinpool_pool *pool, size_t size, size_t alignment,
                                            int64_t timeout_ms, void **ptr);

/*
 * Says that the work enqueued on stream so far uses the block around ptr. Call it after enqueuing,
 * once for each stream. If it fails with CUDA or NO_MEMORY the block is held: it can be freed, but
 * is not reused. Under capture, the graph and its executables hold the block until they are gone.
 * Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_record(const void *ptr, struct CUstream_st *stream);

/*
 * Waits until the recorded uses of the live block around ptr have completed. Gives CUDA if the
 * state of one cannot be learnt, and BUSY if a graph holds the block. PINPOOL_WAIT_DEFAULT has no
 * time limit. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_wait(const void *ptr, int64_t timeout_ms);

/*
 * Frees a block, which is reused once its recorded uses have completed. Makes no CUDA call and
 * never waits for the GPU: unlike cudaFreeHost, it does not protect a copy that nobody recorded.
 * Safe in a stream's host function. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_free(void *ptr);

/* Records, then frees. If the record fails the block is still freed, as held. Accepts NULL. */
PINPOOL_API pinpool_status pinpool_free_async(void *ptr, struct CUstream_st *stream);

/* Describes the live block around ptr. Pass sizeof *block. Cheap for a foreign address too. */
PINPOOL_API pinpool_status pinpool_lookup(const void *ptr, pinpool_block *block, size_t block_size);

/*
 * Marks the work enqueued on stream so far, using the pool's events. For allocators built on a
 * pool. Under capture, the fence is reached once the graph and its executables are gone. Each fence
 * occupies an event until it is reached, whereas a block's records on a stream share one.
 */
PINPOOL_API pinpool_status pinpool_fence_record(pinpool_pool *pool, struct CUstream_st *stream,
                                                pinpool_fence *fence);

/*
 * Gives OK if the stream has reached a fence of this pool, TIMEOUT if not yet, BUSY while its graph
 * lives, and CUDA if that cannot be learnt. Never waits for the stream.
 */
PINPOOL_API pinpool_status pinpool_fence_query(pinpool_pool *pool, pinpool_fence fence);

/*
 * Raises the reserve to bytes: pins what it lacks now, and keeps it until the pool is destroyed. At
 * the budget it waits as pinpool_alloc does. With the option reserve_chunk, and on vmm, it pins in
 * steps. Each serves allocations at once, and stays if the call then gives CANCELLED or fails.
 */
PINPOOL_API pinpool_status pinpool_reserve(pinpool_pool *pool, size_t bytes);

/*
 * Pins size bytes of the program's own memory, at any address, under the pool's budget. Record,
 * wait and lookup then treat them as a block. They must stay mapped until pinpool_unregister. At
 * the budget it waits as pinpool_alloc does. On vmm their total is rounded up to 2 MiB. Gives
 * INVALID for an overlap with pinned memory, for a range that is partly unmapped or partly in a
 * pageable block, for a read-only one across private mappings with different protections, and for
 * one that Linux cannot pin for writing, unless flags is PINPOOL_REGISTER_READ_ONLY. Gives
 * UNSUPPORTED if the driver forbids it; and before Linux 5.12, for private memory that may be
 * written to, unless it has MADV_DONTFORK.
 */
PINPOOL_API pinpool_status pinpool_register(pinpool_pool *pool, void *memory, size_t size,
                                            unsigned flags);

/*
 * Waits until the recorded uses of registered memory are over, and unpins it, which may wait for
 * the whole GPU. Gives BUSY while a graph holds it. After any failure it is still registered. In a
 * forked child it only forgets the range. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_unregister(void *memory);

/*
 * Retires completed uses, empties every thread's cache, and unpins idle memory until at most
 * keep_bytes of it, or the reserve, is left. Except on vmm, unpinning waits for the whole GPU.
 */
PINPOOL_API pinpool_status pinpool_trim(pinpool_pool *pool, size_t keep_bytes);

/*
 * Makes the calls that are waiting now return CANCELLED: pinpool_wait, pinpool_unregister, a
 * reserve between two steps, every wait for room in the pool or in one of its channels, and a
 * staged copy's wait for its stream, unless that is inside CUDA. Such a copy may be partly done.
 */
PINPOOL_API pinpool_status pinpool_cancel_waits(pinpool_pool *pool);

/*
 * Lets a language's runtime end this thread's waits. During one, check runs about every 20 ms, and
 * a result other than 0 makes the call return CANCELLED. NULL removes it. It applies to waits for
 * room in a pool or a channel, to pinpool_wait, pinpool_unregister and a reserve's steps, and to a
 * staged copy, which then first waits for its stream's earlier work. It does not apply to a destroy
 * or an unpin. The check may call pinpool. It must return, and in the same process: no longjmp,
 * exception or pthread_exit.
 */
PINPOOL_API void pinpool_set_interrupt(int (*check)(void *argument), void *argument);

/* Retires completed uses, then fills stats. Pass sizeof *stats. */
PINPOOL_API pinpool_status pinpool_get_stats(pinpool_pool *pool, pinpool_stats *stats,
                                             size_t stats_size);

/* Says which source, device and NUMA node the pool uses. Pass sizeof *description. */
PINPOOL_API pinpool_status pinpool_describe(pinpool_pool *pool, pinpool_description *description,
                                            size_t description_size);

/* Sets peak_pinned_bytes to pinned_bytes. */
PINPOOL_API pinpool_status pinpool_reset_peak(pinpool_pool *pool);

/* Gives a few constant words for a status. */
PINPOOL_API const char *pinpool_status_string(pinpool_status status);

/* Describes this thread's last failure: cause, figures, remedy. Valid until its next call. */
PINPOOL_API const char *pinpool_last_error(void);

/* Lets an allocator built on a pool report its own failures through pinpool_last_error. */
PINPOOL_API void pinpool_set_last_error(const char *message);

/* Gives the running library's version, such as "1.2.0". */
PINPOOL_API const char *pinpool_version(void);

/* Variants that take stream 0 as the calling thread's own stream. The macros below select them. */
PINPOOL_API pinpool_status pinpool_record_per_thread(const void *ptr, struct CUstream_st *stream);
PINPOOL_API pinpool_status pinpool_free_async_per_thread(void *ptr, struct CUstream_st *stream);
PINPOOL_API pinpool_status pinpool_fence_record_per_thread(pinpool_pool *pool,
                                                           struct CUstream_st *stream,
                                                           pinpool_fence *fence);

/* What stream 0 means depends on how the caller is compiled (nvcc --default-stream per-thread). */
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define pinpool_record pinpool_record_per_thread
#define pinpool_free_async pinpool_free_async_per_thread
#define pinpool_fence_record pinpool_fence_record_per_thread
#endif

#ifdef __cplusplus
}
#endif

#endif
