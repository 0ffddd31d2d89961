#include "backing/backing.h"

#include "arena/address_map.h"
#include "base/checkers.h"
#include "base/clock.h"
#include "base/error.h"

pinpool_status pp_backing_init(struct backing *backing, const struct settings *settings,
                               const struct host_facts *host, struct heap *heap)
{
    *backing = (struct backing){
        .heap = heap,
        .max_pinned = settings->max_pinned,
        .ceiling = settings->may_overdraw
                       ? max_size(round_down(host->memory, GRANULE_BYTES), settings->max_pinned)
                       : settings->max_pinned,
        .shrink_before_growth = settings->shrink_before_growth,
        .debug = settings->debug,
    };
    struct source_options options = {settings->source, settings->device, settings->numa_node,
                                     settings->shared_file, settings->fork == FORK_EXCLUDE};
    pinpool_status status = pp_source_open(&backing->source, options, &host->numa);
    if (status != PINPOOL_OK)
        return status;
    backing->ops = backing->source.ops->maps_granules ? &pp_range_backing : &pp_chunk_backing;
    pp_lock_init(&backing->growth_lock, RANK_GROWTH);
    return PINPOOL_OK;
}

pinpool_status pp_backing_destroy(struct backing *backing)
{
    pinpool_status status = backing->ops->release(backing);
    pp_source_close(&backing->source);
    pp_lock_destroy(&backing->growth_lock);
    return status;
}

/* A mutex goes to whoever asks first after its release, which would be this thread every time. */
void pp_backing_yield(const struct backing *backing)
{
    int64_t deadline = pp_clock_deadline(10);
    for (struct backoff backoff = {0}; backing->growers_waiting > 0 && pp_clock_now() < deadline;)
        pp_backoff_pause(&backoff, deadline);
}

pinpool_status pp_backing_trim(struct backing *backing, size_t keep_bytes)
{
    return backing->ops->trim(backing, less(keep_bytes, backing->reserved_bytes));
}

pinpool_status pp_backing_adopt(struct backing *backing, struct growth *growth)
{
    size_t bytes = growth->shape.size;
    pinpool_status status = backing->ops->make_headroom(backing, growth);
    if (status == PINPOOL_OK && bytes <= backing_headroom(backing, growth)) {
        backing->adopted_bytes += bytes;
        pp_backing_count_pin(backing, bytes, pp_clock_now());
        growth->pinned = true;
    }
    return status;
}

/* The count falls last: from then on another thread may destroy the pool. */
void pp_backing_disown(struct backing *backing, size_t bytes)
{
    pp_backing_count_unpin(backing, bytes, pp_clock_now());
    backing->adopted_bytes -= bytes;
}

/* A range's reserve is its beginning, and blocks that lie there already count toward it. */
size_t pp_backing_reserve_lacks(struct backing *backing, size_t bytes)
{
    if (backing->source.ops->maps_granules)
        return pp_range_missing(backing->heap, (struct span){0, bytes});
    return less(bytes, backing->reserved_bytes);
}

static void raise_peak(struct backing *backing)
{
    size_t pinned = backing->pinned_bytes;
    size_t peak = backing->peak_bytes;
    while (peak < pinned && !atomic_compare_exchange_weak(&backing->peak_bytes, &peak, pinned)) {
    }
}

void pp_backing_reset_peak(struct backing *backing)
{
    backing->peak_bytes = 0;
    raise_peak(backing);
}

pinpool_status pp_backing_check_size(const struct backing *backing, size_t size)
{
    if (size <= backing->ceiling)
        return PINPOOL_OK;
    if (backing_may_overdraw(backing))
        return FAIL(PINPOOL_ERR_BUDGET,
                    "%s (%zu bytes) is more than the whole budget can ever be: max_pinned is this "
                    "process's share of %s, and the host's RAM or the cgroup's limit is %s",
                    BYTES(size), size, BYTES(backing->max_pinned), BYTES(backing->ceiling));
    return FAIL(PINPOOL_ERR_BUDGET,
                "%s (%zu bytes) is more than the whole budget of %s; raise max_pinned", BYTES(size),
                size, BYTES(backing->max_pinned));
}

void pp_backing_count_pin(struct backing *backing, size_t size, int64_t started)
{
    backing->pinned_bytes += size;
    backing->total_bytes += size;
    backing->pin_calls++;
    raise_peak(backing);
    pp_trace_note(backing->trace, ACTIVITY_PIN, started, size);
}

/* The trace hears first, or a pin that takes this room could show there as above the budget. */
void pp_backing_count_unpin(struct backing *backing, size_t size, int64_t started)
{
    pp_trace_note(backing->trace, ACTIVITY_UNPIN, started, size);
    backing->unpin_calls++;
    backing->pinned_bytes -= size;
}

void pp_backing_begin_use(const struct backing *backing, char *base, size_t size)
{
    if (backing->debug)
        pp_checkers_forbid(base, size);
}

void pp_backing_end_use(const struct backing *backing, char *base, size_t size)
{
    pp_map_clear(base, size, backing->heap->pool);
    if (backing->debug)
        pp_checkers_allow(base, size);
}
