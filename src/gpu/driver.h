/* The driver's entry points, and helpers for the files of this layer. */
#ifndef PINPOOL_GPU_DRIVER_H
#define PINPOOL_GPU_DRIVER_H

#include "base/lock.h"
#include "gpu/gpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

/* As CUDA 12.0 declares them: that is the version asked of the driver, whatever the headers are. */
struct driver {
    CUresult (*Init)(unsigned);
    CUresult (*GetErrorString)(CUresult, const char **);
    CUresult (*DeviceGetCount)(int *);
    CUresult (*DevicePrimaryCtxGetState)(CUdevice, unsigned *, int *);
    CUresult (*DevicePrimaryCtxRetain)(CUcontext *, CUdevice);
    CUresult (*DevicePrimaryCtxRelease)(CUdevice);
    CUresult (*CtxGetCurrent)(CUcontext *);
    CUresult (*CtxGetDevice)(CUdevice *);
    CUresult (*CtxGetId)(CUcontext, unsigned long long *);
    CUresult (*CtxPushCurrent)(CUcontext);
    CUresult (*CtxPopCurrent)(CUcontext *);
    CUresult (*CtxSynchronize)(void);
    CUresult (*ThreadExchangeStreamCaptureMode)(CUstreamCaptureMode *);
    CUresult (*StreamIsCapturing)(CUstream, CUstreamCaptureStatus *);
    CUresult (*StreamGetId)(CUstream, unsigned long long *);
    CUresult (*StreamGetCtx)(CUstream, CUcontext *);
    CUresult (*EventCreate)(CUevent *, unsigned);
    CUresult (*EventDestroy)(CUevent);
    CUresult (*EventRecord)(CUevent, CUstream);
    CUresult (*EventQuery)(CUevent);
};

extern struct driver pp_driver;

#define DRIVER(name, ...) (pp_lock_check_before_cuda_call(), pp_driver.name(__VA_ARGS__))
/* Evaluates to a pinpool_status, and sets the message on failure. */
#define CHECKED(name, ...) driver_status(DRIVER(name, __VA_ARGS__), "cu" #name)

void pp_driver_report(CUresult result, const char *call);
/* Also clears the error from cudaGetLastError. */
pinpool_status pp_runtime_failure(cudaError_t error, const char *call);

static inline pinpool_status driver_status(CUresult result, const char *call)
{
    if (LIKELY(result == CUDA_SUCCESS))
        return PINPOOL_OK;
    pp_driver_report(result, call);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? PINPOOL_ERR_NO_MEMORY : PINPOOL_ERR_CUDA;
}

/* Relaxed capture mode, and a context unless that is NULL, for the calls between these two. */
struct driver_scope {
    CUstreamCaptureMode outer_mode;
    CUcontext context;
};

pinpool_status pp_driver_enter(struct driver_scope *scope, CUcontext context);
void pp_driver_leave(struct driver_scope *scope);

bool pp_driver_has_context(int ordinal);

#endif
