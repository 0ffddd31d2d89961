/* The driver's calls, by their symbols and through the lookup. None of them binds a context. */
#include "internal.h"

#include <string.h>

static CUresult init(unsigned flags)
{
    return DRIVER_CALL("cuInit", flags ? cudaErrorInvalidValue : 0);
}

static CUresult error_string(CUresult error, const char **text)
{
    return (CUresult)ASSIGN(text, cudaGetErrorString((cudaError_t)error));
}

static CUresult error_name(CUresult error, const char **text)
{
    return (CUresult)ASSIGN(text, cudaGetErrorName((cudaError_t)error));
}

static CUresult driver_version(int *version)
{
    return (CUresult)ASSIGN(version, sim_driver_version());
}

static CUresult device_handle(CUdevice *device, int ordinal)
{
    return DRIVER_CALL("cuDeviceGet",
                       sim_device(ordinal) ? ASSIGN(device, ordinal) : cudaErrorInvalidDevice);
}

static CUresult device_count(int *count)
{
    return DRIVER_CALL("cuDeviceGetCount", ASSIGN(count, sim_device_count()));
}

static CUresult device_attribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    return DRIVER_CALL("cuDeviceGetAttribute", sim_attribute(value, (int)attribute, device));
}

static CUresult primary_state(CUdevice device, unsigned *flags, int *active)
{
    *flags = 0;
    return DRIVER_CALL("cuDevicePrimaryCtxGetState",
                       sim_device(device) ? ASSIGN(active, sim_device(device)->id != 0)
                                          : cudaErrorInvalidDevice);
}

static CUresult primary_retain(CUcontext *context, CUdevice device)
{
    return DRIVER_CALL("cuDevicePrimaryCtxRetain", sim_retain(device, context));
}

static CUresult primary_release(CUdevice device)
{
    return DRIVER_CALL("cuDevicePrimaryCtxRelease", sim_release(device));
}

static CUresult primary_reset(CUdevice device)
{
    return DRIVER_CALL("cuDevicePrimaryCtxReset", sim_reset(device));
}

static CUresult context_current(CUcontext *context)
{
    return DRIVER_CALL("cuCtxGetCurrent", ASSIGN(context, sim_current_handle()));
}

static CUresult context_set_current(CUcontext context)
{
    return DRIVER_CALL("cuCtxSetCurrent", sim_set_current(context));
}

static CUresult context_create(CUcontext *context, unsigned flags, CUdevice device)
{
    (void)flags;
    return DRIVER_CALL("cuCtxCreate", sim_context_create(context, device, false));
}

static CUresult context_create_v3(CUcontext *context, const void *affinities, int count,
                                  unsigned flags, CUdevice device)
{
    (void)affinities, (void)count;
    return context_create(context, flags, device);
}

static CUresult context_create_v4(CUcontext *context, const void *parameters, unsigned flags,
                                  CUdevice device)
{
    (void)parameters;
    return context_create(context, flags, device);
}

static CUresult context_destroy(CUcontext context)
{
    return DRIVER_CALL("cuCtxDestroy", sim_context_destroy(context));
}

/* A green context's resources are not simulated, so these two leave their results as they are. */
static CUresult device_resource(void)
{
    return DRIVER_CALL("cuDeviceGetDevResource", 0);
}

static CUresult describe_resources(void)
{
    return DRIVER_CALL("cuDevResourceGenerateDesc", 0);
}

/* A green context's handle is also the one that it converts to. */
static CUresult green_create(CUcontext *green, const void *resources, CUdevice device)
{
    (void)resources;
    return DRIVER_CALL("cuGreenCtxCreate", sim_context_create(green, device, true));
}

static CUresult green_destroy(CUcontext green)
{
    return DRIVER_CALL("cuGreenCtxDestroy", sim_context_destroy(green));
}

static CUresult green_convert(CUcontext *context, CUcontext green)
{
    return DRIVER_CALL("cuCtxFromGreenCtx", ASSIGN(context, green));
}

static CUresult green_stream_create(CUstream *stream, CUcontext green, unsigned flags)
{
    return DRIVER_CALL("cuGreenCtxStreamCreate", sim_green_stream_create(stream, green, flags));
}

static CUresult context_device(CUdevice *device)
{
    return DRIVER_CALL("cuCtxGetDevice", sim_current() ? ASSIGN(device, sim_current()->ordinal)
                                                       : cudaErrorDeviceUninitialized);
}

static CUresult context_id(CUcontext context, unsigned long long *id)
{
    return DRIVER_CALL("cuCtxGetId", sim_context_id(context, id));
}

static CUresult context_push(CUcontext context)
{
    return DRIVER_CALL("cuCtxPushCurrent", sim_push(context));
}

