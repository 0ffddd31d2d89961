/* Choosing a device without creating a context that the program did not want. */
#include "gpu/driver.h"

#include "base/error.h"

pinpool_status pp_driver_has_context(int ordinal, bool *has)
{
    unsigned flags;
    int active = 0;
    pinpool_status status = CHECKED(DevicePrimaryCtxGetState, ordinal, &flags, &active);
    *has = active;
    return status;
}

/* *ordinal is GPU_ANY_DEVICE if no device has a context. */
static pinpool_status first_device_in_use(int *ordinal)
{
    int count = 0;
    pinpool_status status = CHECKED(DeviceGetCount, &count);
    *ordinal = GPU_ANY_DEVICE;
    for (int i = 0; i < count && status == PINPOOL_OK && *ordinal == GPU_ANY_DEVICE; i++) {
        bool active;
        status = pp_driver_has_context(i, &active);
        if (active)
            *ordinal = i;
    }
    return status;
}

pinpool_status pp_gpu_choose_device(int *ordinal)
{
    CUcontext current = NULL;
    pinpool_status status = CHECKED(CtxGetCurrent, &current);
    if (status != PINPOOL_OK)
        return status;
    if (current)
        return CHECKED(CtxGetDevice, ordinal);
    status = first_device_in_use(ordinal);
    if (status != PINPOOL_OK || *ordinal != GPU_ANY_DEVICE)
        return status;
    cudaError_t error = cudaGetDevice(ordinal);
    return error == cudaSuccess ? PINPOOL_OK : pp_runtime_failure(error, "cudaGetDevice");
}

pinpool_status pp_gpu_check_device(int ordinal)
{
    int count = 0;
    pinpool_status status = CHECKED(DeviceGetCount, &count);
    if (status == PINPOOL_OK && ordinal >= count)
        return FAIL(PINPOOL_ERR_NO_DEVICE, "device=%d names no GPU: %d visible, numbered from 0",
                    ordinal, count);
    return status;
}

pinpool_status pp_driver_require(CUdevice_attribute attribute, const char *source,
                                 const char *feature)
{
    int count = 0;
    pinpool_status status = CHECKED(DeviceGetCount, &count);
    for (int ordinal = 0; ordinal < count && status == PINPOOL_OK; ordinal++) {
        int has = 0;
        status = CHECKED(DeviceGetAttribute, &has, attribute, ordinal);
        if (status == PINPOOL_OK && !has)
            return FAIL(PINPOOL_ERR_UNSUPPORTED,
                        "source=%s: the driver has no %s on GPU %d; use source=auto", source,
                        feature, ordinal);
    }
    return status;
}

int pp_gpu_numa_node(int ordinal)
{
    /* CUDA 12.2 named this, and the headers may be older. So may the driver, which then fails. */
    const CUdevice_attribute host_numa_id = (CUdevice_attribute)134;
    int node;
    return DRIVER(DeviceGetAttribute, &node, host_numa_id, ordinal) == CUDA_SUCCESS ? node : -1;
}

pinpool_status pp_gpu_open_device(int ordinal, struct gpu_device *device)
{
    CUcontext context = NULL;
    pinpool_status status = CHECKED(DevicePrimaryCtxRetain, &context, ordinal);
    if (status != PINPOOL_OK)
        return status;
    unsigned long long id = 0;
    status = CHECKED(CtxGetId, context, &id);
    *device = (struct gpu_device){.ordinal = ordinal, .context = context, .context_id = id};
    if (status != PINPOOL_OK)
        pp_gpu_close_device(device);
    return status;
}

/* A primary context keeps its handle through a reset, and gets a new id. */
bool pp_gpu_context_has_ended(gpu_context context, uint64_t id)
{
    unsigned long long now = id;
    CUresult result = DRIVER(CtxGetId, context, &now);
    return result == CUDA_ERROR_CONTEXT_IS_DESTROYED || result == CUDA_ERROR_INVALID_CONTEXT ||
           (result == CUDA_SUCCESS && now != id);
}

void pp_gpu_close_device(struct gpu_device *device)
{
    if (device->context)
        (void)UNDO(DevicePrimaryCtxRelease, device->ordinal);
    device->context = NULL;
}

bool pp_driver_visit_devices(pinpool_status (*visit)(const struct gpu_device *, void *),
                             void *argument)
{
    int count = 0;
    bool all = CHECKED(DeviceGetCount, &count) == PINPOOL_OK;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        bool in_use;
        all &= pp_driver_has_context(ordinal, &in_use) == PINPOOL_OK;
        struct gpu_device device = {0};
        if (in_use)
            all &= pp_gpu_open_device(ordinal, &device) == PINPOOL_OK &&
                   visit(&device, argument) == PINPOOL_OK;
        pp_gpu_close_device(&device);
    }
    return all;
}

static pinpool_status lend(int ordinal, struct gpu_device *loan)
{
    pinpool_status status = pp_gpu_open_device(ordinal, loan);
    if (status == PINPOOL_OK)
        status = CHECKED(CtxPushCurrent, loan->context);
    if (status != PINPOOL_OK)
        pp_gpu_close_device(loan);
    return status;
}

static NOINLINE pinpool_status lend_first_context(struct gpu_device *loan)
{
    int ordinal;
    pinpool_status status = first_device_in_use(&ordinal);
    if (status != PINPOOL_OK)
        return status;
    return ordinal == GPU_ANY_DEVICE ? PINPOOL_ERR_NO_DEVICE : lend(ordinal, loan);
}

pinpool_status pp_gpu_lend_context(gpu_stream stream, struct gpu_device *loan)
{
    loan->context = NULL;
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return PINPOOL_OK;
    CUcontext current = NULL;
    pinpool_status status = CHECKED(CtxGetCurrent, &current);
    return status != PINPOOL_OK || current ? status : lend_first_context(loan);
}

pinpool_status pp_gpu_lend_context_of(gpu_stream stream, int ordinal, struct gpu_device *loan)
{
    if (!pp_gpu_is_legacy_stream(stream))
        return pp_gpu_lend_context(stream, loan);
    loan->context = NULL;
    int current;
    if (DRIVER(CtxGetDevice, &current) == CUDA_SUCCESS && current == ordinal)
        return PINPOOL_OK;
    bool active;
    pinpool_status status = pp_driver_has_context(ordinal, &active);
    if (status != PINPOOL_OK)
        return status;
    return active ? lend(ordinal, loan) : PINPOOL_ERR_NO_DEVICE;
}

void pp_gpu_end_loan(struct gpu_device *loan)
{
    if (LIKELY(!loan->context))
        return;
    CUcontext popped;
    (void)UNDO(CtxPopCurrent, &popped);
    pp_gpu_close_device(loan);
}
