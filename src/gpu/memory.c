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
        return status;
    cudaError_t error = cudaFreeHost(host);
    if (error != cudaSuccess)
        status = pp_runtime_failure(error, "cudaFreeHost");
    pp_driver_leave(&scope);
    return status;
}

/*
 * cuCtxSynchronize ruins any open capture, even in relaxed mode. An unpin waits for the same work
 * and ruins none, so it goes first. If both fail the context is dead, and copies nothing more.
 */
static void quiesce_device(const struct gpu_device *device)
{
    void *host;
    void *device_pointer;
    if (pp_gpu_pin(device, GRANULE_BYTES, &host, &device_pointer) == PINPOOL_OK &&
        pp_gpu_unpin(device, host) == PINPOOL_OK)
        return;
    struct driver_scope scope;
    if (pp_driver_enter(&scope, device->context) != PINPOOL_OK)
        return;
    (void)pp_driver.CtxSynchronize();
    pp_driver_leave(&scope);
}

void pp_gpu_quiesce(void)
{
    int count = 0;
    (void)DRIVER(DeviceGetCount, &count);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        struct gpu_device device;
        if (pp_driver_has_context(ordinal) && pp_gpu_open_device(ordinal, &device) == PINPOOL_OK) {
            quiesce_device(&device);
            pp_gpu_close_device(&device);
        }
    }
}
