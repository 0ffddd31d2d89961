/* The driver's copies, and its calls on pinned memory. */
#include "internal.h"

static CUresult copy(const char *name, CUdeviceptr to, CUdeviceptr from, size_t size,
                     enum cudaMemcpyKind kind, CUstream stream, bool waits)
{
    return DRIVER_CALL(name, (waits ? sim_copy_and_wait : sim_copy)(
                                 pointer_of(to), pointer_of(from), size, kind, stream));
}

/* A copy's four variants: it waits or not, and stream 0 is the legacy stream or the thread's. */
#define COPY(function, name, kind)                                                                 \
    static CUresult function(CUdeviceptr to, CUdeviceptr from, size_t size)                        \
    {                                                                                              \
        return copy(name, to, from, size, kind, CU_STREAM_LEGACY, true);                           \
    }                                                                                              \
    static CUresult function##_own(CUdeviceptr to, CUdeviceptr from, size_t size)                  \
    {                                                                                              \
        return copy(name, to, from, size, kind, CU_STREAM_PER_THREAD, true);                       \
    }                                                                                              \
    static CUresult function##_async(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream on)   \
    {                                                                                              \
        return copy(name "Async", to, from, size, kind, on, false);                                \
    }                                                                                              \
    static CUresult function##_async_own(CUdeviceptr to, CUdeviceptr from, size_t size,            \
                                         CUstream on)                                              \
    {                                                                                              \
        return function##_async(to, from, size, on ? on : CU_STREAM_PER_THREAD);                   \
    }

COPY(copy_any, "cuMemcpy", cudaMemcpyDefault)
COPY(copy_up, "cuMemcpyHtoD", cudaMemcpyHostToDevice)
COPY(copy_down, "cuMemcpyDtoH", cudaMemcpyDeviceToHost)

#define IN_CONTEXT(name, work)                                                                     \
    DRIVER_CALL(name, sim_current() ? (work) : cudaErrorDeviceUninitialized)

static CUresult host_allocate(void **host, size_t size, unsigned flags)
{
    return IN_CONTEXT("cuMemHostAlloc", sim_host_allocate(host, size, flags));
}

static CUresult allocate_host(void **host, size_t size)
{
    return host_allocate(host, size, 0);
}

static CUresult host_free(void *host)
{
    return IN_CONTEXT("cuMemFreeHost", sim_host_release(host, false));
}

static CUresult host_register(void *host, size_t size, unsigned flags)
{
    return IN_CONTEXT("cuMemHostRegister", sim_host_register(host, size, flags));
}

static CUresult host_unregister(void *host)
{
    return IN_CONTEXT("cuMemHostUnregister", sim_host_release(host, true));
}

static CUresult host_flags(unsigned *flags, void *host)
{
    return IN_CONTEXT("cuMemHostGetFlags", sim_host_flags(flags, host));
}

static CUresult host_device_pointer(void **device_pointer, void *host, unsigned flags)
{
    (void)flags;
    return IN_CONTEXT("cuMemHostGetDevicePointer", sim_device_pointer(device_pointer, host));
}

static int find_range(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    struct sim_range range = sim_range_at(pointer_of(address));
    (void)ASSIGN(base, (uintptr_t)range.base);
    (void)ASSIGN(size, range.size);
    return range.base ? 0 : cudaErrorSymbolNotFound;
}

static CUresult address_range(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    return IN_CONTEXT("cuMemGetAddressRange", find_range(base, size, address));
}

#define COPIES(X)                                                                                  \
    X("cuMemcpy", "", 4000, copy_any)                                                              \
    X("cuMemcpyHtoD", "_v2", 3020, copy_up)                                                        \
    X("cuMemcpyDtoH", "_v2", 3020, copy_down)
#define ASYNC_COPIES(X)                                                                            \
    X("cuMemcpyAsync", "", 4000, copy_any_async)                                                   \
    X("cuMemcpyHtoDAsync", "_v2", 3020, copy_up_async)                                             \
    X("cuMemcpyDtoHAsync", "_v2", 3020, copy_down_async)
#define ENTRY_POINTS(X)                                                                            \
    COPIES(X)                                                                                      \
    ASYNC_COPIES(X)                                                                                \
    X("cuMemHostAlloc", "", 2020, host_allocate)                                                   \
    X("cuMemAllocHost", "_v2", 3020, allocate_host)                                                \
    X("cuMemFreeHost", "", 2000, host_free)                                                        \
    X("cuMemHostRegister", "_v2", 6050, host_register)                                             \
    X("cuMemHostUnregister", "", 4000, host_unregister)                                            \
    X("cuMemHostGetFlags", "", 2030, host_flags)                                                   \
    X("cuMemHostGetDevicePointer", "_v2", 3020, host_device_pointer)                               \
    X("cuMemGetAddressRange", "_v2", 3020, address_range)

#define PTDS_SYMBOL(name, suffix, since, function)                                                 \
    SYMBOL(name, suffix "_ptds", since, function##_own)
#define PTSZ_SYMBOL(name, suffix, since, function)                                                 \
    SYMBOL(name, suffix "_ptsz", since, function##_own)
ENTRY_POINTS(SYMBOL)
COPIES(PTDS_SYMBOL)
ASYNC_COPIES(PTSZ_SYMBOL)

const struct entry_point sim_host_calls[] = {ENTRY_POINTS(ROW){0}};

any_function sim_per_thread_twin(any_function call)
{
#define TWIN(name, suffix, since, function)                                                        \
    {(any_function)(function), (any_function)(function##_own)},
    static const any_function twins[][2] = {COPIES(TWIN) ASYNC_COPIES(TWIN)};
    for (size_t i = 0; i < sizeof twins / sizeof *twins; i++) {
        if (twins[i][0] == call)
            return twins[i][1];
    }
    return call;
}
