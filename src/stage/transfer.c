#include "stage/transfer.h"

#include "base/interrupt.h"
#include "gpu/profiler.h"
#include "stage/populate.h"

#include <stdio.h>

#define GRAIN (32 * KIB)
/* A disk wants larger reads. */
#define MAX_FILE_GRAIN MIB
/* The bus moves this much in the time that a CUDA call takes. */
#define MIN_STEP (256 * KIB)
/* Less work than this is not worth a thread's waking and spinning. */
#define BYTES_PER_THREAD (256 * KIB)
/* On a busy host, helpers add less to a smaller copy than their scheduling costs its caller. */
#define MIN_HELPED_WHEN_CROWDED (4 * MIB)
/* From so many pieces on, CUDA's batch call is worth another stream. */
enum { MANY_PIECES = 8 };

/* The GPU's side of a transfer, which only its caller knows. Sizes count from the run's start. */
struct steps {
    struct transfer *transfer;
    gpu_stream stream;
    struct event_set *events;
    size_t sent;      /* enqueued */
    size_t completed; /* as far as an event has shown */
    size_t oldest;    /* the numbers of the events in flight are from oldest to below newest */
    size_t newest;
    size_t ends[MAX_STEPS_IN_FLIGHT];
};

/*
 * Takes the message of this thread's last failure. The run now ends at offset. It is the fault of
 * the piece there, if is_pieces says so.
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

/* For a failure on the GPU's side: no more is sent, and a download has nothing. */
static void stop(struct steps *steps, pinpool_status status)
{
    fail_at(steps->transfer, steps->transfer->fill ? steps->sent : 0, status, false);
}

pinpool_status pp_transfer_fill_from_memory(struct transfer *transfer, char *place,
                                            struct part *part)
{
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, *part) {
        struct part own = part_of(piece, *part);
        pp_host_copy(&transfer->staging->to_slices, place + (own.offset - part->offset),
                     piece->host + (own.offset - piece->offset), own.size, transfer->pieces.size);
    }
    return PINPOOL_OK;
}

static void empty_into_memory(struct transfer *transfer, const char *place, struct part part)
{
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, part) {
        struct part own = part_of(piece, part);
        pp_host_copy(&transfer->staging->from_slices, piece->host + (own.offset - piece->offset),
                     place + (own.offset - part.offset), own.size, transfer->pieces.size);
    }
}

static void copy_grain(void *context, size_t number)
{
    struct transfer *transfer = context;
    struct part part = {.offset = number * transfer->grain};
    part.size = min_size(transfer->grain, less(transfer->arrived, part.offset));
    char *place = ring_at(&transfer->slices, part.offset);
    pinpool_status status = PINPOOL_OK;
    if (transfer->fill)
        status = transfer->fill(transfer, place, &part);
    else
        empty_into_memory(transfer, place, part);
    if (status != PINPOOL_OK)
        fail_at(transfer, part.offset + part.size, status, true);
}

static bool flush(struct steps *steps, struct gpu_copies *copies, const char *place)
{
    pinpool_status status = pp_gpu_copy(copies, steps->stream);
    if (status != PINPOOL_OK)
        fail_at(steps->transfer,
                steps->sent + (size_t)((char *)copies->hosts[copies->enqueued] - place), status,
                true);
    copies->count = 0;
    return status == PINPOOL_OK;
}

/* Enqueues the copies of the next bytes, within one slice. Neighbours on the device share one. */
static bool enqueue(struct steps *steps, size_t size)
{
    struct transfer *transfer = steps->transfer;
    struct part part = {steps->sent, size};
    char *place = ring_at(&transfer->slices, part.offset);
    struct gpu_copies copies;
    gpu_copies_begin(&copies, transfer->fill ? GPU_TO_DEVICE : GPU_TO_HOST,
                     transfer->slices.is_pinned);
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, part) {
        struct part own = part_of(piece, part);
        if (piece->follows && copies.count > 0) {
            copies.sizes[copies.count - 1] += own.size;
            continue;
        }
        if (copies.count == MAX_GPU_COPIES && !flush(steps, &copies, place))
            return false;
        gpu_copies_add(&copies, piece->device + (own.offset - piece->offset),
                       place + (own.offset - part.offset), own.size);
    }
    return flush(steps, &copies, place);
}

static size_t ring_size(const struct transfer *transfer)
{
    return transfer->slices.count * transfer->slices.size;
}

