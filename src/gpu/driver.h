/* The driver's entry points, and helpers for the files of this layer. */
#ifndef PINPOOL_GPU_DRIVER_H
#define PINPOOL_GPU_DRIVER_H

#include "base/lock.h"
#include "gpu/gpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

enum { MAX_DEVICES = 64 };

/* As CUDA 12.0 declares them: that is the version asked of the driver, whatever the headers are. */
struct driver {
    CUresult (*Init)(unsigned);
    CUresult (*GetErrorString)(CUresult, const char **);
    CUresult (*DeviceGetCount)(int *);
    CUresult (*DeviceGetAttribute)(int *, CUdevice_attribute, CUdevice);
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
    CUresult (*StreamGetCaptureInfo)(CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *,
                                     const CUgraphNode **, size_t *);
    CUresult (*UserObjectCreate)(CUuserObject *, void *, CUhostFn, unsigned, unsigned);
    CUresult (*UserObjectRelease)(CUuserObject, unsigned);
    CUresult (*GraphRetainUserObject)(CUgraph, CUuserObject, unsigned, unsigned);
    CUresult (*EventCreate)(CUevent *, unsigned);
    CUresult (*EventDestroy)(CUevent);
    CUresult (*EventRecord)(CUevent, CUstream);
    CUresult (*EventQuery)(CUevent);
    CUresult (*StreamWaitEvent)(CUstream, CUevent, unsigned);
    CUresult (*StreamQuery)(CUstream);
    CUresult (*StreamSynchronize)(CUstream);
    CUresult (*MemcpyHtoDAsync)(CUdeviceptr, const void *, size_t, CUstream);
    CUresult (*MemcpyDtoHAsync)(void *, CUdeviceptr, size_t, CUstream);
    CUresult (*PointerGetAttributes)(unsigned, CUpointer_attribute *, void **, CUdeviceptr);
    CUresult (*MemAddressReserve)(CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long);
    CUresult (*MemAddressFree)(CUdeviceptr, size_t);
    CUresult (*MemCreate)(CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *,
                          unsigned long long);
    CUresult (*MemRelease)(CUmemGenericAllocationHandle);
    CUresult (*MemMap)(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle,
                       unsigned long long);
    CUresult (*MemUnmap)(CUdeviceptr, size_t);
    CUresult (*MemSetAccess)(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t);
};

extern struct driver pp_driver;
/* CUDA 12.5's cuStreamGetCtx, which also takes a green context's stream. NULL on older drivers. */
extern CUresult (*pp_driver_stream_contexts)(CUstream, CUcontext *, void **green);

/* CUDA 12.8's CUmemcpyAttributes, which older headers lack. */
struct copy_attributes {
    enum source_order { READ_IN_STREAM_ORDER = 1, READ_DURING_CALL = 2 } source_order;
    int hints[4];
    unsigned flags;
};

/* cuMemcpyBatchAsync as CUDA 12.8 declares it. NULL on older drivers. */
extern CUresult (*pp_driver_copy_batch)(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes,
                                        size_t count, struct copy_attributes *, size_t *firsts,
                                        size_t attribute_count, size_t *failed, CUstream);

#define DRIVER(name, ...) (pp_lock_check_before_cuda_call(), pp_driver.name(__VA_ARGS__))
/* Evaluates to a pinpool_status, and sets the message on failure. */
#define CHECKED(name, ...) driver_status(DRIVER(name, __VA_ARGS__), "cu" #name)
/* Gives something back, with a second try, because nobody could act on its failure. */
#define UNDO(name, ...) (DRIVER(name, __VA_ARGS__) && DRIVER(name, __VA_ARGS__))

/* In a build with PINPOOL_FIND_RUNTIME: finds the runtime, and asks it for a driver's call. */
cudaError_t pp_found_entry_point(const char *name, void **address, unsigned version);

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

/* UNSUPPORTED, naming the source and the feature, unless every GPU has the attribute. */
pinpool_status pp_driver_require(CUdevice_attribute attribute, const char *source,
                                 const char *feature);
pinpool_status pp_driver_has_context(int ordinal, bool *has);
/*
 * Visits each primary context that exists, and the thread's own context if that is another. CUDA
 * lists no others. The latter's ordinal is GPU_ANY_DEVICE. It goes on after a failure, and gives
 * true if nothing failed.
 */
bool pp_driver_visit_contexts(pinpool_status (*visit)(const struct gpu_device *, void *),
                              void *argument);
/* The context that owns the stream's events. For a green context's stream, the primary one. */
pinpool_status pp_driver_stream_context(gpu_stream stream, gpu_context *context);
/* True in the exit handlers that run after CUDA's own. What is left then goes with the process. */
bool pp_driver_is_unloaded(void);

#endif
