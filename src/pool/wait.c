/* Waiting for a live block's uses. */
#include "pool/pool.h"

#include "arena/address_map.h"
#include "base/clock.h"

/* TIMEOUT, with no message, while uses remain. */
static pinpool_status check_uses(const struct lookup *seen)
{
    uint64_t state = seen->block->state;
    if (!block_still_live(seen->state, state))
        return pp_error_unknown_pointer("pinpool_wait", seen->base);
    if (state & BLOCK_HELD_BY_FAILURE)
        return FAIL(PINPOOL_ERR_CUDA, "pinpool_wait: a record or a query failed, so a use of this "
                                      "block cannot be followed; synchronize its streams yourself");
    if (state & BLOCK_HELD_BY_GRAPH)
        return FAIL(PINPOOL_ERR_BUSY, "pinpool_wait: the block was recorded under stream capture, "
                                      "so its graph may use it at any time");
    return state & BLOCK_USES ? PINPOOL_ERR_TIMEOUT : PINPOOL_OK;
}

static pinpool_status wait_for_uses(pinpool_pool *pool, const struct lookup *seen,
                                    int64_t timeout_ms)
{
    struct polling polling = pp_polling_begin(pool, "pinpool_wait", pp_clock_deadline(timeout_ms));
    pinpool_status status;
    do {
        pp_tracker_poll(&pool->tracker);
        status = pp_source_is_lost(&pool->backing.source) ? PINPOOL_ERR_CUDA : check_uses(seen);
    } while (status == PINPOOL_ERR_TIMEOUT && (status = pp_polling_pause(&polling)) == PINPOOL_OK);
    pp_polling_end(&polling);
    if (status != PINPOOL_ERR_TIMEOUT)
        return status;
    return FAIL(status, "pinpool_wait: a stream is still using the block after %lld ms",
                (long long)timeout_ms);
}

pinpool_status pinpool_wait(const void *ptr, int64_t timeout_ms)
{
    struct lookup seen;
    pinpool_status status = check_timeout(timeout_ms, __func__);
    if (status != PINPOOL_OK || !ptr)
        return status;
    if (!map_find_live(ptr, &seen))
        return pp_error_unknown_pointer(__func__, ptr);
    status = pool_check(seen.block->pool, __func__);
    if (status == PINPOOL_OK)
        status = check_uses(&seen);
    return status == PINPOOL_ERR_TIMEOUT ? wait_for_uses(seen.block->pool, &seen, timeout_ms)
                                         : status;
}
