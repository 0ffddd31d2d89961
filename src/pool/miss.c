/*
 * Allocation's slow path. It tries, in order: the thread's arena and the heap; uses that have
 * completed; other threads' caches and arenas; growth within the budget; waiting.
 */
#include "pool/pool.h"

#include "base/cancel.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "pool/claim.h"

#include <stdlib.h>

enum { REFILL_BLOCKS = 8 };

/* A forecast can walk the whole heap, so a waiter repeats it only this often. */
#define FORECAST_PERIOD (20 * MILLISECOND)
/* A longer wait is traced in pieces, so that one that never ends is seen too. */
#define TRACED_WAIT_PIECE SECOND

struct request {
    pinpool_pool *pool;
    struct thread_cache *cache;
    struct shape shape;
    int64_t timeout_ms;
    int64_t started;
    int64_t deadline;
    int64_t traced_until; /* of its wait */
    uint64_t cancellations;
    bool uses_in_flight;     /* at its last poll */
    struct dossier *dossier; /* in the debug mode */
    struct waiter *waiter;   /* while it is in line */
    void *ptr;               /* the result */
};

/* The request whose interrupt check this thread is running. */
static _Thread_local struct request *interrupted;

static bool is_settled(const struct request *request, pinpool_status status)
{
    return status != PINPOOL_OK || request->ptr;
}

static bool is_patient(const struct request *request)
{
    return request->timeout_ms != PINPOOL_WAIT_DEFAULT;
}

static unsigned refill_count(const struct request *request)
{
    return request->cache && request->pool->waiters.count == 0 ? REFILL_BLOCKS : 1;
}

/* Hands out the first block, if there is one, and stocks the cache with the rest. */
static void accept(struct request *request, struct block *blocks)
{
    if (!blocks)
        return;
    struct block *rest = blocks->next;
    if (UNLIKELY(request->dossier))
        pp_debug_adopt(&request->pool->debug, request->dossier, blocks, request->shape.size);
    request->ptr = pool_hand_out(request->pool, request->cache, blocks, request->shape.size);
    while (rest) {
        struct block *block = rest;
        rest = block->next;
        if (!request->cache || !cache_push(request->cache, block))
            pp_arenas_give(&request->pool->arenas, block);
    }
}

static pinpool_status take_pages(struct request *request)
{
    struct block *block;
    pinpool_status status = pp_arenas_take_pages(&request->pool->arenas, &request->shape, &block);
    accept(request, block);
    return status;
}

static pinpool_status take_nearby(struct request *request)
{
    if (request->shape.size_class == LARGE_CLASS)
        return take_pages(request);
    struct block *blocks;
    pinpool_status status = pp_arenas_take_small(&request->pool->arenas,
                                                 request->cache ? request->cache->home_arena : 0,
                                                 &request->shape, refill_count(request), &blocks);
    accept(request, blocks);
    return status;
}

/* A small request ends with pages of its own: a hole, or the budget, may be too small for a slab.
 */
static pinpool_status take_anywhere(struct request *request)
{
    pinpool_status status = take_nearby(request);
    if (is_settled(request, status) || request->shape.size_class == LARGE_CLASS)
        return status;
    accept(request,
           pp_arenas_borrow_small(&request->pool->arenas, &request->shape, refill_count(request)));
    return request->ptr ? PINPOOL_OK : take_pages(request);
}

/* The poll puts what it retires into this thread's cache first. */
static pinpool_status take_completed(struct request *request)
{
    request->uses_in_flight = pp_tracker_poll(&request->pool->tracker);
    struct block *block = NULL;
    if (request->cache && request->shape.alignment == PAGE_BYTES)
        block = cache_pop(request->cache, request->shape.size_class, request->shape.size);
    if (!block)
        return take_nearby(request);
    block->next = NULL;
    accept(request, block);
    return PINPOOL_OK;
}

static pinpool_status grow_once(struct request *request, struct growth *growth)
{
    struct supply *supply = &request->pool->supply;
    supply_lock_for_growth(supply);
    /* The thread that held the lock may have pinned enough for both. */
    pinpool_status status = take_anywhere(request);
    if (!is_settled(request, status))
        status = supply->ops->grow(supply, &request->shape, growth);
    if (growth->pinned)
        status = take_anywhere(request);
    lock_release(&supply->growth_lock);
    pp_decay_watch(request->pool);
    return status;
}

static bool may_unpin(const struct request *request)
{
    const pinpool_pool *pool = request->pool;
    if (heap_claim_binds(&pool->arenas.heap, &request->shape))
        return false;
    return request->timeout_ms != 0 || !pool->supply.source.ops->unpin_waits_for_gpu;
}

