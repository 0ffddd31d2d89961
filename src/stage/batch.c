#include "stage/batch.h"

#include "arena/address_map.h"
#include "base/interrupt.h"

/* A larger min_staged is for uploads alone. */
#define MIN_STAGED_DOWNLOAD (4 * MIB)
/* Up to this size CUDA enqueues a copy from ordinary memory without waiting for the stream. */
#define MAX_TINY_UPLOAD (64 * KIB)

/* Up to this size, packing a pinned piece with others costs no more than a copy of its own. */
#define MAX_PACKED (32 * KIB)

/* The staged pieces fill the transfer's array from its start, and the direct ones from its end. */
struct routes {
    const struct batch *batch;
    size_t direct_count;
    bool awaits_direct;       /* some direct piece will not be recorded */
    bool stages_pinned;       /* some staged piece is partly pinned */
    bool is_lone_ordinary;    /* the one direct piece is in ordinary memory */
    struct gpu_region pinned; /* the last that was found */
};

static struct piece *direct_piece(const struct routes *routes, size_t number)
{
    return &routes->batch->transfer->pieces.items[routes->batch->count - 1 - number];
}

static bool is_in_block(const struct piece *piece)
{
    struct lookup seen = {0};
    return map_find_live(piece->host, &seen) &&
           piece->size <= seen.size - (size_t)(piece->host - seen.base);
}

enum pinning { NOT_PINNED, PARTLY_PINNED, PINNED };

/* CUDA refuses a copy that begins in one pin and ends outside it. Only the ends can be asked. */
static pinpool_status find_pinning(struct routes *routes, const struct piece *piece,
                                   enum pinning *pinning)
{
    uintptr_t host = (uintptr_t)piece->host;
    struct gpu_region *region = &routes->pinned;
    pinpool_status status =
        gpu_region_has(region, host, 1) ? PINPOOL_OK : pp_gpu_locate(host, region);
    bool is_whole = gpu_region_has(region, host, piece->size) || region->kind == GPU_MEMORY_DEVICE;
    if (status == PINPOOL_OK && region->kind == GPU_MEMORY_ORDINARY)
        status = pp_gpu_locate(host + piece->size - 1, region);
    *pinning = is_whole ? PINNED : region->kind == GPU_MEMORY_ORDINARY ? NOT_PINNED : PARTLY_PINNED;
    return status;
}

static pinpool_status route(struct routes *routes, struct piece piece)
{
    const struct batch *batch = routes->batch;
    struct transfer *transfer = batch->transfer;
    size_t min_staged = transfer->pool->settings.min_staged;
    if (!transfer->fill)
        min_staged = min_size(min_staged, MIN_STAGED_DOWNLOAD);
    bool is_recorded = batch->is_async && is_in_block(&piece);
    /* Asking is most of a small piece's cost, and needless in a call that awaits the stream first.
     */
    bool is_packed = batch->count > 1 && piece.size <= MAX_PACKED && pp_interrupt_is_set();
    enum pinning pinning = is_recorded ? PINNED : NOT_PINNED;
    pinpool_status status =
        is_recorded || is_packed ? PINPOOL_OK : find_pinning(routes, &piece, &pinning);
    routes->is_lone_ordinary =
        batch->count == 1 && pinning == NOT_PINNED && piece.size < min_staged;
    bool is_direct = pinning == PINNED || routes->is_lone_ordinary;
    if (status == PINPOOL_OK && (!is_direct || batch->count > 1)) /* one copy, CUDA checks whole */
        status = pp_pieces_check_device(&transfer->pieces, &piece);
    if (status != PINPOOL_OK)
        return status;
    routes->awaits_direct |= is_direct && !is_recorded;
    routes->stages_pinned |= pinning == PARTLY_PINNED;
    if (is_direct)
        *direct_piece(routes, routes->direct_count++) = piece;
    else
        pp_pieces_add(&transfer->pieces, piece, pp_pieces_next_offset(&transfer->pieces, &piece));
    return PINPOOL_OK;
}

static pinpool_status route_all(struct routes *routes)
{
    const struct batch *batch = routes->batch;
    bool is_upload = batch->transfer->fill;
    for (size_t i = 0; i < batch->count; i++) {
        const pinpool_copy *copy = &batch->copies[i];
        struct piece piece = {(uintptr_t)(is_upload ? copy->to : copy->from), .size = copy->size,
                              .index = i};
        memcpy(&piece.host, is_upload ? (const void *)&copy->from : (const void *)&copy->to,
               sizeof piece.host);
        pinpool_status status = piece.size > 0 ? route(routes, piece) : PINPOOL_OK;
        if (status != PINPOOL_OK) {
            batch->transfer->failed_piece = i;
            return status;
        }
    }
    return PINPOOL_OK;
}

static bool is_in_device_memory(const struct piece *piece)
{
    struct gpu_region region;
    return pp_gpu_locate(piece->device, &region) == PINPOOL_OK &&
           region.kind == GPU_MEMORY_DEVICE && gpu_region_has(&region, piece->device, piece->size);
}

