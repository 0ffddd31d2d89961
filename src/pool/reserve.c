/* The reserve. A large one is pinned in steps, between which others grow, and it can be ended. */
#include "pool/pool.h"

#include "base/cancel.h"

/* A range's steps join up, so they cost it nothing. This much takes about 0.4 s. */
#define RANGE_STEP GIB

/* A channel's memory is one pin. */
static size_t step_of(const pinpool_pool *pool)
{
    size_t step = pool->settings.shared_file ? SIZE_MAX : pool->settings.reserve_chunk;
    if (pool->backing.source.ops->maps_granules)
        step = min_size(step, RANGE_STEP);
    return round_down(step, GRANULE_BYTES);
}

static pinpool_status reserve_in_steps(const struct polling *polling, size_t bytes)
{
    pinpool_pool *pool = polling->pool;
    struct backing *backing = &pool->backing;
    for (size_t done = backing->reserved_bytes; done < bytes;) {
        size_t next = done + min_size(bytes - done, step_of(pool));
        pinpool_status status =
            pp_request_run(&(struct request){&pool->budget, REQUEST_RESERVE, shape_of_pages(next),
                                             .timeout_ms = PINPOOL_WAIT_DEFAULT});
        done = backing->reserved_bytes;
        if (status != PINPOOL_OK || done >= bytes)
            return status;
        if (pp_polling_check(polling) != PINPOOL_OK)
            return FAIL(PINPOOL_ERR_CANCELLED,
                        "pinpool_cancel_waits or an interrupt ended the reserve at %s of %s; that "
                        "part stays",
                        BYTES(done), BYTES(bytes));
        pp_queue_notify(&pool->budget.queue);
        pp_backing_yield(backing);
    }
    return PINPOOL_OK;
}

pinpool_status pp_pool_reserve(pinpool_pool *pool, size_t bytes, bool is_interruptible)
{
    pinpool_status status = pp_backing_check_size(&pool->backing, bytes);
    if (status != PINPOOL_OK)
        return status;
    struct polling polling = pp_polling_begin(pool, "the reserve", NO_DEADLINE);
    polling.is_interruptible = is_interruptible;
    status =
        reserve_in_steps(&polling, min_size(round_up(bytes, PAGE_BYTES), pool->backing.ceiling));
    pp_polling_end(&polling);
    return status;
}

pinpool_status pinpool_reserve(pinpool_pool *pool, size_t bytes)
{
    DEFER_CANCELLATION();
    pinpool_status status = pool_check(pool, __func__);
    return status == PINPOOL_OK ? pp_pool_reserve(pool, bytes, true) : status;
}