static CUresult context_pop(CUcontext *context)
{
    return DRIVER_CALL("cuCtxPopCurrent", sim_pop(context));
}

static CUresult context_synchronize(void)
{
    return DRIVER_CALL("cuCtxSynchronize", sim_synchronize_device());
}

/* The driver's enumerations have the runtime's values. */
static CUresult exchange_capture_mode(enum cudaStreamCaptureMode *mode)
{
    return DRIVER_CALL("cuThreadExchangeStreamCaptureMode", sim_exchange_capture_mode(mode));
}

static CUresult stream_is_capturing(CUstream stream, enum cudaStreamCaptureStatus *status)
{
    return DRIVER_CALL("cuStreamIsCapturing", sim_capture_status(stream, status));
}

static CUresult stream_id(CUstream stream, unsigned long long *id)
{
    return DRIVER_CALL("cuStreamGetId", sim_stream_id(stream, id));
}

static CUresult stream_context(CUstream stream, CUcontext *context)
{
    return DRIVER_CALL("cuStreamGetCtx", sim_stream_context(stream, context, NULL));
}

static CUresult stream_contexts(CUstream stream, CUcontext *context, CUcontext *green)
{
    CUcontext unwanted;
    return DRIVER_CALL("cuStreamGetCtx",
                       sim_stream_context(stream, context, green ? green : &unwanted));
}

static CUresult stream_green(CUstream stream, CUcontext *green)
{
    CUcontext unwanted;
    return DRIVER_CALL("cuStreamGetGreenCtx", sim_stream_context(stream, &unwanted, green));
}

static CUresult stream_capture_info(CUstream stream, enum cudaStreamCaptureStatus *status,
                                    unsigned long long *id, CUgraph *graph,
                                    const CUgraphNode **nodes, size_t *count)
{
    if (nodes || count)
        return (CUresult)sim_refuse_driver("cuStreamGetCaptureInfo's dependencies");
    return DRIVER_CALL("cuStreamGetCaptureInfo", sim_capture_info(stream, status, id, graph));
}

static CUresult object_create(CUuserObject *object, void *argument, CUhostFn destructor,
                              unsigned references, unsigned flags)
{
    return DRIVER_CALL("cuUserObjectCreate",
                       flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
                           ? sim_object_create(object, argument, destructor, references)
                           : cudaErrorInvalidValue);
}

static CUresult object_release(CUuserObject object, unsigned count)
{
    if (count != 1)
        return (CUresult)sim_refuse_driver("cuUserObjectRelease of several references");
    return DRIVER_CALL("cuUserObjectRelease", (sim_object_release(object, false), 0));
}

static CUresult graph_retain_object(CUgraph graph, CUuserObject object, unsigned count,
                                    unsigned flags)
{
    if (count != 1 || flags)
        return (CUresult)sim_refuse_driver("cuGraphRetainUserObject, except of one new reference");
    return DRIVER_CALL("cuGraphRetainUserObject", sim_graph_retain(graph, object));
}

static CUresult event_create(CUevent *event, unsigned flags)
{
    return DRIVER_CALL("cuEventCreate", sim_event_create(event, flags));
}

static CUresult event_destroy(CUevent event)
{
    return DRIVER_CALL("cuEventDestroy", sim_event_destroy(event));
}

static CUresult event_record(CUevent event, CUstream stream)
{
    return DRIVER_CALL("cuEventRecord", sim_event_record(event, stream));
}

static CUresult event_query(CUevent event)
{
    return DRIVER_CALL("cuEventQuery", sim_event_query(event));
}

static CUresult event_synchronize(CUevent event)
{
    return DRIVER_CALL("cuEventSynchronize", sim_event_synchronize(event));
}

static CUresult stream_create(CUstream *stream, unsigned flags)
{
    return DRIVER_CALL("cuStreamCreate", sim_stream_create(stream, flags));
}

static CUresult stream_destroy(CUstream stream)
{
    return DRIVER_CALL("cuStreamDestroy", sim_stream_destroy(stream));
}

static CUresult stream_wait_event(CUstream stream, CUevent event, unsigned flags)
{
    (void)flags;
    return DRIVER_CALL("cuStreamWaitEvent", sim_event_order(stream, event));
}

static CUresult stream_query(CUstream stream)
{
    return DRIVER_CALL("cuStreamQuery", sim_stream_query(stream));
}

static CUresult stream_synchronize(CUstream stream)
{
    return DRIVER_CALL("cuStreamSynchronize", sim_stream_synchronize(stream));
}

