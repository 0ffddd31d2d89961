/* The hooks of pinned memory. With --allocations a pool serves it, and they answer as CUDA would.
 */
#include "interpose/contexts.h"
#include "interpose/counts.h"
#include "interpose/settings.h"

#include <pinpool/compat.h>
#include <pinpool/lazy.h>

/* What the driver gives its smallest allocations. */
enum { ALIGNMENT = 512 };
/* CUDA would keep none. More than this is released at a free, which waits for the GPU anyway. */
#define MAX_IDLE_BYTES ((uint64_t)1 << 30)

static bool serves;
static atomic_bool has_served;

__attribute__((constructor)) static void read_setting(void)
{
    serves = is_set(ALLOCATIONS_VARIABLE);
}

/* The program's block around an address. */
static bool find_block(const void *address, pinpool_block *block)
{
    if (!has_served || pinpool_lookup(address, block, sizeof *block) != PINPOOL_OK)
        return false;
    drop_ended_pools();
    return pinpool_lookup(address, block, sizeof *block) == PINPOOL_OK;
}

/* It never waits at the budget, and so never unpins, which would wait for the GPU. */
static bool serve(void **host, size_t size, unsigned flags)
{
    if (!serves || !host || size == 0 ||
        (flags & ~(unsigned)(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)))
        return false;
    pinpool_pool *pool = current_pool();
    pinpool_block block;
    void *base;
    if (!pool || pinpool_alloc_ex(pool, size, size < 4096 ? ALIGNMENT : 0, 0, &base) != PINPOOL_OK)
        return false;
    has_served = true;
    /* Kernels use CUDA's own memory at its host address. */
    if (pinpool_lookup(base, &block, sizeof block) != PINPOOL_OK || block.device_ptr != base ||
        !note_block(&block, flags)) {
        (void)pinpool_free(base);
        return false;
    }
    (void)pinpool_lazy_adopt(base, PINPOOL_LAZY_RECORD_AT_ONCE); /* for forked children */
    *host = base;
    return true;
}

static CUresult count_pin(bool is_served, size_t size, int64_t begun, CUresult result)
{
    struct counts *counts = &pinpool_interposer_counts;
    if (result == CUDA_SUCCESS)
        count_end(is_served ? &counts->pooled : &counts->pins, size, begun);
    return result;
}

CUresult hook_MemHostAlloc(void **host, size_t size, unsigned flags)
{
    int64_t begun = count_begin();
    bool is_served = serve(host, size, flags);
    return count_pin(is_served, size, begun,
                     is_served ? CUDA_SUCCESS : real.MemHostAlloc(host, size, flags));
}

CUresult hook_MemAllocHost_v2(void **host, size_t size)
{
    int64_t begun = count_begin();
    bool is_served = serve(host, size, 0);
    return count_pin(is_served, size, begun,
                     is_served ? CUDA_SUCCESS : real.MemAllocHost_v2(host, size));
}

CUresult hook_MemHostRegister_v2(void *host, size_t size, unsigned flags)
{
    int64_t begun = count_begin();
    pinpool_block block;
    return find_block(host, &block)
               ? CUDA_ERROR_INVALID_VALUE
               : count_pin(false, size, begun, real.MemHostRegister_v2(host, size, flags));
}

/* Only a free waits as a free does. Synchronizing the context would ruin an open capture. */
static CUresult wait_in(CUcontext context)
{
    CUresult result = real.CtxPushCurrent_v2(context);
    if (result != CUDA_SUCCESS)
        return result;
    void *small;
    result = real.MemHostAlloc(&small, SMALL_BYTES, 0);
    if (result == CUDA_SUCCESS)
        result = real.MemFreeHost(small);
    (void)real.CtxPopCurrent_v2(&context);
    return result;
}

