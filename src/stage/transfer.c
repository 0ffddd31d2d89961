#include "stage/transfer.h"

#include "stage/slices.h"

#include <stdio.h>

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

/* If every part can have a slice, nothing waits for the GPU, however few helpers come. */
static void upload_parts(struct transfer *transfer, unsigned first, unsigned count)
{
    bool all_fit = transfer_parts_in(transfer, transfer->size) <= transfer->slice_count;
    struct part part;
    for (unsigned turn = 0; take_part(transfer, &part); turn++) {
        size_t slice =
            all_fit ? transfer_parts_in(transfer, part.offset + 1) - 1 : first + turn % count;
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
        status = pp_slices_take(transfer);
    if (status == PINPOOL_OK) {
        struct job job = {work, transfer, (transfer->slice_count + 1) / SLICES_PER_SEAT, 0, 0, {0}};
        pp_crew_run(&transfer->station->crew, &job);
    } else {
        fail_at(transfer, 0, status);
    }
    pp_slices_give_back(transfer);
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
