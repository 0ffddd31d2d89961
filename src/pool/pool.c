/* Making and unmaking one pool. */
#include "pool/pool.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

unsigned pp_process;

static pinpool_status open_trace(pinpool_pool *pool)
{
    const struct settings *settings = &pool->settings;
    struct trace_options options = {settings->trace, settings->trace_limit, pinpool_version(),
                                    pp_source_in_use(&pool->backing.source), settings->max_pinned};
    return settings->trace[0] ? pp_trace_open(&options, &pool->backing.trace) : PINPOOL_OK;
}

/* The trace outlasts the backing, so that it shows the last unpins. */
static pinpool_status destroy_backing(pinpool_pool *pool)
{
    pinpool_status status = pp_backing_destroy(&pool->backing);
    pp_trace_close(pool->backing.trace);
    return status;
}

pinpool_status pp_pool_create(const struct settings *settings, const struct host_facts *host,
                              pinpool_pool **result)
{
    pinpool_pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    if (!pool)
        return FAIL_NO_METADATA();
    memset(pool, 0, sizeof *pool);
    pool->process = pp_process;
    pool->settings = *settings;
    pool->host = *host;
    pinpool_status status = pp_arenas_init(&pool->arenas, settings->arenas, pool);
    if (status != PINPOOL_OK)
        goto free_pool;
    status = pp_backing_init(&pool->backing, settings, host, &pool->arenas.heap);
    if (status != PINPOOL_OK)
        goto destroy_arenas;
    status = open_trace(pool);
    if (status != PINPOOL_OK)
        goto destroy_backing;
    pp_caches_init(&pool->caches, &pool->arenas, !settings->debug);
    pp_debug_init(&pool->debug, &pool->arenas, settings->quarantine, &pool->backing.source.lost);
    pp_decay_init(&pool->decay, &pool->backing, &pool->caches, &pool->tracker, settings->decay);
    pool->budget = (struct budget){&pool->caches, &pool->backing, &pool->tracker, &pool->decay,
                                   .debug = settings->debug ? &pool->debug : NULL};
    pp_queue_init(&pool->budget.queue);
    pp_borrowers_init(&pool->budget.borrowers);
    pp_withheld_init(&pool->budget.withheld, &pool->caches, &pool->backing);
    pp_overdraft_init(&pool->budget.overdraft, &pool->budget, &pool->host);
    pp_registrations_init(&pool->registrations);
    pp_tracker_init(&pool->tracker, (struct retirer){pp_pool_end_use, pool},
                    (struct hold_watcher){pp_pool_begin_graph_use, pp_pool_end_graph_use, pool});
    /* The default pool is made under a lock, which an interrupt check might need. */
    status = pp_pool_reserve(pool, settings->reserve, false);
    if (status == PINPOOL_OK)
        status = pp_trace_start(pool->backing.trace, (struct sampler){pp_pool_sample, pool});
    if (status == PINPOOL_OK)
        *result = pool;
    else
        (void)pp_pool_destroy(pool);
    return status;

destroy_backing:
    (void)destroy_backing(pool);
destroy_arenas:
    pp_arenas_destroy(&pool->arenas);
free_pool:
    free(pool);
    return status;
}

static bool graphs_let_go(pinpool_pool *pool)
{
    int64_t deadline = pp_clock_deadline(GRAPH_GRACE_MS);
    for (struct backoff backoff = {0}; pp_graph_holds_owned(&pool->tracker.graphs) > 0;) {
        if (pp_clock_now() >= deadline)
            return false;
        pp_backoff_pause(&backoff, deadline);
    }
    return true;
}

/* A free counts itself last, so with no live block left no free is still touching the pool. */
static pinpool_status check_blocks_are_back(pinpool_pool *pool, size_t own_blocks)
{
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    if (counts[COUNT_ALLOCS] != counts[COUNT_FREES] + own_blocks)
        return FAIL(PINPOOL_ERR_BUSY, "the pool still has %llu live blocks (%s); free them first",
                    (unsigned long long)(counts[COUNT_ALLOCS] - counts[COUNT_FREES] - own_blocks),
                    BYTES(counts[COUNT_LIVE_BYTES]));
    if (!graphs_let_go(pool))
        return FAIL(PINPOOL_ERR_BUSY,
                    "a graph holds blocks of the pool; destroy the graph and its executables, and "
                    "let their launches finish");
    return PINPOOL_OK;
}

pinpool_status pp_pool_check_destroyable(pinpool_pool *pool, size_t own_blocks, size_t own_waiters)
{
    /* The queue first: a channel that leaves it has adopted its bytes by then. */
    size_t waiting = pp_queue_usage(&pool->budget.queue).length;
    if (pp_registrations_count(&pool->registrations) > 0)
        return FAIL(PINPOOL_ERR_BUSY,
                    "the pool still has registered memory; unregister that first");
    if (pool->backing.adopted_bytes > 0 || pool->budget.borrowers.count > 0)
        return FAIL(PINPOOL_ERR_BUSY, "the pool still has a channel; destroy that first");
    if (waiting > own_waiters)
        return FAIL(PINPOOL_ERR_BUSY,
                    "%zu allocations are waiting on the pool; call pinpool_cancel_waits first",
                    waiting);
    if (pool->long_calls > 0)
        return FAIL(
            PINPOOL_ERR_BUSY,
            "a staged copy, a reserve or a wait is using the pool; let its call return first");
    /* After a reset a block's address may be another pool's, and a graph may never let go. */
    if (pp_source_is_lost(&pool->backing.source))
        return PINPOOL_OK;
    pinpool_status status = check_blocks_are_back(pool, own_blocks);
    if (status != PINPOOL_OK)
        pp_debug_list_blocks(&pool->debug);
    return status;
}

pinpool_status pp_pool_destroy(pinpool_pool *pool)
{
    pp_overdraft_destroy(&pool->budget.overdraft);
    pp_decay_destroy(&pool->decay);
    struct backoff backoff = {0};
    while (pp_tracker_poll(&pool->tracker))
        pp_backoff_pause(&backoff, NO_DEADLINE);
    if (pool->any_held_by_failure && pp_gpu_load() == PINPOOL_OK)
        pp_gpu_quiesce();
    pp_withheld_destroy(&pool->budget.withheld);
    struct pool_client *staging = pool->staging;
    if (staging)
        staging->destroy(staging);
    pp_trace_stop(pool->backing.trace);
    pp_tracker_destroy(&pool->tracker);
    pp_debug_destroy(&pool->debug);
    pp_queue_destroy(&pool->budget.queue);
    pp_borrowers_destroy(&pool->budget.borrowers);
    pp_registrations_destroy(&pool->registrations);
    pp_caches_destroy(&pool->caches);
    pinpool_status status = destroy_backing(pool);
    pp_arenas_destroy(&pool->arenas);
    free(pool);
    return status;
}
