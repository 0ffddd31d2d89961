/*
 * The interposer is a libcuda.so.1 that defines a few of the driver's calls, the hooks. It depends
 * on the real driver under another name, where the loader finds all the others. The hooks decide
 * and forward; a private copy of the library does the work.
 */
#ifndef PINPOOL_INTERPOSE_DRIVER_H
#define PINPOOL_INTERPOSE_DRIVER_H

#include <cuda.h>
#include <stdbool.h>

/* Each call has its symbol's name, less "cu", which also keeps cuda.h's macros away. */
#define COPY_PARAMETERS CUdeviceptr to, CUdeviceptr from, size_t size

/* With the direction that the call requires, and what stream 0 means to it. */
#define COPIES(X)                                                                                  \
    X(Memcpy, 0, LEGACY)                                                                           \
    X(Memcpy_ptds, 0, PER_THREAD)                                                                  \
    X(MemcpyHtoD_v2, PINPOOL_COPY_TO_DEVICE, LEGACY)                                               \
    X(MemcpyHtoD_v2_ptds, PINPOOL_COPY_TO_DEVICE, PER_THREAD)                                      \
    X(MemcpyDtoH_v2, PINPOOL_COPY_TO_HOST, LEGACY)                                                 \
    X(MemcpyDtoH_v2_ptds, PINPOOL_COPY_TO_HOST, PER_THREAD)
#define ASYNC_COPIES(X)                                                                            \
    X(MemcpyAsync, 0, LEGACY)                                                                      \
    X(MemcpyAsync_ptsz, 0, PER_THREAD)                                                             \
    X(MemcpyHtoDAsync_v2, PINPOOL_COPY_TO_DEVICE, LEGACY)                                          \
    X(MemcpyHtoDAsync_v2_ptsz, PINPOOL_COPY_TO_DEVICE, PER_THREAD)                                 \
    X(MemcpyDtoHAsync_v2, PINPOOL_COPY_TO_HOST, LEGACY)                                            \
    X(MemcpyDtoHAsync_v2_ptsz, PINPOOL_COPY_TO_HOST, PER_THREAD)
/* These two lists have the parameters. */
#define OTHER_HOOKS(X)                                                                             \
    X(GetProcAddress, const char *name, void **address, int version, cuuint64_t flags)             \
    X(GetProcAddress_v2, const char *name, void **address, int version, cuuint64_t flags,          \
      CUdriverProcAddressQueryResult *found)                                                       \
    X(CtxDestroy_v2, CUcontext context)                                                            \
    X(DevicePrimaryCtxRelease, CUdevice device)                                                    \
    X(DevicePrimaryCtxRelease_v2, CUdevice device)                                                 \
    X(DevicePrimaryCtxReset, CUdevice device)                                                      \
    X(DevicePrimaryCtxReset_v2, CUdevice device)                                                   \
    X(CtxSynchronize, void)                                                                        \
    X(CtxSynchronize_v2, CUcontext context)                                                        \
    X(StreamSynchronize, CUstream stream)                                                          \
    X(StreamSynchronize_ptsz, CUstream stream)                                                     \
    X(EventSynchronize, CUevent event)                                                             \
    X(MemHostAlloc, void **host, size_t size, unsigned flags)                                      \
    X(MemAllocHost_v2, void **host, size_t size)                                                   \
    X(MemFreeHost, void *host)                                                                     \
    X(MemHostRegister_v2, void *host, size_t size, unsigned flags)                                 \
    X(MemHostUnregister, void *host)                                                               \
    X(MemHostGetFlags, unsigned *flags, void *host)                                                \
    X(MemHostGetDevicePointer_v2, CUdeviceptr *device, void *host, unsigned flags)                 \
    X(MemGetAddressRange_v2, CUdeviceptr *base, size_t *size, CUdeviceptr address)                 \
    X(PointerGetAttribute, void *value, CUpointer_attribute key, CUdeviceptr address)              \
    X(PointerGetAttributes, unsigned count, CUpointer_attribute *keys, void **values,              \
      CUdeviceptr address)
#define UNHOOKED(X)                                                                                \
    X(CtxGetCurrent, CUcontext *context)                                                           \
    X(CtxGetDevice, CUdevice *device)                                                              \
    X(CtxGetId, CUcontext context, unsigned long long *id)                                         \
    X(DevicePrimaryCtxGetState, CUdevice device, unsigned *flags, int *is_active)                  \
    X(DevicePrimaryCtxRetain, CUcontext *context, CUdevice device)                                 \
    X(CtxPushCurrent_v2, CUcontext context)                                                        \
    X(CtxPopCurrent_v2, CUcontext *context)                                                        \
    X(DeviceGetCount, int *count)                                                                  \
    X(ThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode)                                  \
    X(DriverGetVersion, int *version)                                                              \
    X(GetErrorString, CUresult error, const char **text)

#define FIELD(name, ...) CUresult (*name)(__VA_ARGS__);
#define COPY_FIELD(name, ...) FIELD(name, COPY_PARAMETERS)
#define ASYNC_COPY_FIELD(name, ...) FIELD(name, COPY_PARAMETERS, CUstream stream)

/* Set as the interposer is loaded. A call that the driver lacks gives NOT_FOUND. */
extern struct real_driver {
    COPIES(COPY_FIELD)
    ASYNC_COPIES(ASYNC_COPY_FIELD)
    OTHER_HOOKS(FIELD)
    UNHOOKED(FIELD)
} real __attribute__((visibility("hidden")));

#define DECLARE_HOOK(name, ...)                                                                    \
    __attribute__((visibility("default"))) __typeof__(*real.name) hook_##name __asm__("cu" #name);
COPIES(DECLARE_HOOK)
ASYNC_COPIES(DECLARE_HOOK)
OTHER_HOOKS(DECLARE_HOOK)

static inline void *pointer_of(CUdeviceptr address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver's type */
}

/* The device's primary context if the program keeps one alive, and otherwise NULL. */
CUcontext live_primary_context(CUdevice device);

#endif
