#include "gpu/copy.h"

#include "base/error.h"
#include "gpu/driver.h"

pinpool_status pp_gpu_enter_for(struct gpu_scope *scope, gpu_stream stream)
{
    CUcontext current = NULL;
    CUcontext streams = NULL;
    pinpool_status status = CHECKED(CtxGetCurrent, &current);
    if (status == PINPOOL_OK && !current)
        status = pp_driver_stream_context(stream, &streams);
    struct driver_scope inner = {0};
    if (status == PINPOOL_OK)
        status = pp_driver_enter(&inner, streams);
    *scope = (struct gpu_scope){(int)inner.outer_mode, inner.context};
    return status;
}

void pp_gpu_leave(const struct gpu_scope *scope)
{
    pp_driver_leave(&(struct driver_scope){(CUstreamCaptureMode)scope->outer_mode, scope->context});
}

pinpool_status pp_gpu_order_after(gpu_stream stream, gpu_event event)
{
    return CHECKED(StreamWaitEvent, stream, event, 0);
}

pinpool_status pp_gpu_await_stream(gpu_stream stream)
{
    return CHECKED(StreamSynchronize, stream);
}

pinpool_status pp_gpu_is_idle(gpu_stream stream, bool *idle)
{
    CUresult result = DRIVER(StreamQuery, stream);
    *idle = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? PINPOOL_OK : driver_status(result, "cuStreamQuery");
}

pinpool_status pp_gpu_is_complete(gpu_event event, bool *complete)
{
    CUresult result = DRIVER(EventQuery, event);
    *complete = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? PINPOOL_OK : driver_status(result, "cuEventQuery");
}

/* Unlike its singular, this call succeeds on an address that it does not know. */
pinpool_status pp_gpu_locate(uintptr_t address, struct gpu_region *region)
{
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
    unsigned type = 0;
    CUdeviceptr start = 0;
    size_t size = 0;
    unsigned is_managed = 0;
    pinpool_status status = CHECKED(PointerGetAttributes, ARRAY_LENGTH(attributes), attributes,
                                    (void *[]){&type, &start, &size, &is_managed}, address);
    enum gpu_memory kind = type == CU_MEMORYTYPE_HOST ? GPU_MEMORY_PINNED : GPU_MEMORY_DEVICE;
    *region =
        type == 0 ? (struct gpu_region){0} : (struct gpu_region){kind, start, size, is_managed};
    return status;
}

static pinpool_status copy_one(const struct gpu_copies *copies, size_t i, gpu_stream stream)
{
    bool is_upload = copies->direction == GPU_TO_DEVICE;
    const char *call = is_upload ? "cuMemcpyHtoDAsync" : "cuMemcpyDtoHAsync";
    CUdeviceptr device = copies->devices[i];
    size_t size = copies->sizes[i];
    CUresult result = is_upload ? DRIVER(MemcpyHtoDAsync, device, copies->hosts[i], size, stream)
                                : DRIVER(MemcpyDtoHAsync, copies->hosts[i], device, size, stream);
    if (result != CUDA_ERROR_INVALID_VALUE)
        return driver_status(result, call);
    pp_driver_report(result, call);
    return FAIL(
        PINPOOL_ERR_INVALID,
        "%s refused %zu bytes at %#llx: they must lie within one allocation of device memory", call,
        size, device);
}

/* The batch call came with CUDA 12.8, and refuses the legacy stream. */
static bool copy_as_batch(struct gpu_copies *copies, enum source_order order, gpu_stream stream)
{
    if (!pp_driver_copy_batch || pp_gpu_is_legacy_stream(stream))
        return false;
    bool is_upload = copies->direction == GPU_TO_DEVICE;
    void *devices = copies->devices;
    void *hosts = copies->hosts;
    struct copy_attributes attributes = {.source_order = order};
    size_t failed;
    pp_lock_check_before_cuda_call();
    return pp_driver_copy_batch(is_upload ? devices : hosts, is_upload ? hosts : devices,
                                copies->sizes, copies->count, &attributes, &(size_t){0}, 1, &failed,
                                stream) == CUDA_SUCCESS;
}

bool pp_gpu_copy_reading_now(struct gpu_copies *copies, gpu_stream stream)
{
    return copy_as_batch(copies, READ_DURING_CALL, stream);
}

/* Where the GPU cannot use registered memory's host addresses, a batch of them ends the context. */
static bool can_batch_pinned(void)
{
    enum { UNKNOWN, CAN, CANNOT };
    static _Atomic int known;
    if (known == UNKNOWN)
        known = pp_gpu_uses_registered_addresses() ? CAN : CANNOT;
    return known == CAN;
}

/* A copy may be made twice, so single calls follow a failed batch, and find what was wrong. */
pinpool_status pp_gpu_copy(struct gpu_copies *copies, gpu_stream stream)
{
    /* A batch of pinned memory costs about as much as three single calls. */
    bool is_batched = copies->is_pinned && copies->count >= 4 && can_batch_pinned() &&
                      copy_as_batch(copies, READ_IN_STREAM_ORDER, stream);
    copies->enqueued = is_batched ? copies->count : 0;
    for (; copies->enqueued < copies->count; copies->enqueued++) {
        pinpool_status status = copy_one(copies, copies->enqueued, stream);
        if (status != PINPOOL_OK)
            return status;
    }
    return PINPOOL_OK;
}
