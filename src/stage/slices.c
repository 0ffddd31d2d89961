#include "stage/slices.h"

#include "base/clock.h"
#include "base/interrupt.h"

/* Waking a helper takes as long as copying about this much. */
#define MIN_SLICE (256 * KIB)

/* An interrupt check may run under the queue's lock, and so must not ask for it again. */
static _Thread_local bool is_taking_slices;

/* Half of what the budget has left, so that a transfer whose stream is stuck never takes it all. */
static size_t share_of_budget(pinpool_pool *pool)
{
    uint64_t counts[COUNTERS];
    pp_caches_sum(&pool->caches, counts);
    size_t used = counts[COUNT_LIVE_BYTES] + counts[COUNT_PENDING_BYTES] + counts[COUNT_HELD_BYTES];
    size_t budget = supply_own_budget(&pool->supply);
    return (budget - min_size(used, budget)) / 2;
}

/* Smaller slices for a smaller transfer, so that every seat has two, and for a smaller share. */
static size_t slice_size_for(const struct transfer *transfer, size_t share)
{
    const pinpool_pool *pool = transfer->pool;
    size_t span = transfer->size + transfer->skew;
    size_t size = min_size(span / pool->settings.stage_threads, share) / SLICES_PER_SEAT;
    size = min_size(max_size(size, MIN_SLICE), pool->settings.stage_slice);
    size = min_size(size, supply_own_budget(&pool->supply) / 2 / SLICES_PER_SEAT);
    return max_size(min_size(round_down(size, PAGE_BYTES), round_up(span, PAGE_BYTES)), PAGE_BYTES);
}

/* Needs the queue's lock. Another transfer's slices are live, yet come back by themselves. */
static pinpool_status take_first_slice(struct transfer *transfer, void **slice)
{
    for (struct backoff backoff = {0};; pp_backoff_pause(&backoff, NO_DEADLINE)) {
        bool others_have_some = transfer->station->queue->holders > 0;
        pinpool_status status = pinpool_alloc(transfer->pool, transfer->slice_size, slice);
        if (status != PINPOOL_ERR_BUDGET ||
            (!others_have_some && transfer->slice_size == PAGE_BYTES))
            return status;
        if (pp_interrupt_poll() != PINPOOL_OK)
            return PINPOOL_ERR_CANCELLED;
        if (!others_have_some)
            transfer->slice_size = round_up(transfer->slice_size / 2, PAGE_BYTES);
    }
}

pinpool_status pp_slices_take(struct transfer *transfer)
{
    struct slice_queue *queue = transfer->station->queue;
    void *slice;
    if (is_taking_slices)
        return FAIL(PINPOOL_ERR_BUSY, "a staged copy on this thread is waiting at the budget, so "
                                      "its interrupt check or signal handler cannot stage another");
    lock_acquire(&queue->lock);
    is_taking_slices = true;
    size_t share = share_of_budget(transfer->pool);
    transfer->slice_size = slice_size_for(transfer, share);
    pinpool_status status = take_first_slice(transfer, &slice);
    size_t wanted = min_size(max_size(share / transfer->slice_size, SLICES_PER_SEAT),
                             transfer->pool->settings.stage_threads * SLICES_PER_SEAT);
    wanted = min_size(wanted, transfer_parts_in(transfer, transfer->size));
    queue->holders += status == PINPOOL_OK;
    while (slice) {
        transfer->slices[transfer->slice_count++] = slice;
        if (transfer->slice_count == wanted)
            break;
        (void)pinpool_alloc_ex(transfer->pool, transfer->slice_size, 0, 0, &slice);
    }
    is_taking_slices = false;
    lock_release(&queue->lock);
    return status;
}

/* A download that succeeded has waited for every copy. A failed record only holds its slice. */
void pp_slices_give_back(struct transfer *transfer)
{
    bool in_flight = transfer->fill || transfer->status != PINPOOL_OK;
    for (unsigned i = 0; i < transfer->slice_count; i++) {
        if (in_flight)
            (void)pinpool_free_async(transfer->slices[i], transfer->lane->stream);
        else
            (void)pinpool_free(transfer->slices[i]);
    }
    transfer->station->queue->holders -= transfer->slice_count > 0;
}
