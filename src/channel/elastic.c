#include "channel/elastic.h"

#include <pinpool/stage.h>
#include <stdio.h>

/* The consumer holds a new block and its last one, and the one before may still be pending. */
enum { CONSUMERS_BLOCKS = 3 };
/* A stream may be waiting for something that the program does later. */
#define PATIENCE (10 * SECOND)

static struct occupancy occupancy_of(pinpool_pool *pool)
{
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    return (struct occupancy){pool->backing.pinned_bytes, counts[COUNT_LIVE_BYTES] +
                                                              counts[COUNT_PENDING_BYTES] +
                                                              counts[COUNT_HELD_BYTES]};
}

/* What the channel has, and could get, if the parent may pin so much. */
static size_t room_under(const struct elastic *elastic, size_t limit)
{
    const struct backing *backing = &elastic->parent->backing;
    size_t idle =
        less(pp_arenas_usage(&elastic->parent->arenas).free_bytes, backing->reserved_bytes);
    return less(limit, backing->pinned_bytes) + idle + elastic->parent->budget.withheld.bytes +
           elastic->pinned.pool->backing.pinned_bytes;
}

/* Only the consumer's demand overdraws the parent's share. */
static size_t available_bytes(const struct elastic *elastic)
{
    return room_under(elastic, elastic->parent->backing.ceiling);
}

/* Blocks that are not claimed yet can stay for long, so they get at most half of the budget. */
static size_t producers_share(const struct elastic *elastic, size_t size)
{
    size_t available = room_under(elastic, elastic->parent->backing.max_pinned);
    size_t limit = min_size(available, elastic->pinned.pool->backing.max_pinned);
    return min_size(available / 2, less(limit, max_size(CONSUMERS_BLOCKS * size, limit / 8)));
}

/*
 * One attempt, in which the parent may unpin its idle memory. A wait would run the interrupt check
 * under the growth lock.
 */
static pinpool_status add_segment(struct elastic *elastic, pinpool_pool *pool, size_t size)
{
    if (pool == elastic->plain.pool)
        return pp_backing_add_chunk(&pool->backing, size);
    struct request request = {&elastic->parent->budget, REQUEST_CHANNEL, shape_of_pages(size),
                              .timeout_ms = PINPOOL_WAIT_DEFAULT};
    if (pp_request_end(&request, pp_request_begin(&request, pp_clock_now())) != PINPOOL_OK)
        return NO_ROOM_YET;
    pinpool_status status = pp_backing_add_chunk(&pool->backing, size);
    if (status != PINPOOL_OK)
        pp_backing_disown(&elastic->parent->backing, size);
    pp_request_end_turn(&request);
    return status;
}

struct want {
    struct tier *tier;
    size_t size;
    size_t limit;   /* on the pool's total */
    bool may_unpin; /* to stay within that */
};

/* Runs without the lock. */
static pinpool_status grow(struct elastic *elastic, struct want want, size_t ceiling)
{
    pinpool_pool *pool = want.tier->pool;
    size_t least = round_up(want.size, GRANULE_BYTES);
    size_t total = pool->backing.pinned_bytes;
    if (total + least > ceiling || (want.may_unpin && total + least > want.limit))
        (void)pinpool_trim(pool, 0);
    struct occupancy occupancy = occupancy_of(pool);
    if (occupancy.total + least > want.limit)
        return NO_ROOM_YET;
    bool is_splintered = pp_arenas_usage(&pool->arenas).largest_free < want.size;
    size_t size =
        pp_segment_size(want.size, occupancy, is_splintered, min_size(ceiling, want.limit));
    return add_segment(elastic, pool, size);
}

/* The pools never grow or wait by themselves, so any failure is a miss. */
static bool take(pinpool_pool *pool, size_t size, size_t largest_segment, void **ptr)
{
    struct request request = {&pool->budget, REQUEST_BLOCK, shape_of_pages(size), .timeout_ms = 0};
    request.shape.largest_chunk = largest_segment;
    if (pp_request_run(&request) != PINPOOL_OK)
        return false;
    *ptr = block_base(request.block);
    return true;
}

/* Only one thread at a time grows the pools, which keeps them within their limits. */
static pinpool_status grow_unlocked(struct elastic *elastic, struct want want, size_t ceiling)
{
    bool pins = want.tier == &elastic->pinned;
    if (pins && elastic->refusal != PINPOOL_OK)
        return FAIL(elastic->refusal, "%s", elastic->refusal_text);
    lock_release(elastic->lock);
    lock_acquire(&elastic->growth_lock);
    pinpool_status status = grow(elastic, want, ceiling);
    lock_release(&elastic->growth_lock);
    lock_acquire(elastic->lock);
    if (pins && status != PINPOOL_OK && status != NO_ROOM_YET)
        pp_elastic_refuse(elastic, status);
    return status;
}