/* Enqueues a step if enough of the run before ready is unsent. Gives whether it tried. */
static bool send(struct steps *steps, size_t ready)
{
    struct transfer *transfer = steps->transfer;
    size_t end = transfer->arrived;
    size_t sent = steps->sent;
    size_t most = min_size(transfer->slices.size - sent % transfer->slices.size, less(end, sent));
    size_t wanted =
        round_down(min_size(transfer->fill ? sent / 2 : sent, less(end, sent) / 2), MIN_STEP);
    wanted = min_size(max_size(wanted, MIN_STEP), most);
    if (wanted == 0 || ready < sent + wanted ||
        steps->newest - steps->oldest == MAX_STEPS_IN_FLIGHT)
        return false;
    size_t size = transfer->fill ? min_size(ready - sent, most) : wanted;
    if (!enqueue(steps, size))
        return true;
    steps->sent += size;
    /* An upload needs to know only when a slice that it will fill again is free. */
    if (transfer->fill &&
        (size < most || steps->sent - transfer->slices.size + ring_size(transfer) >= end ||
         steps->sent == end))
        return true;
    size_t index = steps->newest++ % MAX_STEPS_IN_FLIGHT;
    steps->ends[index] = steps->sent;
    pinpool_status status = pp_gpu_record_event(steps->events->steps[index], steps->stream);
    if (status != PINPOOL_OK)
        stop(steps, status);
    return true;
}

/* Gives whether the oldest step has completed, or the query failed. */
static bool retire(struct steps *steps)
{
    if (steps->oldest == steps->newest)
        return false;
    size_t index = steps->oldest % MAX_STEPS_IN_FLIGHT;
    bool is_complete;
    pinpool_status status = pp_gpu_is_complete(steps->events->steps[index], &is_complete);
    if (status != PINPOOL_OK) {
        stop(steps, status);
    } else if (is_complete) {
        steps->completed = steps->ends[index];
        steps->oldest++;
    }
    return is_complete || status != PINPOOL_OK;
}

/* The caller's loop. Talking to CUDA comes first, because no helper can do that. */
static void drive(struct steps *steps, struct job *job)
{
    struct transfer *transfer = steps->transfer;
    size_t ring = ring_size(transfer);
    struct polling idle = transfer->polling;
    for (;;) {
        /* Grains first: a failure in one of them has then lowered arrived. */
        size_t copied = min_size(pp_job_finished(job) * transfer->grain, transfer->pieces.size);
        size_t end = transfer->arrived;
        if ((transfer->fill ? steps->sent : copied) >= end)
            return;
        size_t usable = steps->completed + (transfer->fill ? ring : 0);
        pp_job_allow(job, (usable >= end ? end + transfer->grain - 1 : usable) / transfer->grain);
        if (retire(steps) || send(steps, transfer->fill ? copied : copied + ring) ||
            pp_job_work(job)) {
            idle.backoff.started = 0;
            continue;
        }
        pinpool_status status = pp_polling_pause(&idle);
        if (status != PINPOOL_OK)
            stop(steps, status);
        pp_job_unblock(job, &idle.backoff);
    }
}

/* A download's threads read what has just arrived, in half the time, so fewer keep up. */
static unsigned helpers_for(const struct transfer *transfer, bool is_download)
{
    size_t threads = max_size(transfer->pieces.size / BYTES_PER_THREAD, 1);
    if (is_download)
        threads = max_size(min_size(floor_log2(threads) + 1, 5), threads / 16);
    if (transfer->pieces.size < MIN_HELPED_WHEN_CROWDED &&
        pp_thread_pool_is_crowded(&transfer->staging->threads))
        return 0;
    return (unsigned)min_size(threads, transfer->pool->settings.stage_threads) - 1;
}

static size_t grain_for(const struct transfer *transfer)
{
    size_t share = transfer->pieces.size / transfer->pool->settings.stage_threads / 4;
    size_t grain = transfer->file ? min_size(max_size(share, GRAIN), MAX_FILE_GRAIN) : GRAIN;
    return min_size((size_t)1 << floor_log2(grain), transfer->slices.size);
}

static pinpool_status order(gpu_stream later, gpu_stream earlier, gpu_event event)
{
    pinpool_status status = pp_gpu_record_event(event, earlier);
    return status == PINPOOL_OK ? pp_gpu_order_after(later, event) : status;
}

