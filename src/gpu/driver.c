#include "gpu/driver.h"

#include "base/error.h"

#include <string.h>

enum { DRIVER_ABI = 12000, GREEN_STREAMS_ABI = 12050, COPY_BATCH_ABI = 12080 };

typedef CUresult (*lookup_function)(const char *, void **, int, cuuint64_t,
                                    CUdriverProcAddressQueryResult *);

struct driver pp_driver;
CUresult (*pp_driver_stream_contexts)(CUstream, CUcontext *, void **);
CUresult (*pp_driver_copy_batch)(CUdeviceptr *, CUdeviceptr *, size_t *, size_t,
                                 struct copy_attributes *, size_t *, size_t, size_t *, CUstream);

#define ENTRY(name)                                                                                \
    {                                                                                              \
        "cu" #name, &pp_driver.name                                                                \
    }

static const struct {
    const char *name;
    void *slot;
} entries[] = {
    ENTRY(Init),
    ENTRY(GetErrorString),
    ENTRY(DeviceGetCount),
    ENTRY(DeviceGetAttribute),
    ENTRY(DevicePrimaryCtxGetState),
    ENTRY(DevicePrimaryCtxRetain),
    ENTRY(DevicePrimaryCtxRelease),
    ENTRY(CtxGetCurrent),
    ENTRY(CtxGetDevice),
    ENTRY(CtxGetId),
    ENTRY(CtxPushCurrent),
    ENTRY(CtxPopCurrent),
    ENTRY(CtxSynchronize),
    ENTRY(ThreadExchangeStreamCaptureMode),
    ENTRY(StreamIsCapturing),
    ENTRY(StreamGetId),
    ENTRY(StreamGetCtx),
    ENTRY(StreamGetCaptureInfo),
    ENTRY(UserObjectCreate),
    ENTRY(UserObjectRelease),
    ENTRY(GraphRetainUserObject),
    ENTRY(EventCreate),
    ENTRY(EventDestroy),
    ENTRY(EventRecord),
    ENTRY(EventQuery),
    ENTRY(StreamWaitEvent),
    ENTRY(StreamQuery),
    ENTRY(StreamSynchronize),
    ENTRY(MemcpyHtoDAsync),
    ENTRY(MemcpyDtoHAsync),
    ENTRY(PointerGetAttributes),
    ENTRY(MemAddressReserve),
    ENTRY(MemAddressFree),
    ENTRY(MemCreate),
    ENTRY(MemRelease),
    ENTRY(MemMap),
    ENTRY(MemUnmap),
    ENTRY(MemSetAccess),
};

_Static_assert(ARRAY_LENGTH(entries) * sizeof(void *) == sizeof(struct driver),
               "every entry point is looked up");

enum load_state { NOT_LOADED, TRIED, LOADED, NO_DRIVER, NO_GPU, FORKED };

static struct lock load_lock = LOCK_INITIALIZER(RANK_DRIVER); /* guards writes to pp_driver */
static _Atomic(enum load_state) load_state;

static _Thread_local CUresult last_failure;

int pp_gpu_take_failure(void)
{
    CUresult result = last_failure;
    last_failure = CUDA_SUCCESS;
    return (int)result;
}

void pp_driver_report(CUresult result, const char *call)
{
    const char *text = NULL;
    last_failure = result;
    (void)pp_driver.GetErrorString(result, &text);
    pp_error_set("%s failed: %s (CUDA error %d)", call, text ? text : "unknown error", (int)result);
}

pinpool_status pp_runtime_failure(cudaError_t error, const char *call)
{
    (void)cudaGetLastError();
    pp_error_set("%s failed: %s (CUDA error %d)", call, cudaGetErrorString(error), (int)error);
    return error == cudaErrorMemoryAllocation ? PINPOOL_ERR_NO_MEMORY : PINPOOL_ERR_CUDA;
}

/*
 * Only the lookup function comes from the runtime. Before 12.5 the runtime cannot be asked for a
 * version, and a newer libcudart of the same soname would answer with newer signatures.
 */
static cudaError_t find_lookup(lookup_function *lookup)
{
    void *address = NULL;
#if defined(PINPOOL_FIND_RUNTIME)
    cudaError_t error = pp_found_entry_point("cuGetProcAddress", &address, DRIVER_ABI);
#elif CUDART_VERSION >= 12050
    cudaError_t error = cudaGetDriverEntryPointByVersion("cuGetProcAddress", &address, DRIVER_ABI,
                                                         cudaEnableLegacyStream, NULL);
#else
    cudaError_t error =
        cudaGetDriverEntryPoint("cuGetProcAddress", &address, cudaEnableLegacyStream, NULL);
#endif
    memcpy(lookup, &address, sizeof address);
    return error == cudaSuccess && !address ? cudaErrorSymbolNotFound : error;
}

