/* Allocation's fast path: the thread's own cache. */
#include "pool/pool.h"

static ALWAYS_INLINE pinpool_status allocate(pinpool_pool *pool, size_t size, size_t alignment,
                                             int64_t timeout_ms, void **ptr)
{
    if (UNLIKELY(size == 0))
        return PINPOOL_OK;
    struct thread_cache *cache = caches_mine(&pool->caches);
    struct block *block = NULL;
    if (LIKELY(cache && alignment <= PAGE_BYTES))
        block = cache_pop(cache, shape_of(size, alignment).size_class, size);
    if (UNLIKELY(!block))
        return pp_pool_miss(pool, size, alignment, timeout_ms, ptr);
    *ptr = pool_hand_out(pool, cache, block, size);
    return PINPOOL_OK;
}

static ALWAYS_INLINE pinpool_status begin_call(const pinpool_pool *pool, void **ptr,
                                               const char *call)
{
    if (UNLIKELY(!ptr))
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place for the pointer is NULL", call);
    *ptr = NULL;
    return pool_check(pool, call);
}

pinpool_status pinpool_alloc(pinpool_pool *pool, size_t size, void **ptr)
{
    pinpool_status status = begin_call(pool, ptr, __func__);
    return LIKELY(status == PINPOOL_OK) ? allocate(pool, size, 0, PINPOOL_WAIT_DEFAULT, ptr)
                                        : status;
}

pinpool_status pinpool_alloc_ex(pinpool_pool *pool, size_t size, size_t alignment,
                                int64_t timeout_ms, void **ptr)
{
    pinpool_status status = begin_call(pool, ptr, __func__);
    if (LIKELY(status == PINPOOL_OK))
        status = check_timeout(timeout_ms, __func__);
    if (UNLIKELY(status != PINPOOL_OK))
        return status;
    if (UNLIKELY(alignment > MAX_ALIGNMENT || (alignment & (alignment - 1))))
        return FAIL(PINPOOL_ERR_INVALID,
                    "%s: the alignment is %zu; it accepts 0 or a power of two up to 2 MiB",
                    __func__, alignment);
    return allocate(pool, size, alignment, timeout_ms, ptr);
}
