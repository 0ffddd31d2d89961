/* pinpool and its peers, behind one interface. The others are in pytorch.cpp and jemalloc.c. */
#include "bench.h"

#include <dlfcn.h>
#include <stdint.h>

const struct allocator *allocators[CONTENDERS];

enum source pool_source;
static pinpool_pool *pool;

static void pool_reset(void)
{
    POOL(pinpool_destroy(pool));
    POOL(pinpool_default(source_options[pool_source], &pool));
}

static struct buffer pool_alloc(size_t size)
{
    void *data;
    if (pinpool_alloc(pool, size, &data) != PINPOOL_OK)
        die("pinpool_alloc", pinpool_last_error());
    return (struct buffer){data, NULL};
}

static void pool_free(struct buffer buffer)
{
    if (pinpool_free(buffer.data) != PINPOOL_OK)
        die("pinpool_free", pinpool_last_error());
}

static void pool_free_async(struct buffer buffer, cudaStream_t stream)
{
    POOL(pinpool_free_async(buffer.data, stream));
}

struct footprint footprint_of(pinpool_pool *measured)
{
    pinpool_stats stats;
    POOL(pinpool_get_stats(measured, &stats, sizeof stats));
    return (struct footprint){stats.peak_pinned_bytes, stats.total_pinned_bytes,
                              stats.metadata_bytes};
}

static struct footprint pool_footprint(void)
{
    return footprint_of(pool);
}

static const struct allocator pinpool = {
    OURS, pool_reset, pool_alloc, pool_free, pool_free_async, pool_footprint,
};

#if CUDART_VERSION >= 12020
static cudaMemPool_t cuda_pool;
static cudaStream_t idle_stream;

static void cuda_pool_reset(void)
{
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemPoolTrimTo(cuda_pool, 0));
}

/* On the copy's own stream, the pool would hand back a block that is still in flight. */
static struct buffer cuda_pool_alloc(size_t size)
{
    void *data;
    CUDA(cudaMallocFromPoolAsync(&data, size, cuda_pool, idle_stream));
    CUDA(cudaStreamSynchronize(idle_stream));
    return (struct buffer){data, NULL};
}

static void cuda_pool_free_async(struct buffer buffer, cudaStream_t stream)
{
    CUDA(cudaFreeAsync(buffer.data, stream));
}

static void cuda_pool_free(struct buffer buffer)
{
    cuda_pool_free_async(buffer, idle_stream);
}

static const struct allocator *open_cuda_pool(void)
{
    static const struct allocator allocator = {
        "CUDA's host pool", cuda_pool_reset,      cuda_pool_alloc,
        cuda_pool_free,     cuda_pool_free_async, NULL,
    };
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location.type = cudaMemLocationTypeHostNuma};
    if (cudaMemPoolCreate(&cuda_pool, &properties) != cudaSuccess)
        return NULL;
    uint64_t keep_all = UINT64_MAX;
    struct cudaMemAccessDesc access = {.location.type = cudaMemLocationTypeDevice,
                                       .flags = cudaMemAccessFlagsProtReadWrite};
    CUDA(cudaMemPoolSetAttribute(cuda_pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
    CUDA(cudaMemPoolSetAccess(cuda_pool, &access, 1));
    CUDA(cudaStreamCreateWithFlags(&idle_stream, cudaStreamNonBlocking));
    return &allocator;
}
#else
static const struct allocator *open_cuda_pool(void)
{
    return NULL;
}
#endif

void find_allocators(const char *pytorch_library, bool simulated)
{
    allocators[PINPOOL] = &pinpool;
    allocators[CUDA_POOL] = simulated ? NULL : open_cuda_pool();
#ifdef WITH_JEMALLOC
    find_jemalloc();
#endif
    if (!pytorch_library)
        return;
    void *library = dlopen(pytorch_library, RTLD_NOW);
    allocators[PYTORCH] = library ? dlsym(library, "pytorch_allocator") : NULL;
    if (!allocators[PYTORCH])
        die("loading PyTorch", dlerror());
}