/* Leaves ended recorded on the caller's stream, behind every step, or else waits for them. */
static void end_steps(struct steps *steps, gpu_stream stream)
{
    struct transfer *transfer = steps->transfer;
    struct event_set *events = steps->events;
    bool is_in_flight = transfer->fill || transfer->status != PINPOOL_OK;
    if (is_in_flight && !transfer->completes) {
        events->is_pending =
            (steps->stream == stream ? pp_gpu_record_event(events->ended, stream)
                                     : order(stream, steps->stream, events->ended)) == PINPOOL_OK;
    }
    if (is_in_flight && !events->is_pending) {
        pinpool_status status = pp_gpu_await_stream(steps->stream);
        if (status != PINPOOL_OK)
            fail_at(transfer, 0, status, false);
        is_in_flight = status != PINPOOL_OK;
    }
    pp_slices_give_back(&transfer->slices, transfer->pool, steps->stream, is_in_flight);
}

static void run_steps(struct steps *steps, struct job *job)
{
    struct transfer *transfer = steps->transfer;
    gpu_stream stream = steps->stream;
    /* CUDA's batch call refuses the legacy stream. The thread's own is ordered with that anyway. */
    if (transfer->pieces.count >= MANY_PIECES && pp_gpu_is_legacy_stream(stream) &&
        order(pp_gpu_per_thread_stream(NULL), stream, steps->events->ended) == PINPOOL_OK)
        steps->stream = pp_gpu_per_thread_stream(NULL);
    spin_init(&transfer->lock, RANK_TRANSFER);
    transfer->arrived = transfer->pieces.size;
    transfer->grain = grain_for(transfer);
    if (!transfer->fill) {
        (void)send(steps, ring_size(transfer));
        pp_populate(&transfer->staging->threads, helpers_for(transfer, false), &transfer->pieces);
    }
    drive(steps, job);
    pp_job_end(job);
    end_steps(steps, stream);
}

static pinpool_status take_slices(struct transfer *transfer)
{
    pinpool_status status = pp_slices_take(&transfer->slices, transfer->pool, transfer->pieces.size,
                                           transfer->stands_in);
    return transfer->needs_no_budget &&
                   (status == PINPOOL_ERR_BUDGET || status == PINPOOL_ERR_NO_MEMORY)
               ? pp_slices_take_ordinary(&transfer->slices, transfer->pieces.size)
               : status;
}

pinpool_status pp_transfer_await_earlier_work(const struct transfer *transfer, gpu_stream stream)
{
    if (!pp_interrupt_is_set())
        return PINPOOL_OK;
    /* Only the legacy stream's query counts all the work that its next copy would wait for. */
    bool is_idle = false;
    if (pp_gpu_is_legacy_stream(stream) && pp_gpu_is_idle(stream, &is_idle) == PINPOOL_OK &&
        is_idle)
        return PINPOOL_OK;
    pinpool_fence fence;
    pinpool_status status = pinpool_fence_record(transfer->pool, stream, &fence);
    struct polling polling = transfer->polling;
    polling.spins = true;
    while (status == PINPOOL_OK &&
           (status = pinpool_fence_query(transfer->pool, fence)) == PINPOOL_ERR_TIMEOUT)
        status = pp_polling_pause(&polling);
    return status;
}

pinpool_status pp_transfer_run(struct transfer *transfer, gpu_stream stream)
{
    transfer->staging = pp_staging_of(transfer->pool);
    if (!transfer->staging)
        return FAIL_NO_METADATA();
    transfer->polling.is_interruptible = false;
    transfer->polling.spins = true;
    struct steps steps = {transfer, .stream = stream};
    pinpool_status status =
        pp_staging_take_events(transfer->staging, transfer->polling, stream, &steps.events);
    if (status != PINPOOL_OK)
        return status;
    bool has_range =
        pp_profiler_begin(transfer->fill ? "pinpool: staged upload" : "pinpool: staged download");
    struct job *job = NULL;
    status = take_slices(transfer);
    if (status == PINPOOL_OK &&
        !(job = pp_job_begin(&transfer->staging->threads, copy_grain, transfer,
                             helpers_for(transfer, !transfer->fill))))
        status = FAIL_NO_METADATA();
    if (status == PINPOOL_OK)
        run_steps(&steps, job);
    else
        pp_slices_give_back(&transfer->slices, transfer->pool, stream, false);
    steps.events->taken = false;
    pp_profiler_end(has_range);
    return transfer->status == PINPOOL_OK ? status
                                          : FAIL(transfer->status, "%s", transfer->message);
}
