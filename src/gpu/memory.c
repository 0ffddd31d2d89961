/* Pinning and unpinning. */
#include "gpu/driver.h"

#include "base/error.h"
#include "base/host.h"

/* The ways to pin. Registering takes *host, and allocating gives it. */
struct route {
    const char *pin_call;
    cudaError_t (*pin)(void **host, size_t size);
    const char *unpin_call;
    cudaError_t (*unpin)(void *host);
    /* Explains the errors that are the caller's or the driver's limits. OK for any other. */
    pinpool_status (*explain)(cudaError_t error, const void *host, size_t size);
};

static cudaError_t allocate(void **host, size_t size)
{
    return cudaHostAlloc(host, size, cudaHostAllocPortable | cudaHostAllocMapped);
}

static cudaError_t register_memory(void **host, size_t size)
{
    return cudaHostRegister(*host, size, cudaHostRegisterPortable | cudaHostRegisterMapped);
}

static cudaError_t register_read_only(void **host, size_t size)
{
    return cudaHostRegister(
        *host, size, cudaHostRegisterPortable | cudaHostRegisterMapped | cudaHostRegisterReadOnly);
}

static bool is_forbidden(cudaError_t error)
{
    return error == cudaErrorNotSupported || error == cudaErrorNotPermitted;
}

static pinpool_status explain_own(cudaError_t error, const void *host, size_t size)
{
    (void)host;
    (void)size;
    if (!is_forbidden(error))
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_UNSUPPORTED,
                "the driver does not allow cudaHostRegister (CUDA error %d), which source=register "
                "and source=shared need; use source=auto",
                (int)error);
}

static pinpool_status explain_foreign(cudaError_t error, const void *host, size_t size)
{
    if (is_forbidden(error))
        return FAIL(PINPOOL_ERR_UNSUPPORTED,
                    "the driver does not allow cudaHostRegister, or not with these flags (CUDA "
                    "error %d); copy the memory into a block instead",
                    (int)error);
    if (error == cudaErrorHostMemoryAlreadyRegistered)
        return FAIL(PINPOOL_ERR_INVALID,
                    "the %zu bytes at %p overlap memory that is pinned already", size, host);
    if (error == cudaErrorInvalidValue || error == cudaErrorOperatingSystem)
        return FAIL(PINPOOL_ERR_INVALID,
                    "the driver cannot pin the %zu bytes at %p (CUDA error %d): they may be CUDA's "
                    "own, or a file's, which Linux pins only as read-only",
                    size, host, (int)error);
    return PINPOOL_OK;
}

#define REGISTERING(pin, explain)                                                                  \
    {                                                                                              \
        "cudaHostRegister", pin, "cudaHostUnregister", cudaHostUnregister, explain                 \
    }

static const struct route allocating = {"cudaHostAlloc", allocate, "cudaFreeHost", cudaFreeHost,
                                        NULL};
static const struct route registering = REGISTERING(register_memory, explain_own);
static const struct route foreign = REGISTERING(register_memory, explain_foreign);
static const struct route foreign_read_only = REGISTERING(register_read_only, explain_foreign);

pinpool_status pp_gpu_refused_pin(size_t size)
{
    return FAIL(PINPOOL_ERR_NO_MEMORY,
                "the driver refused to pin %s more of host memory (not GPU memory): the host is "
                "short of RAM or limits pinning, as WSL does; set max_pinned below that limit%s",
                BYTES(size),
                pp_address_space_limit() == SIZE_MAX ? "" : ". Or else raise ulimit -v");
}

static pinpool_status pin_in_scope(const struct route *route, size_t size, void **host,
                                   void **device_pointer)
{
    cudaError_t error = route->pin(host, size);
    if (error == cudaErrorMemoryAllocation) {
        (void)cudaGetLastError();
        return pp_gpu_refused_pin(size);
    }
    pinpool_status status = route->explain ? route->explain(error, *host, size) : PINPOOL_OK;
    if (status != PINPOOL_OK) {
        (void)cudaGetLastError();
        return status;
    }
    if (error != cudaSuccess)
        return pp_runtime_failure(error, route->pin_call);
    error = cudaHostGetDevicePointer(device_pointer, *host, 0);
    if (error == cudaSuccess)
        return PINPOOL_OK;
    (void)route->unpin(*host);
    return pp_runtime_failure(error, "cudaHostGetDevicePointer");
}

static pinpool_status pin(const struct route *route, const struct gpu_device *device, size_t size,
                          void **host, void **device_pointer)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, device->context);
    if (status != PINPOOL_OK)
        return status;
    status = pin_in_scope(route, size, host, device_pointer);
    pp_driver_leave(&scope);
    return status;
}

static pinpool_status unpin(const struct route *route, const struct gpu_device *device, void *host)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, device->context);
    if (status != PINPOOL_OK)
        return pp_driver_is_unloaded() ? PINPOOL_OK : status;
    cudaError_t error = route->unpin(host);
    if (error != cudaSuccess)
        status = pp_runtime_failure(error, route->unpin_call);
    pp_driver_leave(&scope);
    return status;
}

pinpool_status pp_gpu_pin(const struct gpu_device *device, size_t size, void **host,
                          void **device_pointer)
{
    return pin(&allocating, device, size, host, device_pointer);
}

pinpool_status pp_gpu_unpin(const struct gpu_device *device, void *host)
{
    return unpin(&allocating, device, host);
}

pinpool_status pp_gpu_check_registering(const char *source)
{
    return pp_driver_require(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, source,
                             "cudaHostRegister");
}

bool pp_gpu_uses_registered_addresses(void)
{
    return pp_driver_require(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, "shared",
                             "use of registered memory's host addresses") == PINPOOL_OK;
}

pinpool_status pp_gpu_register(const struct gpu_device *device, void *host, size_t size,
                               void **device_pointer)
{
    return pin(&registering, device, size, &host, device_pointer);
}

pinpool_status pp_gpu_register_foreign(const struct gpu_device *device, void *host, size_t size,
                                       bool is_read_only, void **device_pointer)
{
    return pin(is_read_only ? &foreign_read_only : &foreign, device, size, &host, device_pointer);
}

pinpool_status pp_gpu_unregister(const struct gpu_device *device, void *host)
{
    return unpin(&registering, device, host);
}
