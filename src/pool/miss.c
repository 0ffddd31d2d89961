/*
 * Allocation's slow path. It tries, in order: the thread's arena and the heap; uses that have
 * completed; other threads' caches and arenas; growth within the budget; waiting.
 */
#include "pool/request.h"

#include "base/cancel.h"
#include "base/clock.h"

#include <stdlib.h>

enum { REFILL_BLOCKS = 8 };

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

/* A small request ends with its own pages: a hole, or the budget, may be too small for a slab. */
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

pinpool_status pp_request_take_or_grow(struct request *request, bool overtaking)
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

pinpool_status pp_request_attempt(struct request *request)
{
    pinpool_status status = take_completed(request);
    return is_settled(request, status) ? status : pp_request_take_or_grow(request, false);
}

static pinpool_status search(struct request *request)
{
    DEFER_CANCELLATION();
    pp_request_make_way();
    request->started = pp_clock_now();
    request->deadline = pp_clock_deadline(request->timeout_ms);
    request->cancellations = request->pool->waiters.cancellations;
    pinpool_status status =
        request->pool->waiters.count == 0 ? pp_request_attempt(request) : PINPOOL_OK;
    return is_settled(request, status) ? status : pp_request_wait(request);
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