/* Another thread may take a new segment, or a trim release it, before this one has the lock. */
static pinpool_status take_or_grow(struct elastic *elastic, struct want want, void **ptr)
{
    enum { MAX_GROWTHS = 100 };
    pinpool_pool *pool = want.tier->pool;
    pp_demand_note(&want.tier->demand, want.size, occupancy_of(pool).in_use);
    for (int growths = 0; growths < MAX_GROWTHS; growths++) {
        size_t ceiling = pp_demand_ceiling(&want.tier->demand);
        size_t grown = pool->backing.pinned_bytes + round_up(want.size, GRANULE_BYTES);
        bool may_choose = grown <= min_size(ceiling, want.limit) &&
                          (want.tier != &elastic->pinned || elastic->refusal == PINPOOL_OK);
        if (take(pool, want.size, may_choose ? largest_segment_for(want.size) : 0, ptr))
            return PINPOOL_OK;
        pinpool_status status = grow_unlocked(elastic, want, ceiling);
        if (status == NO_ROOM_YET && take(pool, want.size, 0, ptr))
            return PINPOOL_OK;
        if (status != PINPOOL_OK)
            return status;
    }
    return FAIL_NO_METADATA();
}

static bool take_pinned(struct elastic *elastic, size_t size, void **ptr)
{
    pinpool_pool *pool = elastic->pinned.pool;
    if (!pool || pool_check(pool, __func__) != PINPOOL_OK)
        return false;
    (void)pp_tracker_poll(&pool->tracker);
    size_t share = producers_share(elastic, size);
    size_t limit = min_size(round_up(share, GRANULE_BYTES), pool->backing.max_pinned);
    return occupancy_of(pool).in_use + size <= share &&
           take_or_grow(elastic, (struct want){&elastic->pinned, size, limit, false}, ptr) ==
               PINPOOL_OK;
}

pinpool_status pp_elastic_alloc(struct elastic *elastic, size_t size, bool may_pin, void **ptr)
{
    size_t ram = elastic->plain.pool->backing.max_pinned;
    if (may_pin && size <= ram && take_pinned(elastic, size, ptr))
        return PINPOOL_OK;
    pinpool_status status =
        size <= ram ? take_or_grow(elastic, (struct want){&elastic->plain, size, ram, true}, ptr)
                    : NO_ROOM_YET;
    if (status == NO_ROOM_YET)
        return FAIL(PINPOOL_ERR_NO_MEMORY,
                    "%s (%zu bytes) and the channel's other blocks are more than this host's %s",
                    BYTES(size), size, BYTES(ram));
    return status;
}

static pinpool_status explain_no_room(const struct elastic *elastic, size_t size)
{
    size_t cap = elastic->pinned.pool->backing.max_pinned;
    size_t available = available_bytes(elastic);
    size_t in_use = occupancy_of(elastic->pinned.pool).in_use;
    if (backing_may_overdraw(&elastic->parent->backing) && cap == elastic->parent->backing.ceiling)
        return FAIL(PINPOOL_ERR_BUDGET,
                    "%s found no room beside the %s in use, since the process is past its share "
                    "and the host has none to spare now",
                    BYTES(size), BYTES(in_use));
    return FAIL(PINPOOL_ERR_BUDGET, "%s found no room beside the %s in use, since %s %s",
                BYTES(size), BYTES(in_use),
                cap < available ? "the channel may pin only" : "max_pinned leaves the channel",
                BYTES(min_size(cap, available)));
}

static bool has_pending(pinpool_pool *pool)
{
    (void)pp_tracker_poll(&pool->tracker);
    return pp_caches_pending_bytes(&pool->caches) > 0;
}

/* Whether blocks are pending is asked before each try, so that the last try sees them back. */
static pinpool_status await_pinned(struct elastic *elastic, struct polling *polling, size_t size,
                                   void **ptr)
{
    pinpool_pool *pool = elastic->pinned.pool;
    for (;;) {
        size_t limit = min_size(available_bytes(elastic), pool->backing.max_pinned);
        bool waits = has_pending(pool) && size <= limit && pp_clock_now() < polling->deadline;
        pinpool_status status =
            size <= limit
                ? take_or_grow(elastic, (struct want){&elastic->pinned, size, limit, !waits}, ptr)
                : NO_ROOM_YET;
        if (status != NO_ROOM_YET || !waits)
            return status == NO_ROOM_YET ? explain_no_room(elastic, size) : status;
        lock_release(elastic->lock);
        status = pp_polling_pause(polling);
        lock_acquire(elastic->lock);
        if (status == PINPOOL_ERR_CANCELLED)
            return status;
    }
}

