/* A staged copy in place of CUDA's own. In any doubt it declines, and CUDA gives its own answer. */
#include "stage/transfer.h"

#include "base/cancel.h"

#include <pinpool/stage.h>

/* Behind a busy stream, CUDA's asynchronous upload of less than this may return at once. */
#define MIN_WAITING_UPLOAD (4 * MIB)

static bool is_ordinary(uintptr_t address)
{
    struct gpu_region region;
    return address && pp_gpu_locate(address, &region) == PINPOOL_OK &&
           region.kind == GPU_MEMORY_ORDINARY;
}

static bool is_on_device(uintptr_t address, size_t size)
{
    struct gpu_region region;
    return pp_gpu_locate(address, &region) == PINPOOL_OK && region.kind == GPU_MEMORY_DEVICE &&
           !region.is_managed && gpu_region_has(&region, address, size);
}

/* One question declines a copy from pinned memory, if the flags give its direction. */
static bool find_direction(uintptr_t to, uintptr_t from, size_t size, unsigned flags,
                           bool *is_upload)
{
    *is_upload = !(flags & PINPOOL_COPY_TO_HOST) && is_ordinary(from);
    if (!*is_upload && ((flags & PINPOOL_COPY_TO_DEVICE) || !is_ordinary(to)))
        return false;
    uintptr_t host = *is_upload ? from : to;
    uintptr_t device = *is_upload ? to : from; /* its range may be reserved, and mapped in part */
    return host + size > host && is_ordinary(host + size - 1) && is_on_device(device, size) &&
           is_on_device(device + size - 1, 1);
}

/* Waiting comes before the slices: the stream's work may need another thread's copy to go on. */
static pinpool_outcome run(struct transfer *transfer, gpu_stream stream,
                           pinpool_copy_result *result)
{
    pinpool_outcome copied = transfer->fill ? PINPOOL_COPIED_TO_DEVICE : PINPOOL_COPIED_TO_HOST;
    bool is_idle = true;
    int64_t started = pp_clock_now();
    pinpool_status status =
        transfer->fill && !transfer->completes && transfer->pieces.size < MIN_WAITING_UPLOAD
            ? pp_gpu_is_idle(stream, &is_idle)
            : pp_gpu_await_stream(stream);
    if (status == PINPOOL_OK && !is_idle)
        return PINPOOL_DECLINED_BUSY;
    int64_t waited = pp_clock_now() - started;
    if (status == PINPOOL_OK && (status = pp_transfer_run(transfer, stream)) != PINPOOL_OK &&
        transfer->grain == 0)
        return PINPOOL_DECLINED_NO_ROOM;
    *result = (pinpool_copy_result){status == PINPOOL_OK ? 0 : pp_gpu_take_failure(), waited};
    return copied;
}

static NOINLINE pinpool_outcome stage(pinpool_pool *pool, struct piece piece, bool is_upload,
                                      unsigned flags, gpu_stream stream,
                                      pinpool_copy_result *result)
{
    DEFER_CANCELLATION();
    if (pp_gpu_is_in_capture(stream))
        return PINPOOL_DECLINED_CAPTURING;
    if (!pp_gpu_is_own_stream(stream))
        return PINPOOL_DECLINED_OTHER;
    if (pool_check(pool, "pinpool_try_copy") != PINPOOL_OK)
        return PINPOOL_DECLINED_NO_ROOM;
    struct gpu_scope scope;
    if (pp_gpu_enter_for(&scope, stream) != PINPOOL_OK)
        return PINPOOL_DECLINED_OTHER;
    struct transfer transfer = {pool, is_upload ? pp_transfer_fill_from_memory : NULL,
                                .pieces = {&piece, 1, piece.size, .allocation = {0}},
                                .stands_in = true, .completes = flags & PINPOOL_COPY_SYNC};
    transfer.polling = pp_polling_begin(pool, NULL, NO_DEADLINE);
    pinpool_outcome outcome = run(&transfer, stream, result);
    pp_gpu_leave(&scope);
    pp_polling_end(&transfer.polling);
    return outcome;
}

pinpool_outcome pinpool_try_copy(pinpool_pool *pool, void *to, const void *from, size_t size,
                                 unsigned flags, struct CUstream_st *stream,
                                 pinpool_copy_result *result)
{
    const unsigned directions = PINPOOL_COPY_TO_DEVICE | PINPOOL_COPY_TO_HOST;
    if (!pool || !result || (flags & ~(directions | PINPOOL_COPY_SYNC)) ||
        (flags & directions) == directions)
        return PINPOOL_DECLINED_OTHER;
    if (size < max_size(pool->settings.min_staged, 1))
        return PINPOOL_DECLINED_SMALL;
    if (pp_gpu_load() != PINPOOL_OK)
        return PINPOOL_DECLINED_OTHER;
    bool is_upload;
    if (!find_direction((uintptr_t)to, (uintptr_t)from, size, flags, &is_upload))
        return PINPOOL_DECLINED_MEMORY;
    struct piece piece = {(uintptr_t)(is_upload ? to : from), .size = size};
    memcpy(&piece.host, is_upload ? (const void *)&from : (const void *)&to, sizeof piece.host);
    return stage(pool, piece, is_upload, flags, stream, result);
}