/* As CUDA 12.8 declares it. The copies may run in any order, so the last goes first. */
static int copy_each(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                     size_t count, const int *attributes, CUstream stream)
{
    enum { IN_STREAM_ORDER = 1, DURING_CALL = 2 };
    bool is_known = *attributes == IN_STREAM_ORDER || *attributes == DURING_CALL;
    int error = !stream || stream == CU_STREAM_LEGACY || count == 0 || !is_known
                    ? cudaErrorInvalidValue
                    : 0;
    while (!error && count-- > 0) {
        void *target = pointer_of(to[count]);
        const void *source = pointer_of(from[count]);
        if (sim_lacks("host_pointers") && (sim_is_registered(source) || sim_is_registered(target)))
            return sim_current()->sticky_error = cudaErrorIllegalAddress; /* as under WSL */
        error = *attributes == DURING_CALL
                    ? sim_copy_reading_now(target, source, sizes[count], stream)
                    : sim_copy(target, source, sizes[count], cudaMemcpyDefault, stream);
    }
    return error;
}

static CUresult copy_batch(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                           size_t count, const int *attributes, const size_t *firsts,
                           size_t attribute_count, size_t *failed, CUstream stream)
{
    if (attribute_count != 1 || *firsts != 0)
        return (CUresult)sim_refuse_driver("cuMemcpyBatchAsync with several attributes");
    *failed = SIZE_MAX;
    return DRIVER_CALL("cuMemcpyBatchAsync", copy_each(to, from, sizes, count, attributes, stream));
}

static int describe_pointer(unsigned count, const CUpointer_attribute *attributes, void **values,
                            const void *address)
{
    struct sim_range range = sim_range_at(address);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = sim_type_at(address);
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)values[i] = (uintptr_t)range.base;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(unsigned *)values[i] = sim_type_at(address) == cudaMemoryTypeManaged;
        else
            *(size_t *)values[i] = range.size;
    }
    return 0;
}

static CUresult pointer_attributes(unsigned count, const CUpointer_attribute *attributes,
                                   void **values, CUdeviceptr address)
{
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] != CU_POINTER_ATTRIBUTE_MEMORY_TYPE &&
            attributes[i] != CU_POINTER_ATTRIBUTE_RANGE_START_ADDR &&
            attributes[i] != CU_POINTER_ATTRIBUTE_IS_MANAGED &&
            attributes[i] != CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            return (CUresult)sim_refuse_driver("cuPointerGetAttributes, except of type and range");
    }
    return DRIVER_CALL("cuPointerGetAttributes",
                       describe_pointer(count, attributes, values, pointer_of(address)));
}

static CUresult address_reserve(CUdeviceptr *address, size_t size, size_t alignment,
                                CUdeviceptr wanted, unsigned long long flags)
{
    (void)alignment, (void)wanted, (void)flags;
    return DRIVER_CALL("cuMemAddressReserve", sim_address_reserve(address, size));
}

static CUresult address_free(CUdeviceptr address, size_t size)
{
    return DRIVER_CALL("cuMemAddressFree", sim_address_free(address, size));
}

static CUresult allocation_create(CUmemGenericAllocationHandle *handle, size_t size,
                                  const CUmemAllocationProp *properties, unsigned long long flags)
{
    (void)flags;
    return DRIVER_CALL("cuMemCreate", sim_allocation_create(handle, size, properties));
}

static CUresult allocation_release(CUmemGenericAllocationHandle handle)
{
    return DRIVER_CALL("cuMemRelease", sim_allocation_release(handle));
}

static CUresult map(CUdeviceptr address, size_t size, size_t offset,
                    CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    (void)offset, (void)flags;
    return DRIVER_CALL("cuMemMap", sim_map(address, size, handle));
}

static CUresult unmap(CUdeviceptr address, size_t size)
{
    return DRIVER_CALL("cuMemUnmap", sim_unmap(address, size));
}

static CUresult set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                           size_t length)
{
    return DRIVER_CALL("cuMemSetAccess", sim_set_access(address, size, access, length));
}

static CUresult look_up(const char *name, void **address, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *result)
{
    CUresult error =
        DRIVER_CALL("cuGetProcAddress", sim_look_up(name, version, address, (int *)result));
    if (!error && flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
        any_function call;
        memcpy((void *)&call, (void *)address, sizeof call);
        call = sim_per_thread_twin(call);
        memcpy((void *)address, (void *)&call, sizeof call);
    }
    return error;
}

/* The simulator keeps no log, so it never calls back. */
static CUresult watch_logs(any_function callback, void *data, void **handle)
{
    (void)callback;
    (void)data;
    return handle ? (CUresult)ASSIGN(handle, handle) : CUDA_SUCCESS;
}

static CUresult unwatch_logs(void *handle)
{
    (void)handle;
    return CUDA_SUCCESS;
}

