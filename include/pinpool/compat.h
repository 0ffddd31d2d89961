/*
 * Replacements for cudaMallocHost and cudaFreeHost on the default pool, for code that records
 * nothing. After a failure pinpool_last_error has the details, and cudaGetLastError has no new
 * error.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_COMPAT_H
#define PINPOOL_COMPAT_H

#include <cuda_runtime_api.h>
#include <pinpool.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Allocates a block of the default pool, in place of cudaMallocHost. It is aligned to 512 bytes or
 * more. At the budget this waits as pinpool_alloc does, or gives cudaErrorMemoryAllocation. Any of
 * pinpool's calls may free the block, but cudaFreeHost must never be given it. The memory is
 * portable, mapped and not zeroed. Keep cudaHostAlloc for write-combined buffers.
 */
PINPOOL_API cudaError_t pinpool_malloc_host(void **ptr, size_t size);

/*
 * Waits as cudaFreeHost does, and then frees a block. The wait covers each GPU's primary context
 * and the thread's own, but no other context, and no graph's future launches. For it this allocates
 * and frees 64 bytes of CUDA's, which stalls other threads' calls. Another 64, for which the driver
 * pins 2 MiB, stay until pinpool_shutdown. It breaks no stream capture. If the wait fails, the
 * block is freed as held and CUDA's error is returned. Memory from the real cudaMallocHost or
 * cudaHostAlloc is passed on to cudaFreeHost; any other address gives cudaErrorInvalidValue. Not
 * for a host function. Accepts NULL.
 */
PINPOOL_API cudaError_t pinpool_free_host(void *ptr);

#ifdef __cplusplus
}

/* Takes a typed pointer, as cudaMallocHost does in C++. The size is still in bytes. */
extern "C++" template <class T> cudaError_t pinpool_malloc_host(T **ptr, size_t size)
{
    void *block = nullptr;
    cudaError_t error = pinpool_malloc_host(ptr ? &block : nullptr, size);
    if (ptr)
        *ptr = static_cast<T *>(block);
    return error;
}
#endif

#endif