pinpool_status pp_elastic_pin(struct elastic *elastic, void **ptr, size_t size)
{
    if (!elastic->pinned.pool)
        return FAIL(elastic->refusal, "%s", elastic->refusal_text);
    void *copy;
    pinpool_status status = pool_check(elastic->pinned.pool, "pinpool_channel_pin");
    if (status != PINPOOL_OK)
        return status;
    struct polling polling =
        pp_polling_begin(elastic->parent, "pinpool_channel_pin", pp_clock_now() + PATIENCE);
    status = await_pinned(elastic, &polling, size, &copy);
    pp_polling_end(&polling);
    if (status != PINPOOL_OK)
        return status;
    lock_release(elastic->lock);
    pinpool_host_copy(copy, *ptr, size);
    (void)pinpool_free(*ptr);
    *ptr = copy;
    lock_acquire(elastic->lock);
    return PINPOOL_OK;
}

/* The first trim only brings back what has completed. */
static pinpool_status trim_to(pinpool_pool *pool, size_t total)
{
    pinpool_status status = pinpool_trim(pool, SIZE_MAX);
    size_t idle = pp_heap_idle(&pool->arenas.heap, LAST_ARRIVAL).bytes;
    size_t busy = less(pool->backing.pinned_bytes, idle);
    return status == PINPOOL_OK ? pinpool_trim(pool, less(total, busy)) : status;
}

/* What stays idle is pinned, where anything can be. */
static pinpool_status trim_pools(const struct elastic *elastic, size_t keep_bytes)
{
    pinpool_pool *pinned = elastic->pinned.pool;
    pinpool_status status = trim_to(elastic->plain.pool, pinned ? 0 : keep_bytes);
    return pinned && status == PINPOOL_OK ? trim_to(pinned, keep_bytes) : status;
}

static void forget_demand(struct tier *tier)
{
    if (tier->pool)
        tier->demand =
            (struct demand){.peak = min_size(tier->demand.peak, tier->pool->backing.pinned_bytes)};
}

pinpool_status pp_elastic_trim(struct elastic *elastic, size_t keep_bytes)
{
    lock_release(elastic->lock);
    pinpool_status status = trim_pools(elastic, keep_bytes);
    /* An idle segment late in the file may be keeping the pages of many that are gone. */
    if (status == PINPOOL_OK &&
        pp_shared_file_stranded(elastic->plain.pool->backing.source.shared_file) > keep_bytes / 2)
        status = trim_pools(elastic, 0);
    lock_acquire(elastic->lock);
    forget_demand(&elastic->pinned);
    forget_demand(&elastic->plain);
    if (elastic->pinned.pool)
        elastic->refusal = PINPOOL_OK;
    return status;
}

static void trim_for_parent(struct borrower *borrower, size_t keep_bytes)
{
    (void)trim_pools(CONTAINER_OF(borrower, struct elastic, borrower), keep_bytes);
}

/* The source's own message would suggest another source, which a channel cannot use. */
void pp_elastic_refuse(struct elastic *elastic, pinpool_status status)
{
    elastic->refusal = status;
    (void)snprintf(elastic->refusal_text, sizeof elastic->refusal_text, "%s",
                   status == PINPOOL_ERR_UNSUPPORTED
                       ? "this driver does not allow cudaHostRegister, which pins shared memory"
                       : pinpool_last_error());
}

void pp_elastic_begin(struct elastic *elastic)
{
    pp_lock_init(&elastic->growth_lock, RANK_SEGMENTS);
    if (elastic->pinned.pool)
        elastic->pinned.pool->backing.lender = &elastic->parent->backing;
    elastic->borrower.trim = trim_for_parent;
    pp_borrowers_add(&elastic->parent->budget.borrowers, &elastic->borrower);
}

void pp_elastic_end(struct elastic *elastic)
{
    pp_borrowers_remove(&elastic->parent->budget.borrowers, &elastic->borrower);
    pp_lock_destroy(&elastic->growth_lock);
    if (elastic->pinned.pool)
        elastic->pinned.pool->backing.lender = NULL;
}
