/* Making and unmaking one pool. */
#include "pool/pool.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

unsigned pp_process;

static void end_tracked_use(void *pool, void *block, bool completed)
{
    pp_pool_end_use(pool, block, completed ? 0 : BLOCK_HELD_BY_FAILURE);
}

pinpool_status pp_pool_create(const struct settings *settings, pinpool_pool **result)
{
    pinpool_pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    if (!pool)
        return FAIL_NO_METADATA();
    memset(pool, 0, sizeof *pool);
    pool->process = pp_process;
    pool->settings = *settings;
    pinpool_status status = pp_arenas_init(&pool->arenas, settings->arenas, pool);
    if (status != PINPOOL_OK)
        goto free_pool;
    status = pp_supply_init(&pool->supply, settings, &pool->arenas.heap);
    if (status != PINPOOL_OK)
        goto destroy_arenas;
    status = pp_supply_reserve(&pool->supply, settings->reserve);
    if (status != PINPOOL_OK)
        goto destroy_supply;
    pp_caches_init(&pool->caches, &pool->arenas);
    pp_waiters_init(&pool->waiters);
    pp_tracker_init(&pool->tracker, (struct retirer){end_tracked_use, pool});
    *result = pool;
    return PINPOOL_OK;

destroy_supply:
    (void)pp_supply_destroy(&pool->supply);
destroy_arenas:
    pp_arenas_destroy(&pool->arenas);
free_pool:
    free(pool);
    return status;
}

/* A free counts itself last, so with no live block left no free is still touching the pool. */
pinpool_status pp_pool_check_destroyable(pinpool_pool *pool)
{
    uint64_t total_waits;
    size_t waiting = pp_waiters_usage(&pool->waiters, &total_waits);
    if (waiting > 0)
        return FAIL(PINPOOL_ERR_BUSY,
                    "%zu allocations are waiting on the pool; call pinpool_cancel_waits first",
                    waiting);
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    if (counts[COUNT_ALLOCS] != counts[COUNT_FREES])
        return FAIL(PINPOOL_ERR_BUSY, "the pool still has %llu live blocks (%s); free them first",
                    (unsigned long long)(counts[COUNT_ALLOCS] - counts[COUNT_FREES]),
                    BYTES(counts[COUNT_LIVE_BYTES]));
    if (pool->any_held_by_graph)
        return FAIL(PINPOOL_ERR_BUSY, "the pool has blocks that were recorded under stream "
                                      "capture, and a graph may still use them");
    return PINPOOL_OK;
}

pinpool_status pp_pool_destroy(pinpool_pool *pool)
{
    struct backoff backoff = {0};
    while (pp_tracker_poll(&pool->tracker))
        pp_backoff_pause(&backoff, NO_DEADLINE);
    if (pool->any_held_by_failure && pp_gpu_load() == PINPOOL_OK)
        pp_gpu_quiesce();
    pp_tracker_destroy(&pool->tracker);
    pp_waiters_destroy(&pool->waiters);
    pp_caches_destroy(&pool->caches);
    pinpool_status status = pp_supply_destroy(&pool->supply);
    pp_arenas_destroy(&pool->arenas);
    free(pool);
    return status;
}

void pp_pool_gather(pinpool_pool *pool)
{
    pp_caches_drain(&pool->caches);
    pp_arenas_purge(&pool->arenas);
}
