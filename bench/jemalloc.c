/* pinpool-jemalloc, and plain mallocx: unpinned, and so the floor for a hit. */
#include "bench.h"

#include <jemalloc/jemalloc.h>
#include <pinpool-jemalloc.h>

/* Weak, so that the other benchmarks run on the C library's malloc. */
#pragma weak mallocx
#pragma weak dallocx
#pragma weak mallctl

static void plain_reset(void)
{
    (void)mallctl("arena.4096.purge", NULL, NULL, NULL, 0); /* MALLCTL_ARENAS_ALL */
}

static struct buffer plain_alloc(size_t size)
{
    return (struct buffer){mallocx(size, 0), NULL};
}

static void plain_free(struct buffer buffer)
{
    dallocx(buffer.data, 0);
}

static pinpool_pool *pool;
static pinpool_jemalloc *arenas;

static void pinned_reset(void)
{
    POOL(pinpool_jemalloc_destroy(arenas));
    POOL(pinpool_destroy(pool));
    POOL(pinpool_create("max_pinned=32G", &pool));
    POOL(pinpool_jemalloc_create(pool, 8, &arenas));
}

static struct buffer pinned_alloc(size_t size)
{
    void *data;
    if (pinpool_jemalloc_alloc(arenas, size, &data) != PINPOOL_OK)
        die("pinpool_jemalloc_alloc", pinpool_last_error());
    return (struct buffer){data, NULL};
}

static void pinned_free(struct buffer buffer)
{
    if (pinpool_jemalloc_free(buffer.data) != PINPOOL_OK)
        die("pinpool_jemalloc_free", pinpool_last_error());
}

static void pinned_free_async(struct buffer buffer, cudaStream_t stream)
{
    POOL(pinpool_jemalloc_free_async(buffer.data, stream));
}

static struct footprint pinned_footprint(void)
{
    return footprint_of(pool);
}

void find_jemalloc(void)
{
    static const struct allocator plain = {
        "mallocx", plain_reset, plain_alloc, plain_free, NULL, NULL,
    };
    static const struct allocator pinned = {
        "pinpool-jemalloc", pinned_reset,      pinned_alloc,
        pinned_free,        pinned_free_async, pinned_footprint,
    };
    if (!mallctl)
        return;
    allocators[JEMALLOC] = &plain;
    allocators[PINPOOL_JEMALLOC] = &pinned;
}
