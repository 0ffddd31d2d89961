/* Gathering what is free, and the calls that steer a pool. */
#include "pool/pool.h"

#include "base/cancel.h"

size_t pp_pool_pending_bytes(pinpool_pool *pool)
{
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    return counts[COUNT_PENDING_BYTES];
}

void pp_pool_gather(pinpool_pool *pool)
{
    pp_caches_drain(&pool->caches);
    pp_arenas_purge(&pool->arenas);
}

pinpool_status pinpool_reserve(pinpool_pool *pool, size_t bytes)
{
    pinpool_status status = pool_check(pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    DEFER_CANCELLATION();
    pp_tracker_poll(&pool->tracker);
    pp_debug_release_all(&pool->debug);
    pp_pool_gather(pool);
    status = pp_supply_reserve(&pool->supply, bytes);
    pp_waiters_notify(&pool->waiters);
    pp_decay_watch(pool);
    return status;
}

pinpool_status pinpool_trim(pinpool_pool *pool, size_t keep_bytes)
{
    pinpool_status status = pool_check(pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    DEFER_CANCELLATION();
    pp_tracker_trim(&pool->tracker);
    pp_debug_release_all(&pool->debug);
    pp_pool_gather(pool);
    status = pp_supply_trim(&pool->supply, keep_bytes);
    pp_waiters_notify(&pool->waiters);
    return status;
}

pinpool_status pinpool_cancel_waits(pinpool_pool *pool)
{
    pinpool_status status = pool_check_owner(pool, __func__);
    if (status == PINPOOL_OK)
        pp_waiters_cancel(&pool->waiters);
    return status;
}

pinpool_status pinpool_reset_peak(pinpool_pool *pool)
{
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        pp_supply_reset_peak(&pool->supply);
    return status;
}
