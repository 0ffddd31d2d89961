/* The staging calls and their checks. A single copy is a batch of one piece. */
#include "stage/batch.h"
#include "stage/reader.h"

#include "base/cancel.h"

#include <stdio.h>
#include <stdlib.h>

/* Unless min_staged asks for staging, a full pool is no reason for a smaller copy to fail. */
#define MAX_UNBUDGETED (12 * MIB)

static pinpool_status refuse_without_context(void)
{
    return FAIL(PINPOOL_ERR_INVALID, "no GPU is in use, so there is no device memory");
}

/* Refuses a capturing stream. After OK, end the guard. */
static pinpool_status guard_stream(gpu_stream stream, struct gpu_device *guard)
{
    pinpool_status status = pp_gpu_load();
    if (status != PINPOOL_OK)
        return status;
    status = pp_gpu_guard_context(stream, guard);
    if (status == PINPOOL_ERR_NO_DEVICE)
        return refuse_without_context();
    if (status != PINPOOL_OK)
        return status;
    bool capturing;
    status = pp_gpu_is_capturing(stream, &capturing);
    if (status == PINPOOL_OK && capturing)
        status = FAIL(PINPOOL_ERR_UNSUPPORTED,
                      "the stream is capturing, and a graph could not repeat the host's part of "
                      "the work; capture a copy from a block of pinpool_alloc instead");
    if (status != PINPOOL_OK)
        pp_gpu_end_guard(guard);
    return status;
}

static pinpool_status begin_copy(struct transfer *transfer, gpu_stream stream,
                                 struct gpu_device *guard)
{
    transfer->polling = pp_polling_begin(transfer->pool, "the wait for the stream", NO_DEADLINE);
    pinpool_status status = guard_stream(stream, guard);
    if (status != PINPOOL_OK)
        pp_polling_end(&transfer->polling);
    return status;
}

static void end_copy(struct transfer *transfer, struct gpu_device *guard)
{
    pp_gpu_end_guard(guard);
    pp_polling_end(&transfer->polling);
}

static pinpool_status check_range(const void *address, size_t size)
{
    if (size == 0 || (address && size <= UINTPTR_MAX / 2 && (uintptr_t)address + size > size))
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_INVALID, "there cannot be %zu bytes at %p", size, address);
}

/* Puts the call, and in a batch the piece, before the last error. */
static pinpool_status explain(struct transfer *transfer, pinpool_status status, const char *call)
{
    if (status == PINPOOL_OK)
        return status;
    (void)snprintf(transfer->message, sizeof transfer->message, "%s", pinpool_last_error());
    if (transfer->is_batch && transfer->failed_piece != NO_PIECE)
        return FAIL(status, "%s: piece %zu: %s", call, transfer->failed_piece, transfer->message);
    return FAIL(status, "%s: %s", call, transfer->message);
}

/* After OK, the transfer has room for the pieces, which the caller frees. */
static pinpool_status begin_batch(struct transfer *transfer, const void *list, size_t count,
                                  const char *call)
{
    pinpool_status status = pool_check(transfer->pool, call);
    if (status != PINPOOL_OK || count == 0)
        return status;
    if (!list || count > SIZE_MAX / 2 / sizeof(struct piece))
        return FAIL(PINPOOL_ERR_INVALID, "%s: there cannot be %zu pieces at %p", call, count, list);
    transfer->is_batch = transfer->needs_no_budget = true;
    transfer->pieces.items = malloc(count * sizeof(struct piece));
    return transfer->pieces.items ? PINPOOL_OK : FAIL_NO_METADATA();
}

static pinpool_status run_copies(const struct batch *batch, gpu_stream stream)
{
    bool is_empty = true;
    for (size_t i = 0; i < batch->count; i++) {
        const pinpool_copy *copy = &batch->copies[i];
        is_empty &= copy->size == 0;
        if (check_range(copy->from, copy->size) != PINPOOL_OK ||
            check_range(copy->to, copy->size) != PINPOOL_OK) {
            batch->transfer->failed_piece = i;
            return PINPOOL_ERR_INVALID;
        }
    }
    if (is_empty)
        return PINPOOL_OK;
    DEFER_CANCELLATION();
    struct gpu_device guard;
    pinpool_status status = begin_copy(batch->transfer, stream, &guard);
    if (status != PINPOOL_OK)
        return status;
    status = pp_batch_run(batch, stream);
    end_copy(batch->transfer, &guard);
    return status;
}

