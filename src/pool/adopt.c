/* Memory that is pinned elsewhere, and counted under this pool's budget. */
#include "pool/pool.h"

#include "base/clock.h"
#include "base/interrupt.h"

static bool try_charge(struct supply *supply, size_t bytes)
{
    supply_lock_for_growth(supply);
    bool fits = bytes <= supply_headroom(supply);
    if (fits) {
        supply->adopted_bytes += bytes;
        pp_supply_count_pin(supply, bytes, pp_clock_now());
    }
    lock_release(&supply->growth_lock);
    return fits;
}

static bool pending_blocks_can_make_room(pinpool_pool *pool, size_t bytes)
{
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    size_t staying =
        max_size(counts[COUNT_LIVE_BYTES] + counts[COUNT_HELD_BYTES], pool->supply.reserved_bytes);
    return counts[COUNT_PENDING_BYTES] > 0 && staying + bytes <= supply_own_budget(&pool->supply);
}

pinpool_status pp_pool_adopt(pinpool_pool *pool, size_t bytes)
{
    struct supply *supply = &pool->supply;
    if (try_charge(supply, bytes))
        return PINPOOL_OK;
    struct backoff backoff = {0};
    for (bool goes_on = true; goes_on; pp_backoff_pause(&backoff, NO_DEADLINE)) {
        goes_on = pending_blocks_can_make_room(pool, bytes);
        pinpool_status status = pinpool_trim(pool, 0);
        if (status != PINPOOL_OK || try_charge(supply, bytes))
            return status;
        if (pp_interrupt_poll() != PINPOOL_OK)
            return PINPOOL_ERR_CANCELLED;
    }
    return FAIL(
        PINPOOL_ERR_BUDGET,
        "no room for a channel of %s: %s of max_pinned=%s is pinned, and in use or reserved; "
        "make the channel first, or raise max_pinned",
        BYTES(bytes), BYTES(supply->pinned_bytes), BYTES(supply->budget));
}

/* The count falls last: from then on another thread may destroy the pool. */
void pp_pool_disown(pinpool_pool *pool, size_t bytes)
{
    pp_supply_count_unpin(&pool->supply, bytes, pp_clock_now());
    pp_waiters_notify(&pool->waiters);
    pool->supply.adopted_bytes -= bytes;
}