#define ENTRY_POINTS(X)                                                                            \
    X("cuInit", "", 2000, init)                                                                    \
    X("cuDriverGetVersion", "", 2020, driver_version)                                              \
    X("cuGetErrorName", "", 6000, error_name)                                                      \
    X("cuGetErrorString", "", 6000, error_string)                                                  \
    X("cuDeviceGet", "", 2000, device_handle)                                                      \
    X("cuDeviceGetCount", "", 2000, device_count)                                                  \
    X("cuDeviceGetAttribute", "", 2000, device_attribute)                                          \
    X("cuDevicePrimaryCtxGetState", "", 7000, primary_state)                                       \
    X("cuDevicePrimaryCtxRetain", "", 7000, primary_retain)                                        \
    X("cuDevicePrimaryCtxRelease", "_v2", 11000, primary_release)                                  \
    X("cuDevicePrimaryCtxReset", "_v2", 11000, primary_reset)                                      \
    X("cuCtxCreate", "_v2", 3020, context_create)                                                  \
    X("cuCtxCreate", "_v3", 11040, context_create_v3)                                              \
    X("cuCtxCreate", "_v4", 12050, context_create_v4)                                              \
    X("cuCtxDestroy", "_v2", 4000, context_destroy)                                                \
    X("cuCtxGetCurrent", "", 4000, context_current)                                                \
    X("cuCtxSetCurrent", "", 4000, context_set_current)                                            \
    X("cuCtxGetDevice", "", 2000, context_device)                                                  \
    X("cuCtxGetId", "", 12000, context_id)                                                         \
    X("cuCtxPushCurrent", "_v2", 4000, context_push)                                               \
    X("cuCtxPopCurrent", "_v2", 4000, context_pop)                                                 \
    X("cuCtxSynchronize", "", 2000, context_synchronize)                                           \
    X("cuDeviceGetDevResource", "", 12040, device_resource)                                        \
    X("cuDevResourceGenerateDesc", "", 12040, describe_resources)                                  \
    X("cuGreenCtxCreate", "", 12040, green_create)                                                 \
    X("cuGreenCtxDestroy", "", 12040, green_destroy)                                               \
    X("cuCtxFromGreenCtx", "", 12040, green_convert)                                               \
    X("cuGreenCtxStreamCreate", "", 12050, green_stream_create)                                    \
    X("cuThreadExchangeStreamCaptureMode", "", 10010, exchange_capture_mode)                       \
    X("cuStreamIsCapturing", "", 10000, stream_is_capturing)                                       \
    X("cuStreamGetId", "", 12000, stream_id)                                                       \
    X("cuStreamGetCtx", "", 9020, stream_context)                                                  \
    X("cuStreamGetCtx", "_v2", 12050, stream_contexts)                                             \
    X("cuStreamGetGreenCtx", "", 12040, stream_green)                                              \
    X("cuStreamGetCaptureInfo", "_v2", 11030, stream_capture_info)                                 \
    X("cuStreamCreate", "", 2000, stream_create)                                                   \
    X("cuStreamDestroy", "_v2", 4000, stream_destroy)                                              \
    X("cuStreamWaitEvent", "", 3020, stream_wait_event)                                            \
    X("cuStreamQuery", "", 2000, stream_query)                                                     \
    X("cuStreamSynchronize", "", 2000, stream_synchronize)                                         \
    X("cuUserObjectCreate", "", 11030, object_create)                                              \
    X("cuUserObjectRelease", "", 11030, object_release)                                            \
    X("cuGraphRetainUserObject", "", 11030, graph_retain_object)                                   \
    X("cuEventCreate", "", 2000, event_create)                                                     \
    X("cuEventDestroy", "_v2", 4000, event_destroy)                                                \
    X("cuEventRecord", "", 2000, event_record)                                                     \
    X("cuEventQuery", "", 2000, event_query)                                                       \
    X("cuEventSynchronize", "", 2000, event_synchronize)                                           \
    X("cuMemcpyBatchAsync", "", 12080, copy_batch)                                                 \
    X("cuPointerGetAttributes", "", 7000, pointer_attributes)                                      \
    X("cuMemAddressReserve", "", 10020, address_reserve)                                           \
    X("cuMemAddressFree", "", 10020, address_free)                                                 \
    X("cuMemCreate", "", 10020, allocation_create)                                                 \
    X("cuMemRelease", "", 10020, allocation_release)                                               \
    X("cuMemMap", "", 10020, map)                                                                  \
    X("cuMemUnmap", "", 10020, unmap)                                                              \
    X("cuMemSetAccess", "", 10020, set_access)                                                     \
    X("cuLogsRegisterCallback", "", 12090, watch_logs)                                             \
    X("cuLogsUnregisterCallback", "", 12090, unwatch_logs)                                         \
    X("cuGetProcAddress", "_v2", 12000, look_up)

ENTRY_POINTS(SYMBOL)

const struct entry_point sim_entry_points[] = {ENTRY_POINTS(ROW){0}};
