/*
 * The few runtime calls that the library makes, on the driver alone: the interposer may load no
 * libcudart. The two share their error codes, and the flags of these calls.
 */
#include "interpose/driver.h"

#include <cuda_runtime_api.h>
#include <string.h>

/* The library pins in a primary context that it keeps alive. Here it uses the program's, and keeps
 * none. */
static CUresult borrow_context(CUcontext *context, CUdevice device)
{
    CUdevice current;
    if (real.CtxGetDevice(&current) == CUDA_SUCCESS && current == device)
        return real.CtxGetCurrent(context);
    *context = live_primary_context(device);
    return *context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult return_context(CUdevice device)
{
    (void)device;
    return CUDA_SUCCESS;
}

#define GIVE(address, function)                                                                    \
    memcpy((void *)(address), (void *)&(void (*)(void)){(void (*)(void))(function)}, sizeof(void *))

static CUresult look_up(const char *name, void **address, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *found)
{
    CUresult result = real.GetProcAddress_v2(name, address, version, flags, found);
    if (strcmp(name, "cuDevicePrimaryCtxRetain") == 0)
        GIVE(address, borrow_context);
    if (strcmp(name, "cuDevicePrimaryCtxRelease") == 0)
        GIVE(address, return_context);
    return result;
}

/* The library asks only for the lookup itself. */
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
    (void)symbol, (void)flags, (void)driverStatus;
    GIVE(funcPtr, look_up);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    return (cudaError_t)real.DriverGetVersion(driverVersion);
}

cudaError_t cudaGetDevice(int *device)
{
    return (cudaError_t)real.CtxGetDevice(device);
}

cudaError_t cudaGetLastError(void)
{
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    const char *text = NULL;
    return real.GetErrorString((CUresult)error, &text) == CUDA_SUCCESS ? text : "unknown error";
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    return (cudaError_t)real.MemHostAlloc(pHost, size, flags);
}

cudaError_t cudaFreeHost(void *ptr)
{
    return (cudaError_t)real.MemFreeHost(ptr);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags)
{
    return (cudaError_t)real.MemHostRegister_v2(ptr, size, flags);
}

cudaError_t cudaHostUnregister(void *ptr)
{
    return (cudaError_t)real.MemHostUnregister(ptr);
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned flags)
{
    CUdeviceptr device = 0;
    CUresult result = real.MemHostGetDevicePointer_v2(&device, pHost, flags);
    *pDevice = pointer_of(device);
    return (cudaError_t)result;
}

/* Only pinpool_push_device_of asks, and no hook calls that. */
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    (void)attributes, (void)ptr;
    return cudaErrorNotSupported;
}