/* Other contexts may use the block too. One that has failed copies nothing more. */
static CUresult wait_for_uses(CUcontext owner, CUcontext current)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    int count = 0;
    (void)real.ThreadExchangeStreamCaptureMode(&mode);
    (void)real.DeviceGetCount(&count);
    CUresult result = wait_in(owner);
    for (int device = -1; device < count; device++) {
        CUcontext other = device < 0 ? current : live_primary_context(device);
        if (other && other != owner && (device < 0 || other != current))
            (void)wait_in(other);
    }
    (void)real.ThreadExchangeStreamCaptureMode(&mode);
    return result;
}

CUresult hook_MemFreeHost(void *host)
{
    CUcontext current;
    if (!has_served || real.CtxGetCurrent(&current) != CUDA_SUCCESS)
        return real.MemFreeHost(host);
    pinpool_block block;
    unsigned flags;
    drop_ended_pools();
    if (!find_block(host, &block)) /* this refuses a second free, and passes CUDA's own memory on */
        return (CUresult)pinpool_free_host(host);
    CUcontext owner = block.base == host ? find_note(&block, false, &flags) : NULL;
    CUresult result = owner ? wait_for_uses(owner, current) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS || !find_note(&block, true, &flags))
        return result;
    (void)pinpool_lazy_free(host, NULL, 0);
    pinpool_stats stats;
    if (pinpool_get_stats(block.pool, &stats, sizeof stats) == PINPOOL_OK &&
        stats.cached_bytes > MAX_IDLE_BYTES)
        (void)pinpool_trim(block.pool, stats.pinned_bytes - stats.cached_bytes + MAX_IDLE_BYTES);
    return CUDA_SUCCESS;
}

/* The driver would unpin the block's whole chunk. */
CUresult hook_MemHostUnregister(void *host)
{
    pinpool_block block;
    return find_block(host, &block) ? CUDA_ERROR_INVALID_VALUE : real.MemHostUnregister(host);
}

/* With unified addressing, all of CUDA's own is mapped. */
CUresult hook_MemHostGetFlags(unsigned *flags, void *host)
{
    pinpool_block block;
    if (!flags || !find_block(host, &block) || !find_note(&block, false, flags))
        return real.MemHostGetFlags(flags, host);
    *flags |= CU_MEMHOSTALLOC_DEVICEMAP;
    return CUDA_SUCCESS;
}

CUresult hook_MemHostGetDevicePointer_v2(CUdeviceptr *device, void *host, unsigned flags)
{
    pinpool_block block;
    CUresult result = real.MemHostGetDevicePointer_v2(device, host, flags);
    if (result == CUDA_SUCCESS && find_block(host, &block))
        *device = (uintptr_t)host;
    return result;
}

/* The driver has described the block's chunk. */
static void narrow(CUdeviceptr address, CUpointer_attribute key, void *value)
{
    pinpool_block block;
    if (key == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR && value &&
        find_block(pointer_of(address), &block))
        *(CUdeviceptr *)value = (uintptr_t)block.base;
    if (key == CU_POINTER_ATTRIBUTE_RANGE_SIZE && value && find_block(pointer_of(address), &block))
        *(size_t *)value = block.size;
}

CUresult hook_MemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    CUresult result = real.MemGetAddressRange_v2(base, size, address);
    if (result == CUDA_SUCCESS) {
        narrow(address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, base);
        narrow(address, CU_POINTER_ATTRIBUTE_RANGE_SIZE, size);
    }
    return result;
}

CUresult hook_PointerGetAttribute(void *value, CUpointer_attribute key, CUdeviceptr address)
{
    CUresult result = real.PointerGetAttribute(value, key, address);
    if (result == CUDA_SUCCESS)
        narrow(address, key, value);
    return result;
}

CUresult hook_PointerGetAttributes(unsigned count, CUpointer_attribute *keys, void **values,
                                   CUdeviceptr address)
{
    CUresult result = real.PointerGetAttributes(count, keys, values, address);
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS && has_served; i++)
        narrow(address, keys[i], values[i]);
    return result;
}