/* A driver that is merely too old is an error: another runtime in the process may be using it. */
static pinpool_status explain_missing_lookup(cudaError_t error)
{
    int version = -1;
    if (error == cudaErrorNoDevice)
        load_state = NO_GPU;
    else if (error == cudaErrorStubLibrary ||
             (cudaDriverGetVersion(&version) == cudaSuccess && version == 0))
        load_state = NO_DRIVER;
    return pp_runtime_failure(error, "loading the CUDA driver");
}

/* A driver that is older than the version asked for refuses the lookup. */
static pinpool_status load_optional(lookup_function lookup, const char *name, int version,
                                    void *slot)
{
    void *address = NULL;
    CUresult result = lookup(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);
    if (result == CUDA_SUCCESS)
        memcpy(slot, &address, sizeof address);
    else if (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_NOT_FOUND)
        return pp_runtime_failure((cudaError_t)result, "cuGetProcAddress");
    return PINPOOL_OK;
}

static pinpool_status load_entries(void)
{
    load_state = TRIED;
    lookup_function lookup;
    cudaError_t error = find_lookup(&lookup);
    if (error != cudaSuccess)
        return explain_missing_lookup(error);
    for (size_t i = 0; i < ARRAY_LENGTH(entries); i++) {
        void *address = NULL;
        CUresult result =
            lookup(entries[i].name, &address, DRIVER_ABI, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);
        if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_FOUND)
            return pp_runtime_failure((cudaError_t)result, "cuGetProcAddress");
        if (!address)
            return FAIL(PINPOOL_ERR_CUDA, "the driver lacks %s: pinpool needs CUDA 12.0 or later",
                        entries[i].name);
        memcpy(entries[i].slot, &address, sizeof address);
    }
    pinpool_status status = load_optional(lookup, "cuStreamGetCtx", GREEN_STREAMS_ABI,
                                          (void *)&pp_driver_stream_contexts);
    if (status == PINPOOL_OK)
        status = load_optional(lookup, "cuMemcpyBatchAsync", COPY_BATCH_ABI,
                               (void *)&pp_driver_copy_batch);
    if (status != PINPOOL_OK)
        return status;
    CUresult result = DRIVER(Init, 0);
    if (result == CUDA_SUCCESS)
        load_state = LOADED;
    else if (result == CUDA_ERROR_NO_DEVICE)
        load_state = NO_GPU;
    return driver_status(result, "cuInit");
}

static NOINLINE pinpool_status load_slowly(void)
{
    lock_acquire(&load_lock);
    pinpool_status status = load_state < LOADED ? load_entries() : PINPOOL_OK;
    lock_release(&load_lock);
    if (load_state == FORKED)
        return FAIL(PINPOOL_ERR_FORKED,
                    "CUDA was in use before the fork, and so cannot be used in this child; start "
                    "it with exec, or use source=pageable");
    if (load_state == NO_DRIVER || load_state == NO_GPU)
        return FAIL(PINPOOL_ERR_NO_DEVICE, "%s; the option source=pageable works without one",
                    load_state == NO_DRIVER ? "this host has no NVIDIA driver"
                                            : "no GPU is visible (see CUDA_VISIBLE_DEVICES)");
    return status;
}

/* Another thread may have been inside the driver, whose locks are then held for good. */
void pp_gpu_enter_child(void)
{
    pp_lock_init(&load_lock, RANK_DRIVER);
    if (load_state == LOADED || load_state == TRIED)
        load_state = FORKED;
}

pinpool_status pp_gpu_load(void)
{
    return LIKELY(load_state == LOADED) ? PINPOOL_OK : load_slowly();
}

pinpool_status pp_driver_enter(struct driver_scope *scope, CUcontext context)
{
    *scope = (struct driver_scope){.outer_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    pinpool_status status = CHECKED(ThreadExchangeStreamCaptureMode, &scope->outer_mode);
    if (status != PINPOOL_OK || !context)
        return status;
    status = CHECKED(CtxPushCurrent, context);
    if (status == PINPOOL_OK)
        scope->context = context;
    else
        pp_driver_leave(scope);
    return status;
}

void pp_driver_leave(struct driver_scope *scope)
{
    if (scope->context)
        (void)UNDO(CtxPopCurrent, &scope->context);
    (void)UNDO(ThreadExchangeStreamCaptureMode, &scope->outer_mode);
}

bool pp_driver_is_unloaded(void)
{
    CUcontext current;
    return DRIVER(CtxGetCurrent, &current) == CUDA_ERROR_DEINITIALIZED;
}
