#include "budget/miss.h"

#include "backing/chunk_policy.h"
#include "base/cancel.h"
#include "base/interrupt.h"
#include "binding/watched.h"
#include "budget/take.h"

#include <stdlib.h>

/* A longer wait is traced in parts, so that one that never ends is seen too. */
#define TRACED_WAIT_PART SECOND
/* How often a waiter asks a full host again. */
#define OVERDRAFT_PERIOD (100 * MILLISECOND)

/* The request whose interrupt check is running. One made in the check must not wait behind it. */
static _Thread_local struct request *interrupted;

static pinpool_status take(struct request *request, int64_t now)
{
    if (request->is_queued)
        return pp_queue_serve(request, now);
    pp_caches_gather(request->budget->caches);
    return pp_take_anywhere(request);
}

/* Any take can end a turn: an earlier waiter may have come back. */
static bool has_turn(const struct request *request)
{
    return !request->is_queued || request->standing.may_take;
}

static pinpool_status grow_once(struct request *request, struct growth *growth, int64_t now)
{
    struct backing *backing = request->budget->backing;
    growth_step *grow = request_is_for_block(request)      ? backing->ops->grow
                        : request->kind == REQUEST_RESERVE ? backing->ops->reserve
                                                           : pp_backing_adopt;
    growth->pinned = false;
    backing_lock_for_growth(backing);
    if (request->overdraws)
        growth->limit =
            pp_overdraft_limit(&request->budget->overdraft, request->resident, &request->available);
    /* The thread that held the lock may have pinned enough for both. */
    pinpool_status status = take(request, now);
    if (status == NO_ROOM_YET && has_turn(request) &&
        (status = grow(backing, growth)) == PINPOOL_OK) {
        if (!growth->pinned)
            status = NO_ROOM_YET;
        else if (request_is_for_block(request))
            status = take(request, now);
    }
    lock_release(&backing->growth_lock);
    pp_decay_watch(request->budget->decay);
    return status;
}

/* True if elastic channels have given back some of the headroom that the request lacks. */
static bool reclaim(const struct request *request)
{
    const struct backing *backing = request->budget->backing;
    size_t adopted = backing->adopted_bytes;
    size_t headroom = less(backing->max_pinned, backing->pinned_bytes);
    if (adopted == 0 || request->timeout_ms == 0 ||
        headroom >= round_up(request->shape.size, GRANULE_BYTES))
        return false;
    pp_borrowers_trim(&request->budget->borrowers, 0);
    return backing->adopted_bytes < adopted;
}

void pp_budget_review_withheld(struct budget *budget)
{
    if (!pp_withheld_review(&budget->withheld))
        return;
    pp_queue_notify(&budget->queue);
    if (budget->decay->asleep)
        pp_decay_wake(budget->decay);
}

static pinpool_status unpin_withheld(const struct request *request, bool *has_unpinned)
{
    *has_unpinned = false;
    return request_may_unpin_withheld(request)
               ? pp_withheld_unpin(&request->budget->withheld, has_unpinned)
               : PINPOOL_OK;
}

/* The streams are asked only if there is enough to unpin. */
static bool gpu_may_be_busy(const struct request *request)
{
    struct backing *backing = request->budget->backing;
    if (request->uses_in_flight || !pp_watched_exist() || !backing->source.ops->unpin_waits_for_gpu)
        return request->uses_in_flight;
    size_t idle = pp_heap_idle(backing->heap, request->shape.arrival).bytes;
    return max_size(idle, request->budget->withheld.bytes) <= MAX_IDLE_BEFORE_GROWTH ||
           pp_watched_are_busy();
}

