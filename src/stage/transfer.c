#include "stage/transfer.h"

#include "base/interrupt.h"

#include <stdio.h>

/*
 * Takes the message of this thread's last failure. Parts after offset are no longer taken. It is
 * the fault of the piece at offset, if is_pieces says so.
 */
static void fail_at(struct transfer *transfer, size_t offset, pinpool_status status, bool is_pieces)
{
    spin_acquire(&transfer->lock);
    if (transfer->status == PINPOOL_OK || offset < transfer->arrived) {
        transfer->arrived = min_size(offset, transfer->arrived);
        transfer->status = status;
        transfer->failed_piece =
            is_pieces ? pp_pieces_find(&transfer->pieces, offset)->index : NO_PIECE;
        (void)snprintf(transfer->message, sizeof transfer->message, "%s", pinpool_last_error());
    }
    spin_release(&transfer->lock);
}

static bool take_part(struct transfer *transfer, struct part *part)
{
    part->offset = transfer->parts_taken++ * transfer->slices.size;
    if (part->offset >= transfer->arrived)
        return false;
    part->size = min_size(transfer->slices.size, transfer->pieces.size - part->offset);
    return true;
}

/* The caller's stream may be far behind, and only a wait for the copies themselves is short. */
static pinpool_status await_slice(struct transfer *transfer, unsigned slice)
{
    pinpool_status status =
        transfer->copies_have_begun
            ? PINPOOL_OK
            : pp_await_sleeping(transfer->polling, transfer->copy_stream->begun);
    if (status != PINPOOL_OK)
        return status;
    transfer->copies_have_begun = true;
    return pp_gpu_await_event(transfer->copy_stream->copied[slice]);
}

static pinpool_status mark_slice(struct transfer *transfer, unsigned slice)
{
    gpu_event *event = &transfer->copy_stream->copied[slice];
    pinpool_status status = *event ? PINPOOL_OK : pp_gpu_create_event(NULL, event);
    return status == PINPOOL_OK ? pp_gpu_record_event(*event, transfer->copy_stream->stream)
                                : status;
}

static bool flush(struct transfer *transfer, struct gpu_copies *copies, const char *slice,
                  struct part part)
{
    pinpool_status status = pp_gpu_copy(copies, transfer->copy_stream->stream);
    if (status != PINPOOL_OK)
        fail_at(transfer, part.offset + (size_t)((char *)copies->hosts[copies->enqueued] - slice),
                status, true);
    copies->count = 0;
    return status == PINPOOL_OK;
}

/* Enqueues the copies between a slice and the device. Neighbours on the device share one. */
static bool copy_part(struct transfer *transfer, unsigned slice, struct part part)
{
    char *base = slice_at(&transfer->slices, slice);
    struct gpu_copies copies;
    gpu_copies_begin(&copies, transfer->fill ? GPU_TO_DEVICE : GPU_TO_HOST,
                     transfer->slices.is_pinned);
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, part) {
        struct part own = part_of(piece, part);
        if (piece->follows && copies.count > 0) {
            copies.sizes[copies.count - 1] += own.size;
            continue;
        }
        if (copies.count == MAX_GPU_COPIES && !flush(transfer, &copies, base, part))
            return false;
        gpu_copies_add(&copies, piece->device + (own.offset - piece->offset),
                       base + (own.offset - part.offset), own.size);
    }
    if (!flush(transfer, &copies, base, part))
        return false;
    pinpool_status status = mark_slice(transfer, slice);
    if (status != PINPOOL_OK)
        fail_at(transfer, part.offset, status, false);
    return status == PINPOOL_OK;
}

pinpool_status pp_transfer_fill_from_memory(struct transfer *transfer, char *slice,
                                            struct part *part)
{
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, *part) {
        struct part own = part_of(piece, *part);
        pp_host_copy(&transfer->device_state->to_slices, slice + (own.offset - part->offset),
                     piece->host + (own.offset - piece->offset), own.size, part->size);
    }
    return PINPOOL_OK;
}

static void empty_into_memory(struct transfer *transfer, const char *slice, struct part part)
{
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, part) {
        struct part own = part_of(piece, part);
        pp_host_copy(&transfer->device_state->from_slices,
                     piece->host + (own.offset - piece->offset), slice + (own.offset - part.offset),
                     own.size, part.size);
    }
}

static bool send_part(struct transfer *transfer, unsigned slice, struct part part, bool reused)
{
    pinpool_status status = reused ? await_slice(transfer, slice) : PINPOOL_OK;
    if (status != PINPOOL_OK) {
        fail_at(transfer, part.offset, status, false);
        return false;
    }
    status = transfer->fill(transfer, slice_at(&transfer->slices, slice), &part);
    if (status != PINPOOL_OK)
        fail_at(transfer, part.offset + part.size, status, true);
    return copy_part(transfer, slice, part);
}

