/* The calls that steer a pool. */
#include "pool/pool.h"

#include "base/cancel.h"

pinpool_status pinpool_trim(pinpool_pool *pool, size_t keep_bytes)
{
    pinpool_status status = pool_check(pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    DEFER_CANCELLATION();
    pp_tracker_trim(&pool->tracker);
    /* Waits for a graph's destructor that has lowered held_bytes, and has yet to recycle. */
    (void)pp_graph_holds_owned(&pool->tracker.graphs);
    pp_budget_review_withheld(&pool->budget);
    pp_debug_release_all(&pool->debug);
    if (keep_bytes < pool->backing.pinned_bytes)
        (void)pp_withheld_unpin(&pool->budget.withheld, &(bool){false});
    pp_caches_gather(&pool->caches);
    pp_borrowers_trim(&pool->budget.borrowers, keep_bytes);
    status = pp_backing_trim(&pool->backing, keep_bytes);
    pp_queue_notify(&pool->budget.queue);
    return status;
}

pinpool_status pinpool_cancel_waits(pinpool_pool *pool)
{
    pinpool_status status = pool_check_owner(pool, __func__);
    if (status == PINPOOL_OK)
        pp_queue_cancel(&pool->budget.queue);
    return status;
}

pinpool_status pinpool_reset_peak(pinpool_pool *pool)
{
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        pp_backing_reset_peak(&pool->backing);
    return status;
}