static pinpool_status grow(struct request *request, int64_t now)
{
    struct budget *budget = request->budget;
    const struct source_ops *source = budget->backing->source.ops;
    bool is_overtaking = request->is_queued && !request->standing.is_first;
    struct growth growth = {
        .shape = request->shape,
        .earmark = request->is_queued ? &request->waiter.plan.firm : NULL,
        .limit = budget->backing->max_pinned,
        .may_unpin = request_may_unpin(request),
        /* To leave the budget to those ahead; or since chunks that double would pin two rings. */
        .is_exact = is_overtaking || request->kind == REQUEST_SLICE,
        .gpu_may_be_busy = gpu_may_be_busy(request),
    };
    list_init(&growth.surplus);
    if (source->maps_granules && !is_overtaking && pp_caches_pending_bytes(budget->caches) > 0) {
        growth.waited = now - request->started;
        growth.may_wait = request->deadline - request->started;
    }
    if (budget->backing->shrink_before_growth && budget->withheld.bytes > MAX_IDLE_BEFORE_GROWTH &&
        !(growth.gpu_may_be_busy && source->unpin_waits_for_gpu))
        (void)unpin_withheld(request, &(bool){false});
    for (;;) {
        pinpool_status status = grow_once(request, &growth, now);
        bool has_moved = growth.pinned || !list_is_empty(&growth.surplus);
        pinpool_status unpinned = pp_backing_unpin(budget->backing, &growth.surplus);
        if (status == NO_ROOM_YET && unpinned != PINPOOL_OK)
            return unpinned;
        if (status == NO_ROOM_YET && (has_moved || reclaim(request)))
            continue;
        if (status != NO_ROOM_YET && status != PINPOOL_ERR_NO_MEMORY)
            return status;
        if (budget->debug && pp_debug_release_half(budget->debug))
            continue;
        unpinned = unpin_withheld(request, &has_moved);
        if (!has_moved)
            return unpinned == PINPOOL_OK ? status : unpinned;
    }
}

/* The poll puts what it retires into this thread's cache first. */
static pinpool_status attempt(struct request *request, int64_t now)
{
    request->uses_in_flight = pp_tracker_poll(request->budget->tracker);
    pp_budget_review_withheld(request->budget);
    pinpool_status status = NO_ROOM_YET;
    if (!request->is_queued && request_is_for_block(request))
        status = pp_take_cached(request);
    if (status == NO_ROOM_YET)
        status = take(request, now);
    bool may_grow = has_turn(request) && backing_overdraft(request->budget->backing) == 0;
    return status == NO_ROOM_YET && may_grow ? grow(request, now) : status;
}

/* A transfer's own slices look pending, and would keep it to one of them. */
static bool should_wait_for_pending(const struct request *request)
{
    struct backing *backing = request->budget->backing;
    if (request->kind == REQUEST_SLICE && request->timeout_ms == 0)
        return backing_overdraft(backing) == 0;
    struct need need = request_need(request);
    need.shape.arrival = AFTER_TAKEN;
    need.cannot_grow |= !request_may_unpin(request);
    return pp_fit_find(backing->heap, &need, BLOCK_LIVE | BLOCK_HELD, NULL);
}

void pp_request_end_turn(struct request *request)
{
    pp_turn_end(&request->turn);
    if (backing_overdraft(request->budget->backing) > 0)
        pp_overdraft_watch(&request->budget->overdraft, pp_clock_now());
}

/* If the host is full, the queue decides whether waiting for frees can help. */
static pinpool_status overdraw(struct request *request, int64_t now)
{
    if (!has_turn(request) || now < request->next_overdraft || should_wait_for_pending(request) ||
        !pp_turn_try(&request->turn, request->budget->overdraft.host->root, now))
        return NO_ROOM_YET;
    request->overdraws = true;
    pinpool_status status = grow(request, now);
    request->overdraws = false;
    bool pins_later = request->kind == REQUEST_CHANNEL || request->kind == REQUEST_REGISTRATION;
    if (status != PINPOOL_OK || !pins_later)
        pp_request_end_turn(request);
    if (status != NO_ROOM_YET || !has_turn(request))
        return status;
    request->next_overdraft = now + OVERDRAFT_PERIOD;
    pp_queue_note_full_host(request);
    return pp_queue_serve(request, now);
}

/* Free memory comes before the poll, which another thread's call of the driver can hold up. */
pinpool_status pp_request_step(struct request *request, int64_t now)
{
    if (pp_source_is_lost(&request->budget->backing->source))
        return PINPOOL_ERR_CUDA;
    pinpool_status status = pp_queue_serve(request, now);
    if (status == NO_ROOM_YET)
        status = attempt(request, now);
    if (status == NO_ROOM_YET && backing_may_overdraw(request->budget->backing))
        status = overdraw(request, now);
    return status == NO_ROOM_YET ? pp_queue_end_step(request, now) : status;
}

pinpool_status pp_request_begin(struct request *request, int64_t now)
{
    struct budget *budget = request->budget;
    request->started = now;
    request->deadline = deadline_after(now, request->timeout_ms);
    request->cancellations = budget->queue.cancellations;
    if (UNLIKELY(budget->debug) && request_is_for_block(request) &&
        !(request->debug_record = pp_debug_open_record(budget->debug)))
        return FAIL_NO_METADATA();
    pinpool_status status = budget->queue.length == 0 ? attempt(request, now) : NO_ROOM_YET;
    if (status != NO_ROOM_YET)
        return status;
    pp_budget_review_withheld(budget);
    pp_queue_join(request, interrupted && interrupted->budget == budget ? interrupted : NULL);
    return pp_request_step(request, now);
}