static pinpool_status copy_one(pinpool_pool *pool, part_filler fill, pinpool_copy copy,
                               gpu_stream stream, const char *call)
{
    struct piece piece;
    struct transfer transfer = {pool, fill, .pieces.items = &piece};
    pinpool_status status = pool_check(pool, call);
    if (status != PINPOOL_OK)
        return status;
    transfer.needs_no_budget =
        copy.size < MAX_UNBUDGETED && pool->settings.min_staged == DEFAULT_MIN_STAGED;
    return explain(&transfer, run_copies(&(struct batch){&transfer, &copy, 1, false}, stream),
                   call);
}

static pinpool_status copy_many(pinpool_pool *pool, part_filler fill, const pinpool_copy *copies,
                                size_t count, unsigned flags, gpu_stream stream, const char *call)
{
    if (flags & ~PINPOOL_COPY_ASYNC)
        return FAIL(PINPOOL_ERR_INVALID, "%s: flags is %#x; it accepts 0 or PINPOOL_COPY_ASYNC",
                    call, flags);
    struct transfer transfer = {pool, fill, .failed_piece = NO_PIECE};
    pinpool_status status = begin_batch(&transfer, copies, count, call);
    if (status != PINPOOL_OK)
        return status;
    status = run_copies(&(struct batch){&transfer, copies, count, flags != 0}, stream);
    free(transfer.pieces.items);
    return explain(&transfer, status, call);
}

pinpool_status pinpool_upload(pinpool_pool *pool, void *device, const void *host, size_t size,
                              struct CUstream_st *stream)
{
    return copy_one(pool, pp_transfer_fill_from_memory, (pinpool_copy){device, host, size}, stream,
                    __func__);
}

pinpool_status pinpool_download(pinpool_pool *pool, void *host, const void *device, size_t size,
                                struct CUstream_st *stream)
{
    return copy_one(pool, NULL, (pinpool_copy){host, device, size}, stream, __func__);
}

pinpool_status pinpool_upload_batch(pinpool_pool *pool, const pinpool_copy *copies, size_t count,
                                    unsigned flags, struct CUstream_st *stream)
{
    return copy_many(pool, pp_transfer_fill_from_memory, copies, count, flags, stream, __func__);
}

pinpool_status pinpool_download_batch(pinpool_pool *pool, const pinpool_copy *copies, size_t count,
                                      unsigned flags, struct CUstream_st *stream)
{
    return copy_many(pool, NULL, copies, count, flags, stream, __func__);
}

static pinpool_status check_read(const pinpool_read *read)
{
    pinpool_status status = check_range(read->to, read->size);
    if (status == PINPOOL_OK && (read->offset > INT64_MAX - read->size ||
                                 read->offset + read->size > INT64_MAX - PAGE_BYTES))
        return FAIL(PINPOOL_ERR_INVALID, "the range ends beyond any file");
    return status;
}

static pinpool_status run_reads(struct transfer *transfer, int file, const pinpool_read *reads,
                                size_t count, unsigned flags, gpu_stream stream)
{
    if (flags & ~PINPOOL_READ_DIRECT)
        return FAIL(PINPOOL_ERR_INVALID, "flags is %#x; it accepts 0 or PINPOOL_READ_DIRECT",
                    flags);
    bool is_empty = true;
    for (size_t i = 0; i < count; i++) {
        is_empty &= reads[i].size == 0;
        if (check_read(&reads[i]) != PINPOOL_OK) {
            transfer->failed_piece = i;
            return PINPOOL_ERR_INVALID;
        }
    }
    DEFER_CANCELLATION();
    struct reader reader;
    pinpool_status status = pp_reader_open(&reader, file, flags & PINPOOL_READ_DIRECT);
    if (status != PINPOOL_OK)
        return status;
    struct gpu_device guard;
    if (!is_empty && (status = begin_copy(transfer, stream, &guard)) == PINPOOL_OK) {
        status = pp_reader_run(&reader, transfer, reads, count, stream);
        end_copy(transfer, &guard);
    }
    pp_reader_close(&reader);
    return status;
}

