#include "stage/slices.h"

#include <stdlib.h>

/* Smaller slices spend most of their time in CUDA's calls. */
#define FAST_SLICE (256 * KIB)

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

/* The largest power of two up to most, but no larger than the bytes need. */
static size_t slice_size_for(size_t bytes, size_t most)
{
    return (size_t)1 << floor_log2(max_size(min_size(2 * bytes - 1, most), PAGE_BYTES));
}

/* The last slice of a transfer that does not go round needs only the bytes that are left. */
static pinpool_status take_one(struct slices *slices, pinpool_pool *pool, size_t bytes,
                               int64_t timeout_ms)
{
    size_t size =
        min_size(slices->size, round_up(bytes - slices->count * slices->size, PAGE_BYTES));
    struct request request = {&pool->budget, REQUEST_SLICE, shape_of(size, 0),
                              .timeout_ms = timeout_ms};
    pinpool_status status = pp_request_run(&request);
    if (request.block) {
        slices->blocks[slices->count] = request.block;
        slices->bases[slices->count++] = block_base(request.block);
    }
    return status;
}

/* It leaves as much of the budget as it takes, so one whose stream is stuck never takes it all. */
pinpool_status pp_slices_take(struct slices *slices, pinpool_pool *pool, size_t bytes,
                              bool is_optional)
{
    if (is_taking_slices)
        return FAIL(PINPOOL_ERR_BUSY, "a staged copy on this thread is waiting at the budget, so "
                                      "its interrupt check or signal handler cannot stage another");
    is_taking_slices = true;
    size_t share = unused_budget(pool) / 2;
    size_t most =
        min_size(max_size(share, SLICES_PER_THREAD * FAST_SLICE), whole_budget(pool) / 2) /
        SLICES_PER_THREAD;
    slices->size = slice_size_for(bytes, min_size(most, pool->settings.stage_slice));
    size_t least = is_optional
                       ? slice_size_for(bytes, min_size(FAST_SLICE, pool->settings.stage_slice))
                       : PAGE_BYTES;
    pinpool_status status = PINPOOL_ERR_BUDGET;
    while (slices->size >= least &&
           (status = take_one(slices, pool, bytes, is_optional ? 0 : PINPOOL_WAIT_DEFAULT)) ==
               PINPOOL_ERR_BUDGET)
        slices->size /= 2;
    size_t count = min_size(max_size(share / slices->size, SLICES_PER_THREAD),
                            (size_t)pool->settings.stage_threads * SLICES_PER_THREAD);
    while (status == PINPOOL_OK && slices->count < count && slices->count * slices->size < bytes &&
           take_one(slices, pool, bytes, 0) == PINPOOL_OK) {
    }
    is_taking_slices = false;
    slices->is_pinned = pool->backing.source.kind != SOURCE_PAGEABLE;
    return status;
}

pinpool_status pp_slices_take_ordinary(struct slices *slices, size_t bytes)
{
    size_t size = slice_size_for(bytes, MIB);
    char *memory = aligned_alloc(PAGE_BYTES, 2 * size);
    if (!memory)
        return FAIL_NO_METADATA();
    *slices = (struct slices){
        .bases = {memory, memory + size}, .ordinary = memory, .count = 2, .size = size};
    return PINPOOL_OK;
}

/* A failed record only holds its slice, and a failed wait leaks ordinary ones. */
void pp_slices_give_back(struct slices *slices, pinpool_pool *pool, gpu_stream stream,
                         bool are_in_use)
{
    if (slices->ordinary && (!are_in_use || pp_gpu_await_stream(stream) == PINPOOL_OK))
        free(slices->ordinary);
    for (unsigned i = 0; i < slices->count && !slices->ordinary; i++) {
        if (are_in_use)
            (void)pp_pool_pass_use(pool, slices->blocks[i], stream);
        else
            pp_pool_end_use(pool, slices->blocks[i], true);
    }
}