/* Another thread may have served it while its own growth failed. */
pinpool_status pp_request_end(struct request *request, pinpool_status status)
{
    if (request->is_queued)
        pp_queue_leave(request);
    if (!request->block)
        free(request->debug_record);
    else if (status != PINPOOL_OK && pp_source_is_lost(&request->budget->backing->source))
        request->block = NULL; /* its address may be another pool's by now */
    return request->block && status != PINPOOL_ERR_CANCELLED ? PINPOOL_OK : status;
}

static pinpool_status poll_interrupt(struct request *request)
{
    struct request *outer = interrupted;
    interrupted = request;
    pinpool_status status = pp_interrupt_poll();
    interrupted = outer;
    return status;
}

/* Nothing announces that an event has completed, so the first waiter polls for everyone. */
static pinpool_status wait_for_room(struct request *request)
{
    struct backoff backoff = {0};
    pinpool_status status = NO_ROOM_YET;
    for (int64_t traced = request->started, now = traced; status == NO_ROOM_YET;) {
        int64_t until = earlier(now + REVIEW_PERIOD, request->deadline);
        if (request->standing.is_first && request->uses_in_flight)
            until = earlier(until, pp_backoff_next(&backoff));
        pp_queue_rest(request, until);
        status = poll_interrupt(request);
        now = pp_clock_now();
        if (status == PINPOOL_OK)
            status = pp_request_step(request, now);
        if (status != NO_ROOM_YET || now - traced >= TRACED_WAIT_PART) {
            pp_trace_note(request->budget->backing->trace, ACTIVITY_WAIT, traced,
                          request->shape.size);
            traced = pp_clock_now();
        }
    }
    return status;
}

/*
 * Best fit needs to know what is free. Without this, a repeated step starts in the gaps between its
 * last blocks, lands differently each time, and now and then needs more memory. If a poll brings
 * back much of the pool, a step has ended, and what it left in the caches would do the same.
 */
static void refresh(struct budget *budget)
{
    size_t before = pp_caches_pending_bytes(budget->caches);
    pp_tracker_refresh(budget->tracker);
    if (less(before, pp_caches_pending_bytes(budget->caches)) >
        max_size(budget->backing->pinned_bytes / 8, MIB))
        pp_caches_gather(budget->caches);
}

/*
 * A new block beside withheld ones would keep their chunk pinned. That matters once the budget
 * cannot make up for them, and is worth an unpin that waits for nothing.
 */
static NOINLINE void unpin_withheld_early(const struct request *request)
{
    DEFER_CANCELLATION();
    struct budget *budget = request->budget;
    const struct backing *backing = budget->backing;
    bool uses_in_flight = pp_tracker_poll(budget->tracker);
    budget->withheld.has_grown = false;
    pp_budget_review_withheld(budget);
    if (backing->shrink_before_growth && !uses_in_flight &&
        budget->withheld.bytes > less(backing->max_pinned, backing->pinned_bytes) &&
        !(pp_watched_exist() && pp_watched_are_busy()))
        (void)unpin_withheld(request, &(bool){false});
}

/* The debug mode always polls, so that blocks are poisoned soon after their uses have completed. */
pinpool_status pp_request_run(struct request *request)
{
    struct budget *budget = request->budget;
    pinpool_status status = pp_backing_check_size(budget->backing, request->shape.size);
    if (status != PINPOOL_OK)
        return status;
    if (UNLIKELY(LOAD_RELAXED(&budget->withheld.has_grown))) /* only a hint */
        unpin_withheld_early(request);
    if (request_is_for_block(request) && !budget->debug) {
        request->cache = caches_mine_or_new(budget->caches);
        if (request->shape.size_class == LARGE_CLASS && tracker_is_stale(budget->tracker))
            refresh(budget);
        if (budget->queue.length == 0 && (status = pp_take_nearby(request)) != NO_ROOM_YET)
            return status;
    }
    DEFER_CANCELLATION();
    status = pp_request_begin(request, pp_clock_now());
    return pp_request_end(request, status == NO_ROOM_YET ? wait_for_room(request) : status);
}
