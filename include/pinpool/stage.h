/*
 * Fast copies between a GPU and ordinary memory or a file, through a pool's pinned slices.
 *
 * A few threads fill or empty the slices while the GPU copies the others. Each call is ordered on
 * its stream as cudaMemcpyAsync is, and is thread-safe. Under stream capture it gives UNSUPPORTED,
 * and leaves the capture intact. Size 0 does nothing.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_STAGE_H
#define PINPOOL_STAGE_H

#include <pinpool.h>

/* A flag for reading a file: bypass the page cache, where the file system allows that. */
#define PINPOOL_READ_DIRECT 1U
/* A flag for a batch of copies: record the pieces that lie in a pool's blocks, and do not wait. */
#define PINPOOL_COPY_ASYNC 2U
/* A flag for pinpool_try_copy: stand in for cudaMemcpy, and not for cudaMemcpyAsync. */
#define PINPOOL_COPY_SYNC 4U
/* Flags for pinpool_try_copy: only that direction is right. With neither, the addresses say which.
 */
#define PINPOOL_COPY_TO_DEVICE 8U
#define PINPOOL_COPY_TO_HOST 16U

#ifdef __cplusplus
extern "C" {
#endif

/* One piece of a batch of copies. */
typedef struct pinpool_copy {
    void *to;
    const void *from;
    size_t size;
} pinpool_copy;

/* One piece of a batch of reads from a file. */
typedef struct pinpool_read {
    void *to;
    uint64_t offset;
    size_t size;
} pinpool_read;

/* What became of a pinpool_try_copy. After all but the first two, the copy is left to the caller.
 */
typedef enum pinpool_outcome {
    PINPOOL_COPIED_TO_DEVICE = 0,
    PINPOOL_COPIED_TO_HOST = 1,
    PINPOOL_DECLINED_SMALL = 2,     /* below min_staged */
    PINPOOL_DECLINED_MEMORY = 3,    /* not between ordinary memory and one allocation on a GPU */
    PINPOOL_DECLINED_CAPTURING = 4, /* the stream is in a capture */
    PINPOOL_DECLINED_BUSY = 5,      /* the stream is behind, and CUDA may not wait for it */
    PINPOOL_DECLINED_NO_ROOM = 6,   /* the pool has no slice to give at once, or is broken */
    PINPOOL_DECLINED_OTHER = 7      /* bad arguments, or no context, or another than the stream's */
} pinpool_outcome;

/* What pinpool_try_copy says of a copy that it has not declined. */
typedef struct pinpool_copy_result {
    int64_t error;     /* a CUresult */
    int64_t waited_ns; /* for the stream's earlier work */
} pinpool_copy_result;

/* Copies to the device, for later work on stream. Returns when host may be changed or freed. */
PINPOOL_API pinpool_status pinpool_upload(pinpool_pool *pool, void *device, const void *host,
                                          size_t size, struct CUstream_st *stream);

/*
 * Copies from the device, after the earlier work on stream. Returns when the bytes are in host.
 * Where transparent huge pages are set to madvise, untouched pages that it covers wholly become
 * huge. Their mapping is then marked MADV_NOHUGEPAGE, so that later use takes no more memory than
 * it would have, unless the program had asked for huge pages itself.
 */
PINPOOL_API pinpool_status pinpool_download(pinpool_pool *pool, void *host, const void *device,
                                            size_t size, struct CUstream_st *stream);

/*
 * Uploads size bytes of file, from offset on, leaving its position and flags as they are. Gives IO
 * if a read fails or the file ends early. *arrived, unless NULL, is how many bytes at the start of
 * device are right for later work on stream; after an error, those beyond may have changed too.
 * PINPOOL_READ_DIRECT opens a second descriptor. Reads are ordinary ones if O_DIRECT is refused, or
 * if the file has an fcntl lock, which closing that descriptor would drop.
 */
PINPOOL_API pinpool_status pinpool_upload_file(pinpool_pool *pool, void *device, int file,
                                               uint64_t offset, size_t size, unsigned flags,
                                               struct CUstream_st *stream, size_t *arrived);

/*
 * Uploads many pieces, of any sizes, pinned or not, in no particular order: their targets must not
 * overlap. Returns when the sources may be changed or freed. With PINPOOL_COPY_ASYNC, a source in a
 * live block of any pool is recorded instead: free it at will, but pinpool_wait before changing it.
 * Pieces that are adjacent in the list and on the device share one CUDA copy, and the rest share a
 * call from CUDA 12.8 on. An error's message names the piece, counting from 0. Bad addresses are
 * found before anything is copied; after another error, some pieces may have been.
 */
PINPOOL_API pinpool_status pinpool_upload_batch(pinpool_pool *pool, const pinpool_copy *copies,
                                                size_t count, unsigned flags,
                                                struct CUstream_st *stream);

/*
 * Downloads many pieces, as pinpool_upload_batch uploads them. Returns when the bytes are in their
 * targets. With PINPOOL_COPY_ASYNC, a target in a live block has them once pinpool_wait returns.
 */
PINPOOL_API pinpool_status pinpool_download_batch(pinpool_pool *pool, const pinpool_copy *copies,
                                                  size_t count, unsigned flags,
                                                  struct CUstream_st *stream);

/*
 * Uploads many pieces of one file, as pinpool_upload_file does one. Pieces that are neighbours in
 * both the list and the file share one read. An error's message names the piece.
 */
PINPOOL_API pinpool_status pinpool_upload_file_batch(pinpool_pool *pool, int file,
                                                     const pinpool_read *reads, size_t count,
                                                     unsigned flags, struct CUstream_st *stream);

/*
 * Stands in for cudaMemcpyAsync on ordinary memory, or declines before it has written anything. It
 * waits for the stream before it reads the source, and never waits at the budget. Stream 0 is
 * always the legacy stream.
 */
PINPOOL_API pinpool_outcome pinpool_try_copy(pinpool_pool *pool, void *to, const void *from,
                                             size_t size, unsigned flags,
                                             struct CUstream_st *stream,
                                             pinpool_copy_result *result);

/*
 * Makes a pool for code that stands in for CUDA beneath a program. It has PINPOOL_CONF's options,
 * but leaves reserve, trace and device to the program's own default pool. Unless a source is named,
 * that is shared_or_hostalloc. With NULL, it only checks PINPOOL_CONF.
 */
PINPOOL_API pinpool_status pinpool_create_stand_in(pinpool_pool **pool);

/*
 * Copies as memcpy does, but past the CPU's cache where that is faster. For the parts of a batch of
 * many megabytes that the GPU will read next. Makes no CUDA call.
 */
PINPOOL_API void pinpool_host_copy(void *to, const void *from, size_t size);

/*
 * Makes the GPU that holds device this thread's current one, until pinpool_pop_device, so that the
 * default streams are that GPU's. Unlike cudaSetDevice and its undoing, it creates no context.
 * Pairs may nest. An address that is no GPU's leaves the device as it is.
 */
PINPOOL_API pinpool_status pinpool_push_device_of(const void *device);

/* Undoes this thread's last pinpool_push_device_of that gave OK. */
PINPOOL_API pinpool_status pinpool_pop_device(void);

/* Variants that take stream 0 as the calling thread's own stream. The macros below select them. */
PINPOOL_API pinpool_status pinpool_upload_per_thread(pinpool_pool *pool, void *device,
                                                     const void *host, size_t size,
                                                     struct CUstream_st *stream);
PINPOOL_API pinpool_status pinpool_download_per_thread(pinpool_pool *pool, void *host,
                                                       const void *device, size_t size,
                                                       struct CUstream_st *stream);
PINPOOL_API pinpool_status pinpool_upload_file_per_thread(pinpool_pool *pool, void *device,
                                                          int file, uint64_t offset, size_t size,
                                                          unsigned flags,
                                                          struct CUstream_st *stream,
                                                          size_t *arrived);
PINPOOL_API pinpool_status pinpool_upload_batch_per_thread(pinpool_pool *pool,
                                                           const pinpool_copy *copies, size_t count,
                                                           unsigned flags,
                                                           struct CUstream_st *stream);
PINPOOL_API pinpool_status pinpool_download_batch_per_thread(pinpool_pool *pool,
                                                             const pinpool_copy *copies,
                                                             size_t count, unsigned flags,
                                                             struct CUstream_st *stream);
PINPOOL_API pinpool_status pinpool_upload_file_batch_per_thread(pinpool_pool *pool, int file,
                                                                const pinpool_read *reads,
                                                                size_t count, unsigned flags,
                                                                struct CUstream_st *stream);

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define pinpool_upload pinpool_upload_per_thread
#define pinpool_download pinpool_download_per_thread
#define pinpool_upload_file pinpool_upload_file_per_thread
#define pinpool_upload_batch pinpool_upload_batch_per_thread
#define pinpool_download_batch pinpool_download_batch_per_thread
#define pinpool_upload_file_batch pinpool_upload_file_batch_per_thread
#endif

#ifdef __cplusplus
}
#endif

#endif