/* OK with no result means that the pool is at its budget. */
static pinpool_status take_or_grow(struct request *request, bool overtaking)
{
    struct growth growth = {
        .may_unpin = may_unpin(request),
        .overtaking = overtaking,
        .uses_in_flight = request->uses_in_flight,
    };
    list_init(&growth.surplus);
    if (request->pool->supply.source.ops->maps_pieces && pp_pool_pending_bytes(request->pool) > 0) {
        growth.waited = pp_clock_now() - request->started;
        growth.may_wait = request->timeout_ms == 0 ? 0 : request->deadline - request->started;
    }
    for (;;) {
        growth.pinned = false;
        pp_pool_gather(request->pool);
        pinpool_status status = take_anywhere(request);
        if (!is_settled(request, status))
            status = grow_once(request, &growth);
        bool stuck = !request->ptr && !growth.pinned && list_is_empty(&growth.surplus);
        if (stuck && status != PINPOOL_ERR_CUDA && request->dossier &&
            pp_debug_release_half(&request->pool->debug))
            continue;
        if (stuck || is_settled(request, status))
            return status;
        status = pp_supply_unpin(&request->pool->supply, &growth.surplus);
        if (status != PINPOOL_OK)
            return status;
    }
}

static pinpool_status attempt(struct request *request)
{
    pinpool_status status = take_completed(request);
    return is_settled(request, status) ? status : take_or_grow(request, false);
}

static pinpool_status refuse(const struct request *request, pinpool_status status)
{
    pinpool_pool *pool = request->pool;
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    return FAIL(status,
                "%s %s under max_pinned=%s: %s live, %s pending, %s held, %s pinned, and the "
                "largest free run is %s; free blocks sooner, raise max_pinned, or wait longer "
                "with pinpool_alloc_ex",
                status == PINPOOL_ERR_TIMEOUT ? "timed out waiting for" : "no room for",
                BYTES(request->shape.size), BYTES(pool->supply.budget),
                BYTES(counts[COUNT_LIVE_BYTES]), BYTES(counts[COUNT_PENDING_BYTES]),
                BYTES(counts[COUNT_HELD_BYTES]), BYTES(pool->supply.pinned_bytes),
                BYTES(pp_heap_usage(&pool->arenas.heap).largest_free));
}

static pinpool_status check_waiting_can_help(const struct request *request)
{
    uint64_t staying = is_patient(request) ? BLOCK_HELD : BLOCK_HELD | BLOCK_LIVE;
    if (pp_forecast_room(&request->pool->arenas.heap, &request->shape, staying,
                         supply_own_budget(&request->pool->supply)))
        return PINPOOL_OK;
    return refuse(request, PINPOOL_ERR_BUDGET);
}

static pinpool_status take_turn(struct request *request, enum turn turn)
{
    if (pp_source_is_lost(&request->pool->supply.source))
        return PINPOOL_ERR_CUDA;
    switch (turn) {
    case TURN_FIRST:
        return attempt(request);
    case TURN_LEFTOVERS: /* No poll: the first in line has the first claim on what completes. */
        return take_or_grow(request, true);
    case TURN_CANCELLED:
        return FAIL(PINPOOL_ERR_CANCELLED, "the wait for %s was ended by pinpool_cancel_waits",
                    BYTES(request->shape.size));
    default:
        return PINPOOL_OK;
    }
}

static void join_line(struct request *request, struct waiter *waiter)
{
    pp_waiter_join(&request->pool->waiters, waiter);
    request->waiter = waiter;
    request->shape.arrival = waiter->since;
}

static void leave_line(struct request *request)
{
    if (!request->waiter)
        return;
    pp_forecast_drop_claim(&request->pool->arenas.heap, &request->shape);
    pp_waiter_leave(&request->pool->waiters, request->waiter);
    request->waiter = NULL;
}

/* A check that allocates takes this request out of the line, or it would wait behind itself. */
static pinpool_status poll_interrupt(struct request *request, struct waiter *waiter)
{
    struct request *outer = interrupted;
    interrupted = request;
    pinpool_status status = pp_interrupt_poll();
    interrupted = outer;
    if (!request->waiter)
        join_line(request, waiter);
    return status;
}

static void trace_wait(struct request *request)
{
    pp_trace_note(request->pool->supply.trace, ACTIVITY_WAIT, request->traced_until,
                  request->shape.size);
    request->traced_until = pp_clock_now();
}