pinpool_status pinpool_upload_file(pinpool_pool *pool, void *device, int file, uint64_t offset,
                                   size_t size, unsigned flags, struct CUstream_st *stream,
                                   size_t *arrived)
{
    if (arrived)
        *arrived = 0;
    struct piece piece = {0};
    struct transfer transfer = {pool, .pieces.items = &piece};
    pinpool_status status = pool_check(pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    status = run_reads(&transfer, file, &(pinpool_read){device, offset, size}, 1, flags, stream);
    size_t done = less(transfer.arrived, piece.offset);
    if (arrived)
        *arrived = done;
    if (status == PINPOOL_OK || transfer.pieces.count == 0)
        return explain(&transfer, status, __func__);
    (void)snprintf(transfer.message, sizeof transfer.message, "%s", pinpool_last_error());
    return FAIL(status, "%s: %s; %zu of %zu bytes arrived", __func__, transfer.message, done, size);
}

pinpool_status pinpool_upload_file_batch(pinpool_pool *pool, int file, const pinpool_read *reads,
                                         size_t count, unsigned flags, struct CUstream_st *stream)
{
    struct transfer transfer = {pool, .failed_piece = NO_PIECE};
    pinpool_status status = begin_batch(&transfer, reads, count, __func__);
    if (status != PINPOOL_OK)
        return status;
    status = run_reads(&transfer, file, reads, count, flags, stream);
    free(transfer.pieces.items);
    return explain(&transfer, status, __func__);
}

pinpool_status pinpool_push_device_of(const void *device)
{
    DEFER_CANCELLATION();
    pinpool_status status = pp_gpu_load();
    if (status != PINPOOL_OK)
        return status;
    status = pp_gpu_push_context_of(device);
    return status == PINPOOL_ERR_NO_DEVICE ? refuse_without_context() : status;
}

pinpool_status pinpool_pop_device(void)
{
    DEFER_CANCELLATION();
    pinpool_status status = pp_gpu_load();
    return status == PINPOOL_OK ? pp_gpu_pop_context() : status;
}

pinpool_status pinpool_upload_per_thread(pinpool_pool *pool, void *device, const void *host,
                                         size_t size, struct CUstream_st *stream)
{
    return pinpool_upload(pool, device, host, size, pp_gpu_per_thread_stream(stream));
}

pinpool_status pinpool_download_per_thread(pinpool_pool *pool, void *host, const void *device,
                                           size_t size, struct CUstream_st *stream)
{
    return pinpool_download(pool, host, device, size, pp_gpu_per_thread_stream(stream));
}

pinpool_status pinpool_upload_file_per_thread(pinpool_pool *pool, void *device, int file,
                                              uint64_t offset, size_t size, unsigned flags,
                                              struct CUstream_st *stream, size_t *arrived)
{
    return pinpool_upload_file(pool, device, file, offset, size, flags,
                               pp_gpu_per_thread_stream(stream), arrived);
}

pinpool_status pinpool_upload_batch_per_thread(pinpool_pool *pool, const pinpool_copy *copies,
                                               size_t count, unsigned flags,
                                               struct CUstream_st *stream)
{
    return pinpool_upload_batch(pool, copies, count, flags, pp_gpu_per_thread_stream(stream));
}

pinpool_status pinpool_download_batch_per_thread(pinpool_pool *pool, const pinpool_copy *copies,
                                                 size_t count, unsigned flags,
                                                 struct CUstream_st *stream)
{
    return pinpool_download_batch(pool, copies, count, flags, pp_gpu_per_thread_stream(stream));
}

pinpool_status pinpool_upload_file_batch_per_thread(pinpool_pool *pool, int file,
                                                    const pinpool_read *reads, size_t count,
                                                    unsigned flags, struct CUstream_st *stream)
{
    return pinpool_upload_file_batch(pool, file, reads, count, flags,
                                     pp_gpu_per_thread_stream(stream));
}