/* If every part can have a slice, nothing waits for the GPU, however few helpers come. */
static void upload_parts(struct transfer *transfer, unsigned first, unsigned count)
{
    bool all_fit = transfer->pieces.size <= transfer->slices.count * transfer->slices.size;
    struct part part;
    for (unsigned turn = 0; take_part(transfer, &part); turn++) {
        size_t slice = all_fit ? part.offset / transfer->slices.size : first + turn % count;
        if (!send_part(transfer, (unsigned)slice, part, !all_fit && turn >= count))
            return;
    }
}

static void download_parts(struct transfer *transfer, unsigned first, unsigned count)
{
    struct part parts[SLICES_PER_WORKER] = {{0}};
    for (unsigned turn = 0, idle = 0; idle < count; turn++) {
        unsigned slice = first + turn % count;
        struct part *part = &parts[turn % count];
        pinpool_status status = part->size > 0 ? await_slice(transfer, slice) : PINPOOL_OK;
        if (status != PINPOOL_OK) {
            fail_at(transfer, 0, status, false);
            return;
        }
        empty_into_memory(transfer, slice_at(&transfer->slices, slice), *part);
        part->size = 0;
        if (!take_part(transfer, part))
            idle++;
        else if (!copy_part(transfer, slice, *part))
            return;
    }
}

/* A helper that cannot enter the context has taken no part, and leaves them to the others. */
static void work(void *context, unsigned worker)
{
    struct transfer *transfer = context;
    struct gpu_scope scope;
    if (worker > 0 && pp_gpu_enter(&scope, transfer->device_state->context) != PINPOOL_OK)
        return;
    unsigned first = worker * SLICES_PER_WORKER;
    unsigned count = (unsigned)min_size(transfer->slices.count - first, SLICES_PER_WORKER);
    (transfer->fill ? upload_parts : download_parts)(transfer, first, count);
    if (worker > 0)
        pp_gpu_leave(&scope);
}

static pinpool_status order(gpu_stream later, gpu_stream earlier, gpu_event event)
{
    pinpool_status status = pp_gpu_record_event(event, earlier);
    return status == PINPOOL_OK ? pp_gpu_order_after(later, event) : status;
}

static pinpool_status take_slices(struct transfer *transfer)
{
    pinpool_status status =
        pp_slices_take(&transfer->slices, transfer->pool, transfer->pieces.size);
    return transfer->is_batch && (status == PINPOOL_ERR_BUDGET || status == PINPOOL_ERR_NO_MEMORY)
               ? pp_slices_take_ordinary(&transfer->slices, transfer->pieces.size)
               : status;
}

/* If the stream cannot be made to wait for the copy stream, this thread waits in its place. */
static void run_on_copy_stream(struct transfer *transfer, gpu_stream stream)
{
    struct copy_stream *copy_stream = transfer->copy_stream;
    pinpool_status status = order(copy_stream->stream, stream, copy_stream->begun);
    if (status == PINPOOL_OK)
        status = take_slices(transfer);
    if (status == PINPOOL_OK) {
        struct job job = {work, transfer,
                          .workers = (transfer->slices.count + 1) / SLICES_PER_WORKER};
        pp_thread_pool_run(&transfer->device_state->threads, &job);
    } else {
        fail_at(transfer, 0, status, false);
    }
    bool has_waited = !transfer->fill && transfer->status == PINPOOL_OK; /* for every copy */
    pp_slices_give_back(&transfer->slices, transfer->pool, has_waited ? NULL : copy_stream->stream);
    if (order(stream, copy_stream->stream, copy_stream->ended) != PINPOOL_OK &&
        (status = pp_gpu_await_stream(copy_stream->stream)) != PINPOOL_OK)
        fail_at(transfer, 0, status, false);
}

pinpool_status pp_transfer_await_earlier_work(const struct transfer *transfer, gpu_stream stream)
{
    if (!pp_interrupt_is_set())
        return PINPOOL_OK;
    pinpool_fence fence;
    pinpool_status status = pinpool_fence_record(transfer->pool, stream, &fence);
    struct polling polling = transfer->polling;
    while (status == PINPOOL_OK &&
           (status = pinpool_fence_query(transfer->pool, fence)) == PINPOOL_ERR_TIMEOUT)
        status = pp_polling_pause(&polling);
    return status;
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
        status = pp_staging_device(transfer->pool, context, context_id, &transfer->device_state);
    if (status == PINPOOL_OK)
        status = pp_gpu_enter(&scope, context);
    if (status != PINPOOL_OK)
        return status;
    status = pp_staging_take_stream(transfer->device_state, transfer->polling, state.id,
                                    &transfer->copy_stream);
    if (status == PINPOOL_OK) {
        spin_init(&transfer->lock, RANK_TRANSFER);
        transfer->arrived = transfer->pieces.size;
        run_on_copy_stream(transfer, stream);
        transfer->copy_stream->taken = false;
        if (transfer->status != PINPOOL_OK)
            status = FAIL(transfer->status, "%s", transfer->message);
    }
    pp_gpu_leave(&scope);
    return status;
}