/*
 * CUDA may read even ordinary memory after its call has returned. Where it cannot be told to read
 * at once, it gets a duplicate of a tiny source, which costs less than a wait. If recording fails,
 * the duplicate is never reused, so the upload is still right.
 */
static bool send_tiny(const struct routes *routes, gpu_stream stream, pinpool_status *status)
{
    const struct transfer *transfer = routes->batch->transfer;
    const struct piece *piece = direct_piece(routes, 0);
    if (!routes->is_lone_ordinary || !transfer->fill || piece->size > MAX_TINY_UPLOAD)
        return false;
    struct gpu_copies copies;
    gpu_copies_begin(&copies, GPU_TO_DEVICE, false);
    gpu_copies_add(&copies, piece->device, piece->host, piece->size);
    *status = PINPOOL_OK;
    if (is_in_device_memory(piece) && pp_gpu_copy_reading_now(&copies, stream))
        return true;
    pinpool_pool *scratch = pp_staging_scratch(transfer->pool);
    void *duplicate;
    if (!scratch || pinpool_alloc_ex(scratch, piece->size, 0, 0, &duplicate) != PINPOOL_OK)
        return false;
    copies.hosts[0] = memcpy(duplicate, piece->host, piece->size);
    *status = pp_gpu_copy(&copies, stream);
    (void)(*status == PINPOOL_OK ? pinpool_free_async(duplicate, stream) : pinpool_free(duplicate));
    return true;
}

static pinpool_status enqueue_direct(const struct routes *routes, gpu_stream stream)
{
    struct transfer *transfer = routes->batch->transfer;
    struct gpu_copies copies;
    for (size_t first = 0; first < routes->direct_count; first += copies.count) {
        gpu_copies_begin(&copies, transfer->fill ? GPU_TO_DEVICE : GPU_TO_HOST, true);
        while (first + copies.count < routes->direct_count && copies.count < MAX_GPU_COPIES) {
            const struct piece *piece = direct_piece(routes, first + copies.count);
            gpu_copies_add(&copies, piece->device, piece->host, piece->size);
        }
        pinpool_status status = pp_gpu_copy(&copies, stream);
        if (status != PINPOOL_OK) {
            transfer->failed_piece = direct_piece(routes, first + copies.enqueued)->index;
            return status;
        }
    }
    return PINPOOL_OK;
}

/* It goes on after a failure, which has held that one block. */
static pinpool_status record_direct(const struct routes *routes, gpu_stream stream)
{
    pinpool_status result = PINPOOL_OK;
    struct lookup recorded = {0};
    for (size_t i = 0; i < routes->direct_count; i++) {
        const struct piece *piece = direct_piece(routes, i);
        if ((uintptr_t)piece->host - (uintptr_t)recorded.base < recorded.size ||
            !is_in_block(piece) || !map_find_live(piece->host, &recorded))
            continue;
        pinpool_status status = pinpool_record(piece->host, stream);
        if (status != PINPOOL_OK) {
            result = status;
            routes->batch->transfer->failed_piece = piece->index;
        }
    }
    return result;
}

/* After a failure too, the pieces that were enqueued are recorded or waited for. */
static pinpool_status copy_directly(const struct routes *routes, gpu_stream stream)
{
    pinpool_status status;
    if (send_tiny(routes, stream, &status))
        return status;
    status = enqueue_direct(routes, stream);
    pinpool_status ended = routes->batch->is_async ? record_direct(routes, stream) : PINPOOL_OK;
    /* The caller is about to reuse the memory, so the wait is worth a second try. */
    if (routes->awaits_direct && pp_gpu_await_stream(stream) != PINPOOL_OK &&
        pp_gpu_await_stream(stream) != PINPOOL_OK)
        ended = PINPOOL_ERR_CUDA;
    return ended != PINPOOL_OK ? ended : status;
}

pinpool_status pp_batch_run(const struct batch *batch, gpu_stream stream)
{
    struct transfer *transfer = batch->transfer;
    struct routes routes = {.batch = batch};
    struct gpu_scope scope;
    pinpool_status status = pp_gpu_enter_for(&scope, stream);
    if (status != PINPOOL_OK)
        return status;
    status = route_all(&routes);
    if (status == PINPOOL_OK && (routes.awaits_direct || transfer->pieces.count > 0))
        status = pp_transfer_await_earlier_work(transfer, stream);
    /* Staging reads an upload's source at once, and earlier work may yet write to a pinned part. */
    if (status == PINPOOL_OK && routes.stages_pinned && transfer->fill)
        status = pp_gpu_await_stream(stream);
    if (status == PINPOOL_OK && transfer->pieces.count > 0)
        status = pp_transfer_run(transfer, stream);
    if (status == PINPOOL_OK && routes.direct_count > 0)
        status = copy_directly(&routes, stream);
    pp_gpu_leave(&scope);
    return status;
}