/* Nothing announces that an event has completed, so the first in line polls for everyone. */
static pinpool_status wait_in_line(struct request *request, struct waiter *waiter)
{
    struct waiters *waiters = &request->pool->waiters;
    struct backoff backoff = {0};
    struct claim_schedule claims = {0};
    int64_t next_forecast = pp_clock_now() + FORECAST_PERIOD;
    for (;;) {
        enum turn turn = pp_waiter_begin_turn(waiters, waiter);
        pinpool_status status = take_turn(request, turn);
        int64_t now = pp_clock_now();
        if (!is_settled(request, status) && now >= next_forecast) {
            status = check_waiting_can_help(request);
            next_forecast = pp_clock_now() + FORECAST_PERIOD;
        }
        if (is_settled(request, status))
            return status;
        if (now >= request->deadline)
            return refuse(request, PINPOOL_ERR_TIMEOUT);
        if (now - request->traced_until >= TRACED_WAIT_PIECE)
            trace_wait(request);
        if (turn != TURN_NONE)
            pp_claim_update(&claims, &request->pool->arenas.heap, &request->shape,
                            is_patient(request), supply_own_budget(&request->pool->supply));
        int64_t until = earlier(next_forecast, request->deadline);
        if (turn == TURN_FIRST && request->uses_in_flight)
            until = earlier(until, pp_backoff_next(&backoff));
        pp_waiter_rest(waiters, waiter, turn, until);
        status = poll_interrupt(request, waiter);
        if (status != PINPOOL_OK)
            return status;
    }
}

static pinpool_status wait_for_room(struct request *request)
{
    pinpool_status status = check_waiting_can_help(request);
    if (status != PINPOOL_OK)
        return status;
    if (request->timeout_ms == 0)
        return refuse(request, PINPOOL_ERR_TIMEOUT);
    struct waiter waiter = {.patient = is_patient(request),
                            .cancellations = request->cancellations};
    request->traced_until = pp_clock_now();
    join_line(request, &waiter);
    status = wait_in_line(request, &waiter);
    trace_wait(request); /* while it is in line, which keeps the pool from being destroyed */
    leave_line(request);
    return status;
}

static pinpool_status search(struct request *request)
{
    DEFER_CANCELLATION();
    if (interrupted)
        leave_line(interrupted);
    request->started = pp_clock_now();
    request->deadline = pp_clock_deadline(request->timeout_ms);
    request->cancellations = request->pool->waiters.cancellations;
    pinpool_status status = request->pool->waiters.count == 0 ? attempt(request) : PINPOOL_OK;
    return is_settled(request, status) ? status : wait_for_room(request);
}

/*
 * Best fit needs to know what is free. Without this, a repeated step starts in the gaps between its
 * last blocks, lands differently each time, and now and then needs more memory. If a poll brings
 * back much of the pool, a step has ended, and what it left in the caches would do the same.
 */
static void refresh(pinpool_pool *pool)
{
    size_t before = pp_pool_pending_bytes(pool);
    pp_tracker_refresh(&pool->tracker);
    if (before > pp_pool_pending_bytes(pool) + max_size(pool->supply.pinned_bytes / 8, MIB))
        pp_pool_gather(pool);
}

static pinpool_status serve(struct request *request)
{
    if (request->shape.size_class == LARGE_CLASS && tracker_is_stale(&request->pool->tracker))
        refresh(request->pool);
    pinpool_status status = request->pool->waiters.count == 0 ? take_nearby(request) : PINPOOL_OK;
    return is_settled(request, status) ? status : search(request);
}

/* A search always polls, so blocks are poisoned soon after their uses have completed. */
static NOINLINE pinpool_status search_in_debug_mode(struct request *request)
{
    request->dossier = pp_debug_open_dossier(&request->pool->debug);
    if (!request->dossier)
        return FAIL_NO_METADATA();
    pinpool_status status = search(request);
    if (!request->ptr)
        free(request->dossier);
    return status;
}

pinpool_status pp_pool_miss(pinpool_pool *pool, size_t size, size_t alignment, int64_t timeout_ms,
                            void **ptr)
{
    pinpool_status status = pp_supply_check_size(&pool->supply, size);
    if (status != PINPOOL_OK)
        return status;
    struct thread_cache *cache = caches_mine(&pool->caches);
    struct request request = {
        .pool = pool,
        .cache = cache ? cache : pp_caches_add_mine(&pool->caches),
        .shape = shape_of(size, alignment),
        .timeout_ms = timeout_ms,
        .uses_in_flight = true,
    };
    status = UNLIKELY(pool->settings.debug) ? search_in_debug_mode(&request) : serve(&request);
    *ptr = request.ptr;
    return status;
}
