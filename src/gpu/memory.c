/* Pinning and unpinning. */
#include "gpu/driver.h"

#include "base/error.h"

static pinpool_status pin_in_scope(size_t size, void **host, void **device_pointer)
{
    cudaError_t error = cudaHostAlloc(host, size, cudaHostAllocPortable | cudaHostAllocMapped);
    if (error == cudaErrorMemoryAllocation) {
        (void)cudaGetLastError();
        return FAIL(PINPOOL_ERR_NO_MEMORY,
                    "the driver refused to pin %s of host memory (not GPU memory): the host is "
                    "short of RAM or limits pinning, as WSL does; set max_pinned below that limit",
                    BYTES(size));
    }
    if (error != cudaSuccess)
        return pp_runtime_failure(error, "cudaHostAlloc");
    error = cudaHostGetDevicePointer(device_pointer, *host, 0);
    if (error == cudaSuccess)
        return PINPOOL_OK;
    (void)cudaFreeHost(*host);
    return pp_runtime_failure(error, "cudaHostGetDevicePointer");
}

pinpool_status pp_gpu_pin(const struct gpu_device *device, size_t size, void **host,
                          void **device_pointer)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, device->context);
    if (status != PINPOOL_OK)
        return status;
    status = pin_in_scope(size, host, device_pointer);
    pp_driver_leave(&scope);
    return status;
}

pinpool_status pp_gpu_unpin(const struct gpu_device *device, void *host)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, device->context);
    if (status != PINPOOL_OK)
        return pp_driver_is_unloaded() ? PINPOOL_OK : status;
    cudaError_t error = cudaFreeHost(host);
    if (error != cudaSuccess)
        status = pp_runtime_failure(error, "cudaFreeHost");
    pp_driver_leave(&scope);
    return status;
}

/* An unpin waits for the same work as cuCtxSynchronize, which ruins any open capture in any mode.
 */
static pinpool_status wait_by_unpinning(const struct gpu_device *device)
{
    void *host;
    void *device_pointer;
    pinpool_status status = pp_gpu_pin(device, GRANULE_BYTES, &host, &device_pointer);
    if (status == PINPOOL_OK && pp_gpu_unpin(device, host) != PINPOOL_OK)
        status = pp_gpu_unpin(device, host);
    return status;
}

static pinpool_status wait_by_synchronizing(const struct gpu_device *device)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, device->context);
    if (status != PINPOOL_OK)
        return status;
    status = CHECKED(CtxSynchronize, );
    pp_driver_leave(&scope);
    return status;
}

static bool wait_for_every_device(pinpool_status (*wait)(const struct gpu_device *))
{
    int count = 0;
    bool all = DRIVER(DeviceGetCount, &count) == CUDA_SUCCESS;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        bool in_use;
        all &= pp_driver_has_context(ordinal, &in_use) == PINPOOL_OK;
        struct gpu_device device = {0};
        if (in_use)
            all &=
                pp_gpu_open_device(ordinal, &device) == PINPOOL_OK && wait(&device) == PINPOOL_OK;
        pp_gpu_close_device(&device);
    }
    return all;
}

/* A context that fails all three is dead, and copies nothing more. */
void pp_gpu_quiesce(void)
{
    for (int tries = 0; tries < 2; tries++) {
        if (wait_for_every_device(wait_by_unpinning))
            return;
    }
    wait_for_every_device(wait_by_synchronizing);
}
