/* The driver's calls, reached through the entry-point lookup. None of them binds a context. */
#include "internal.h"

#include <string.h>

#define DRIVER_CALL(name, work) sim_leave_driver(sim_enter(name, false) ? (work) : sim_refusal())

static CUresult init(unsigned flags)
{
    return DRIVER_CALL("cuInit", flags ? cudaErrorInvalidValue : 0);
}

static CUresult error_string(CUresult error, const char **text)
{
    return (CUresult)ASSIGN(text, cudaGetErrorString((cudaError_t)error));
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

static CUresult context_current(CUcontext *context)
{
    return DRIVER_CALL("cuCtxGetCurrent", ASSIGN(context, sim_current()));
}

static CUresult context_device(CUdevice *device)
{
    return DRIVER_CALL("cuCtxGetDevice", sim_current() ? ASSIGN(device, sim_current()->ordinal)
                                                       : cudaErrorDeviceUninitialized);
}

static CUresult context_id(CUcontext context, unsigned long long *id)
{
    return DRIVER_CALL("cuCtxGetId",
                       context->id ? ASSIGN(id, context->id) : cudaErrorContextIsDestroyed);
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
    return DRIVER_CALL("cuStreamGetCtx", sim_stream_context(stream, context));
}

static CUresult stream_capture_info(CUstream stream, enum cudaStreamCaptureStatus *status,
                                    cuuint64_t *id, CUgraph *graph, const CUgraphNode **nodes,
                                    size_t *count)
{
    if (id || nodes || count)
        sim_crash("only a capture's status and graph are simulated");
    return DRIVER_CALL("cuStreamGetCaptureInfo", sim_capture_graph(stream, status, graph));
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
        sim_crash("references are simulated one at a time");
    return DRIVER_CALL("cuUserObjectRelease", (sim_object_release(object, false), 0));
}

static CUresult graph_retain_object(CUgraph graph, CUuserObject object, unsigned count,
                                    unsigned flags)
{
    if (count != 1 || flags)
        sim_crash("references are simulated one at a time, and never moved");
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

static CUresult stream_synchronize(CUstream stream)
{
    return DRIVER_CALL("cuStreamSynchronize", sim_stream_synchronize(stream));
}

static void *pointer_of(CUdeviceptr address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver's type */
}

static CUresult copy_to_device(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    return DRIVER_CALL("cuMemcpyHtoDAsync",
                       sim_copy(pointer_of(to), from, size, cudaMemcpyHostToDevice, stream));
}

static CUresult copy_to_host(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return DRIVER_CALL("cuMemcpyDtoHAsync",
                       sim_copy(to, pointer_of(from), size, cudaMemcpyDeviceToHost, stream));
}

static CUresult pointer_attributes(unsigned count, const CUpointer_attribute *attributes,
                                   void **values, CUdeviceptr address)
{
    if (count != 1 || *attributes != CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        sim_crash("only a pointer's type is simulated");
    return DRIVER_CALL("cuPointerGetAttributes",
                       ASSIGN((unsigned *)*values, sim_type_at(pointer_of(address))));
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
                        CUdriverProcAddressQueryResult *result);

typedef void (*any_function)(void);

static const struct {
    const char *name;
    any_function function;
} entries[] = {
    {"cuGetProcAddress", (any_function)look_up},
    {"cuInit", (any_function)init},
    {"cuGetErrorString", (any_function)error_string},
    {"cuDeviceGetCount", (any_function)device_count},
    {"cuDevicePrimaryCtxGetState", (any_function)primary_state},
    {"cuDevicePrimaryCtxRetain", (any_function)primary_retain},
    {"cuDevicePrimaryCtxRelease", (any_function)primary_release},
    {"cuCtxGetCurrent", (any_function)context_current},
    {"cuCtxGetDevice", (any_function)context_device},
    {"cuCtxGetId", (any_function)context_id},
    {"cuCtxPushCurrent", (any_function)context_push},
    {"cuCtxPopCurrent", (any_function)context_pop},
    {"cuCtxSynchronize", (any_function)context_synchronize},
    {"cuThreadExchangeStreamCaptureMode", (any_function)exchange_capture_mode},
    {"cuStreamIsCapturing", (any_function)stream_is_capturing},
    {"cuStreamGetId", (any_function)stream_id},
    {"cuStreamGetCtx", (any_function)stream_context},
    {"cuStreamGetCaptureInfo", (any_function)stream_capture_info},
    {"cuUserObjectCreate", (any_function)object_create},
    {"cuUserObjectRelease", (any_function)object_release},
    {"cuGraphRetainUserObject", (any_function)graph_retain_object},
    {"cuEventCreate", (any_function)event_create},
    {"cuEventDestroy", (any_function)event_destroy},
    {"cuEventRecord", (any_function)event_record},
    {"cuEventQuery", (any_function)event_query},
    {"cuDeviceGetAttribute", (any_function)device_attribute},
    {"cuEventSynchronize", (any_function)event_synchronize},
    {"cuStreamCreate", (any_function)stream_create},
    {"cuStreamDestroy", (any_function)stream_destroy},
    {"cuStreamWaitEvent", (any_function)stream_wait_event},
    {"cuStreamSynchronize", (any_function)stream_synchronize},
    {"cuMemcpyHtoDAsync", (any_function)copy_to_device},
    {"cuMemcpyDtoHAsync", (any_function)copy_to_host},
    {"cuPointerGetAttributes", (any_function)pointer_attributes},
    {"cuMemAddressReserve", (any_function)address_reserve},
    {"cuMemAddressFree", (any_function)address_free},
    {"cuMemCreate", (any_function)allocation_create},
    {"cuMemRelease", (any_function)allocation_release},
    {"cuMemMap", (any_function)map},
    {"cuMemUnmap", (any_function)unmap},
    {"cuMemSetAccess", (any_function)set_access},
};

/* An unknown name succeeds and gives NULL, as it does in CUDA 12. */
static int find(const char *name, void **address)
{
    *address = NULL;
    for (size_t i = 0; i < sizeof entries / sizeof entries[0]; i++) {
        if (strcmp(entries[i].name, name) == 0)
            memcpy(address, &entries[i].function, sizeof *address);
    }
    return 0;
}

static CUresult look_up(const char *name, void **address, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *result)
{
    (void)version;
    (void)flags;
    CUresult error = DRIVER_CALL("cuGetProcAddress", find(name, address));
    if (result && !error)
        *result = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return error;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus)
{
    (void)cudaVersion;
#else
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *driverStatus)
{
#endif
    (void)flags;
    cudaError_t error = UNBOUND_CALL(find(symbol, funcPtr));
    if (driverStatus && !error)
        *driverStatus = *funcPtr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return error;
}
