/* The calls that describe a block or a pool. */
#include "pool/pool.h"

#include "arena/address_map.h"

pinpool_status pinpool_lookup(const void *ptr, pinpool_block *block, size_t block_size)
{
    struct lookup seen = {0};
    pinpool_status status = check_struct(block, block_size, __func__);
    if (status != PINPOOL_OK)
        return status;
    if (!map_find_live(ptr, &seen))
        return pp_error_unknown_pointer(__func__, ptr);
    pinpool_block found = {seen.base, seen.size, block_device_base(seen.block), seen.block->pool};
    if (!block_still_live(seen.state, seen.block->state))
        return pp_error_unknown_pointer(__func__, ptr);
    status = pool_check_owner(found.pool, __func__);
    if (status == PINPOOL_OK)
        copy_struct(block, block_size, &found, sizeof found);
    return status;
}

static pinpool_stats read_stats(pinpool_pool *pool)
{
    const struct backing *backing = &pool->backing;
    uint64_t counts[COUNTERS];
    size_t cache_bytes = pp_caches_sum(&pool->caches, counts);
    struct heap_usage arenas = pp_arenas_usage(&pool->arenas);
    struct heap_usage debug = pp_debug_inspect(&pool->debug);
    struct tracker_usage tracker = pp_tracker_usage(&pool->tracker);
    struct queue_usage queue = pp_queue_usage(&pool->budget.queue);
    pinpool_stats stats = {
        .live_bytes = counts[COUNT_LIVE_BYTES],
        .pending_bytes = counts[COUNT_PENDING_BYTES],
        .held_bytes = counts[COUNT_HELD_BYTES],
        .cached_bytes = arenas.free_bytes + debug.free_bytes,
        .largest_free_bytes = arenas.largest_free,
        .pinned_bytes = backing->pinned_bytes,
        .peak_pinned_bytes = backing->peak_bytes,
        .total_pinned_bytes = backing->total_bytes,
        .pin_calls = backing->pin_calls,
        .unpin_calls = backing->unpin_calls,
        .max_pinned_bytes = backing->max_pinned,
        .reserved_bytes = backing->reserved_bytes,
        .metadata_bytes = sizeof *pool + cache_bytes + arenas.metadata_bytes +
                          tracker.metadata_bytes + debug.metadata_bytes,
        .live_blocks = counts[COUNT_ALLOCS] - min_size(counts[COUNT_FREES], counts[COUNT_ALLOCS]),
        .total_blocks = counts[COUNT_ALLOCS],
        .waiters = queue.waiting,
        .total_waits = queue.total_waits,
        .streams = tracker.streams,
        .events = tracker.events,
        .event_queries = tracker.queries,
        .writes_after_free = pool->debug.writes_after_free,
    };
    return stats;
}

pinpool_status pinpool_get_stats(pinpool_pool *pool, pinpool_stats *stats, size_t stats_size)
{
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        status = check_struct(stats, stats_size, __func__);
    if (status != PINPOOL_OK)
        return status;
    /* Finished uses would count as pending, and cached blocks would hide the free runs. */
    pp_tracker_poll(&pool->tracker);
    pp_budget_review_withheld(&pool->budget);
    pp_caches_gather(&pool->caches);
    pinpool_stats now = read_stats(pool);
    copy_struct(stats, stats_size, &now, sizeof now);
    return PINPOOL_OK;
}

pinpool_status pinpool_describe(pinpool_pool *pool, pinpool_description *description,
                                size_t description_size)
{
    pinpool_status status = pool_check_owner(pool, __func__);
    if (status == PINPOOL_OK)
        status = check_struct(description, description_size, __func__);
    if (status != PINPOOL_OK)
        return status;
    const struct source *source = &pool->backing.source;
    const struct host_facts *host = &pool->host;
    pinpool_description now = {
        .source = pp_source_in_use(source),
        .device = source->has_device ? source->device.ordinal : -1,
        .numa_node = source->placement.node,
        .ram_bytes = host->ram,
        .cgroup_limit_bytes = host->cgroup_limit == SIZE_MAX ? 0 : host->cgroup_limit,
        .ranks = host->ranks,
        .ranks_from = host->ranks_from,
        .source_reason = pp_source_reason(source),
    };
    copy_struct(description, description_size, &now, sizeof now);
    return PINPOOL_OK;
}
