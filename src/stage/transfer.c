#include "stage/transfer.h"

#include "base/clock.h"
#include "base/interrupt.h"

#include <stdio.h>

/* Waking a helper takes as long as copying about this much. */
#define MIN_SLICE (256 * KIB)

/* An interrupt check may run under the queue's lock, and so must not ask for it again. */
static _Thread_local bool is_taking_slices;

/* Takes the message of this thread's last failure. Parts after offset are no longer taken. */
static void fail_at(struct transfer *transfer, size_t offset, pinpool_status status)
{
    spin_acquire(&transfer->lock);
    if (transfer->status == PINPOOL_OK || offset < transfer->arrived) {
        transfer->arrived = min_size(offset, transfer->arrived);
        transfer->status = status;
        (void)snprintf(transfer->message, sizeof transfer->message, "%s", pinpool_last_error());
    }
    spin_release(&transfer->lock);
}

static bool take_part(struct transfer *transfer, struct part *part)
{
    size_t start = transfer->parts_taken++ * transfer->slice_size;
    part->offset = start - min_size(start, transfer->skew);
    if (part->offset >= transfer->arrived)
        return false;
    part->size =
        min_size(start + transfer->slice_size - transfer->skew, transfer->size) - part->offset;
    return true;
}

/* The caller's stream may be far behind, and only a wait for the copies themselves is short. */
static pinpool_status await_slice(struct transfer *transfer, unsigned slice)
{
    pinpool_status status =
        transfer->lane_is_moving ? PINPOOL_OK : pp_await_patiently(transfer->lane->begun);
    if (status != PINPOOL_OK)
        return status;
    transfer->lane_is_moving = true;
    return pp_gpu_await_event(transfer->lane->copied[slice]);
}

static pinpool_status mark_slice(struct transfer *transfer, unsigned slice)
{
    gpu_event *event = &transfer->lane->copied[slice];
    pinpool_status status = *event ? PINPOOL_OK : pp_gpu_create_event(NULL, event);
    return status == PINPOOL_OK ? pp_gpu_record_event(*event, transfer->lane->stream) : status;
}

static void *device_at(const struct transfer *transfer, size_t offset)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): not the host's */
    return (void *)(transfer->device + offset);
}

static bool send_part(struct transfer *transfer, unsigned slice, struct part part, bool reused)
{
    pinpool_status status = reused ? await_slice(transfer, slice) : PINPOOL_OK;
    if (status != PINPOOL_OK) {
        fail_at(transfer, part.offset, status);
        return false;
    }
    size_t start = 0;
    pinpool_status filled = transfer->fill(transfer, transfer->slices[slice], &part, &start);
    if (filled != PINPOOL_OK)
        fail_at(transfer, part.offset + part.size, filled);
    if (part.size > 0)
        status =
            pp_gpu_copy_to_device(device_at(transfer, part.offset), transfer->slices[slice] + start,
                                  part.size, transfer->lane->stream);
    if (status == PINPOOL_OK)
        status = mark_slice(transfer, slice);
    if (status != PINPOOL_OK)
        fail_at(transfer, part.offset, status);
    return status == PINPOOL_OK;
}

static size_t parts_in(const struct transfer *transfer, size_t size)
{
    return (size + transfer->skew - 1) / transfer->slice_size + 1;
}

/* If every part can have a slice, nothing waits for the GPU, however few helpers come. */
static void upload_parts(struct transfer *transfer, unsigned first, unsigned count)
{
    bool all_fit = parts_in(transfer, transfer->size) <= transfer->slice_count;
    struct part part;
    for (unsigned turn = 0; take_part(transfer, &part); turn++) {
        size_t slice = all_fit ? parts_in(transfer, part.offset + 1) - 1 : first + turn % count;
        if (!send_part(transfer, (unsigned)slice, part, !all_fit && turn >= count))
            return;
    }
}

static pinpool_status request_part(struct transfer *transfer, unsigned slice, struct part part)
{
    pinpool_status status =
        pp_gpu_copy_to_host(transfer->slices[slice], device_at(transfer, part.offset), part.size,
                            transfer->lane->stream);
    return status == PINPOOL_OK ? mark_slice(transfer, slice) : status;
}

