#include "pool/supply.h"

#include "arena/address_map.h"
#include "base/checkers.h"
#include "base/error.h"

pinpool_status pp_supply_init(struct supply *supply, const struct settings *settings,
                              const struct host_facts *host, struct heap *heap)
{
    *supply = (struct supply){
        .heap = heap,
        .budget = settings->max_pinned,
        .shrink_before_growth = settings->shrink_before_growth,
        .debug = settings->debug,
    };
    struct source_wish wish = {settings->source, settings->device, settings->numa_node,
                               settings->backing};
    pinpool_status status = pp_source_open(&supply->source, wish, &host->numa);
    if (status != PINPOOL_OK)
        return status;
    supply->ops = supply->source.ops->maps_pieces ? &pp_range_supply : &pp_chunk_supply;
    pp_lock_init(&supply->growth_lock, RANK_GROWTH);
    return PINPOOL_OK;
}

pinpool_status pp_supply_destroy(struct supply *supply)
{
    pinpool_status status = supply->ops->release(supply);
    pp_source_close(&supply->source);
    pp_lock_destroy(&supply->growth_lock);
    return status;
}

pinpool_status pp_supply_trim(struct supply *supply, size_t keep_bytes)
{
    return supply->ops->trim(supply, keep_bytes - min_size(keep_bytes, supply->reserved_bytes));
}

pinpool_status pp_supply_reserve(struct supply *supply, size_t bytes)
{
    pinpool_status status = pp_supply_check_size(supply, bytes);
    if (status != PINPOOL_OK)
        return status;
    return supply->ops->reserve(supply, min_size(round_up(bytes, PAGE_BYTES), supply->budget));
}

static void raise_peak(struct supply *supply)
{
    size_t pinned = supply->pinned_bytes;
    size_t peak = supply->peak_bytes;
    while (peak < pinned && !atomic_compare_exchange_weak(&supply->peak_bytes, &peak, pinned)) {
    }
}

void pp_supply_reset_peak(struct supply *supply)
{
    supply->peak_bytes = 0;
    raise_peak(supply);
}

pinpool_status pp_supply_check_size(const struct supply *supply, size_t size)
{
    if (size <= supply->budget)
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_BUDGET,
                "%s (%zu bytes) is more than the whole budget of %s; raise max_pinned, which by "
                "default is 80%% of RAM or of the cgroup's limit, shared among the host's ranks",
                BYTES(size), size, BYTES(supply->budget));
}

pinpool_status pp_supply_refuse_reserve(const struct supply *supply, size_t missing)
{
    return FAIL(PINPOOL_ERR_BUDGET,
                "cannot reserve %s more: %s of max_pinned=%s is pinned and in use; reserve "
                "before allocating, or raise max_pinned",
                BYTES(missing), BYTES(supply->pinned_bytes), BYTES(supply->budget));
}

void pp_supply_count_pin(struct supply *supply, size_t size, int64_t started)
{
    supply->pinned_bytes += size;
    supply->total_bytes += size;
    supply->pin_calls++;
    raise_peak(supply);
    pp_trace_note(supply->trace, ACTIVITY_PIN, started, size);
}

/* The trace hears first, or a pin that takes this room could show there as above the budget. */
void pp_supply_count_unpin(struct supply *supply, size_t size, int64_t started)
{
    pp_trace_note(supply->trace, ACTIVITY_UNPIN, started, size);
    supply->unpin_calls++;
    supply->pinned_bytes -= size;
}

void pp_supply_begin_use(const struct supply *supply, char *base, size_t size)
{
    if (supply->debug)
        pp_checkers_forbid(base, size);
}

void pp_supply_end_use(const struct supply *supply, char *base, size_t size)
{
    pp_map_clear(base, size, supply->heap->pool);
    if (supply->debug)
        pp_checkers_allow(base, size);
}
