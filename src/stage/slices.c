#include "stage/slices.h"

#include <stdlib.h>

/* Waking a helper takes as long as copying about this much. */
#define MIN_SLICE (256 * KIB)

static _Thread_local bool is_taking_slices;

/* Once live blocks have overdrawn the share, a transfer need not squeeze in under it. */
static size_t whole_budget(const pinpool_pool *pool)
{
    const struct backing *backing = &pool->backing;
    return backing_overdraft(backing) > 0 ? backing->ceiling : backing_own_budget(backing);
}

static size_t unused_budget(pinpool_pool *pool)
{
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    return less(whole_budget(pool),
                counts[COUNT_LIVE_BYTES] + counts[COUNT_PENDING_BYTES] + counts[COUNT_HELD_BYTES]);
}

/*
 * Smaller slices for a smaller transfer, so that every worker has two, and for a tighter budget.
 * A worker's share is a whole number of them, or most workers would idle during the last turn.
 */
static size_t slice_size_for(pinpool_pool *pool, size_t bytes)
{
    size_t share = bytes / pool->settings.stage_threads, most = pool->settings.stage_slice;
    size_t turns = max_size((share + most - 1) / most, SLICES_PER_WORKER);
    size_t size = min_size(share / turns, unused_budget(pool) / 2 / SLICES_PER_WORKER);
    size = min_size(max_size(size, MIN_SLICE), most);
    size = min_size(size, whole_budget(pool) / 2 / SLICES_PER_WORKER);
    return max_size(min_size(round_down(size, PAGE_BYTES), round_up(bytes, PAGE_BYTES)),
                    PAGE_BYTES);
}

static pinpool_status take_one(struct slices *slices, pinpool_pool *pool, int64_t timeout_ms)
{
    struct request request = {&pool->budget, REQUEST_SLICE, shape_of(slices->size, 0),
                              .timeout_ms = timeout_ms};
    pinpool_status status = pp_request_run(&request);
    if (request.block)
        slices->blocks[slices->count++] = request.block;
    return status;
}

/* It leaves as much of the budget as it takes, so one whose stream is stuck never takes it all. */
static bool wants_more(const struct slices *slices, pinpool_pool *pool, size_t bytes)
{
    size_t taken = slices->count * slices->size;
    return taken < bytes && slices->count < pool->settings.stage_threads * SLICES_PER_WORKER &&
           (slices->count < SLICES_PER_WORKER || taken + 2 * slices->size <= unused_budget(pool));
}

pinpool_status pp_slices_take(struct slices *slices, pinpool_pool *pool, size_t bytes)
{
    if (is_taking_slices)
        return FAIL(PINPOOL_ERR_BUSY, "a staged copy on this thread is waiting at the budget, so "
                                      "its interrupt check or signal handler cannot stage another");
    is_taking_slices = true;
    slices->size = slice_size_for(pool, bytes);
    pinpool_status status;
    while ((status = take_one(slices, pool, PINPOOL_WAIT_DEFAULT)) == PINPOOL_ERR_BUDGET &&
           slices->size > PAGE_BYTES)
        slices->size = round_up(slices->size / 2, PAGE_BYTES);
    while (status == PINPOOL_OK && wants_more(slices, pool, bytes) &&
           take_one(slices, pool, 0) == PINPOOL_OK) {
    }
    is_taking_slices = false;
    slices->is_pinned = pool->backing.source.kind != SOURCE_PAGEABLE;
    return status;
}

pinpool_status pp_slices_take_ordinary(struct slices *slices, size_t bytes)
{
    size_t size = min_size(round_up(bytes, PAGE_BYTES), MIB);
    char *memory = aligned_alloc(PAGE_BYTES, SLICES_PER_WORKER * size);
    if (!memory)
        return FAIL_NO_METADATA();
    *slices = (struct slices){.ordinary = memory, .count = SLICES_PER_WORKER, .size = size};
    return PINPOOL_OK;
}

/* A failed record only holds its slice, and a failed wait leaks ordinary ones. */
void pp_slices_give_back(struct slices *slices, pinpool_pool *pool, gpu_stream stream)
{
    if (slices->ordinary && (!stream || pp_gpu_await_stream(stream) == PINPOOL_OK))
        free(slices->ordinary);
    for (unsigned i = 0; i < slices->count && !slices->ordinary; i++) {
        if (stream)
            (void)pp_pool_pass_use(pool, slices->blocks[i], stream);
        else
            pp_pool_end_use(pool, slices->blocks[i], true);
    }
}