static void download_parts(struct transfer *transfer, unsigned first, unsigned count)
{
    struct part parts[SLICES_PER_SEAT] = {{0}};
    pinpool_status status = PINPOOL_OK;
    for (unsigned turn = 0, idle = 0; idle < count && status == PINPOOL_OK; turn++) {
        unsigned slice = first + turn % count;
        struct part *part = &parts[turn % count];
        if (part->size > 0 && (status = await_slice(transfer, slice)) == PINPOOL_OK)
            pp_host_copy(&transfer->station->from_slices, transfer->host + part->offset,
                         transfer->slices[slice], part->size);
        part->size = 0;
        if (status == PINPOOL_OK && take_part(transfer, part))
            status = request_part(transfer, slice, *part);
        else
            idle++;
    }
    if (status != PINPOOL_OK)
        fail_at(transfer, 0, status);
}

/* A helper that cannot enter the context has taken no part, and leaves them to the others. */
static void work(void *context, unsigned seat)
{
    struct transfer *transfer = context;
    struct gpu_scope scope;
    if (seat > 0 && pp_gpu_enter(&scope, transfer->station->context) != PINPOOL_OK)
        return;
    unsigned first = seat * SLICES_PER_SEAT;
    unsigned count = (unsigned)min_size(transfer->slice_count - first, SLICES_PER_SEAT);
    (transfer->fill ? upload_parts : download_parts)(transfer, first, count);
    if (seat > 0)
        pp_gpu_leave(&scope);
}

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

/* Needs the queue's lock. Another transfer's slices are live, and yet will come back by themselves.
 */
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

/* Waits only for the first. With fewer slices than it would like, a transfer is merely slower. */
static pinpool_status take_slices(struct transfer *transfer)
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
    wanted = min_size(wanted, parts_in(transfer, transfer->size));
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
static void give_slices_back(struct transfer *transfer)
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

static pinpool_status order(gpu_stream later, gpu_stream earlier, gpu_event event)
{
    pinpool_status status = pp_gpu_record_event(event, earlier);
    return status == PINPOOL_OK ? pp_gpu_order_after(later, event) : status;
}

/* If the stream cannot be made to wait for the lane, this thread waits in its place. */
static void run_on_lane(struct transfer *transfer, gpu_stream stream)
{
    struct lane *lane = transfer->lane;
    pinpool_status status = order(lane->stream, stream, lane->begun);
    if (status == PINPOOL_OK)
        status = take_slices(transfer);
    if (status == PINPOOL_OK) {
        struct job job = {work, transfer, (transfer->slice_count + 1) / SLICES_PER_SEAT, 0, 0, {0}};
        pp_crew_run(&transfer->station->crew, &job);
    } else {
        fail_at(transfer, 0, status);
    }
    give_slices_back(transfer);
    if (order(stream, lane->stream, lane->ended) != PINPOOL_OK &&
        (status = pp_gpu_await_stream(lane->stream)) != PINPOOL_OK)
        fail_at(transfer, 0, status);
}

/* CUDA checks each part alone, and would refuse an overrun only after the parts before it. */
static pinpool_status check_device_end(const struct transfer *transfer)
{
    enum gpu_memory kind;
    pinpool_status status = pp_gpu_classify(device_at(transfer, transfer->size - 1), &kind);
    if (status != PINPOOL_OK || kind != GPU_MEMORY_ORDINARY)
        return status;
    return FAIL(PINPOOL_ERR_INVALID, "the %zu bytes at %p do not end in device memory",
                transfer->size, device_at(transfer, 0));
}

pinpool_status pp_transfer_run(struct transfer *transfer, gpu_stream stream)
{
    gpu_context context;
    uint64_t context_id;
    struct gpu_scope scope;
    struct gpu_stream_state state;
    pinpool_status status = pp_gpu_inspect_stream(stream, &state);
    if (status == PINPOOL_OK)
        status = pp_gpu_stream_context(stream, &context, &context_id);
    if (status == PINPOOL_OK)
        status = pp_stager_station(transfer->pool, context, context_id, &transfer->station);
    if (status == PINPOOL_OK)
        status = pp_gpu_enter(&scope, context);
    if (status != PINPOOL_OK)
        return status;
    status = check_device_end(transfer);
    if (status == PINPOOL_OK)
        status = pp_station_take_lane(transfer->station, state.id, &transfer->lane);
    if (status == PINPOOL_OK) {
        spin_init(&transfer->lock, RANK_TRANSFER);
        transfer->arrived = transfer->size;
        run_on_lane(transfer, stream);
        transfer->lane->taken = false;
        if (transfer->status != PINPOOL_OK)
            status = FAIL(transfer->status, "%s", transfer->message);
    }
    pp_gpu_leave(&scope);
    return status;
}
