/* What cudaFreeHost does, in two halves: its wait, and its release of the program's own memory. */
#include "gpu/driver.h"

#include "base/error.h"

#include <sys/mman.h>

/* False if no page could be registered. One page costs the least, and unpinning it still waits. */
static bool wait_by_unregistering(cudaError_t *error)
{
    char *page = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (page == MAP_FAILED)
        return false;
    unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    if (cudaHostRegister(page, PAGE_BYTES, flags) != cudaSuccess) {
        (void)cudaGetLastError();
        munmap(page, PAGE_BYTES);
        return false;
    }
    *error = cudaHostUnregister(page);
    /* A page that the driver still knows must keep its address. */
    if (*error == cudaSuccess || cudaHostUnregister(page) == cudaSuccess)
        munmap(page, PAGE_BYTES);
    return true;
}

static cudaError_t wait_by_freeing(void)
{
    void *host;
    cudaError_t error = cudaHostAlloc(&host, GRANULE_BYTES, cudaHostAllocPortable);
    return error != cudaSuccess ? error : cudaFreeHost(host);
}

static pinpool_status wait_for_device(const struct gpu_device *device, void *failure)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, device->context);
    if (status != PINPOOL_OK)
        return status;
    cudaError_t error;
    if (!wait_by_unregistering(&error))
        error = wait_by_freeing();
    if (error != cudaSuccess) {
        *(cudaError_t *)failure = error;
        status = pp_runtime_failure(error, "waiting for the GPU");
    }
    pp_driver_leave(&scope);
    return status;
}

/* Synchronizing a context, or recording an event for all of it, would ruin any open capture. */
int pp_gpu_wait_for_all(void)
{
    pinpool_status status = pp_gpu_load();
    if (status == PINPOOL_ERR_NO_DEVICE || status == PINPOOL_ERR_FORKED)
        return cudaSuccess;
    if (status != PINPOOL_OK)
        return cudaErrorInitializationError;
    cudaError_t failure = cudaErrorUnknown;
    if (pp_driver_visit_devices(wait_for_device, &failure) || pp_driver_is_unloaded())
        return cudaSuccess;
    return (int)failure;
}

static cudaError_t free_in_context(void *host)
{
    struct driver_scope scope;
    if (pp_driver_enter(&scope, NULL) != PINPOOL_OK)
        return cudaErrorUnknown;
    cudaError_t error = cudaFreeHost(host);
    if (error != cudaSuccess)
        (void)pp_runtime_failure(error, "cudaFreeHost, on an address from no pool,");
    pp_driver_leave(&scope);
    return error;
}

int pp_gpu_free_foreign(void *host)
{
    struct gpu_device loan;
    pinpool_status status = pp_gpu_load();
    bool loaded = status == PINPOOL_OK;
    if (loaded)
        status = pp_gpu_lend_context(NULL, &loan);
    if (status == PINPOOL_ERR_NO_DEVICE)
        return FAIL(cudaErrorInvalidValue, "%p is from no pool, and no GPU is in use", host);
    if (status != PINPOOL_OK)
        return loaded && pp_driver_is_unloaded() ? cudaErrorCudartUnloading
                                                 : cudaErrorInitializationError;
    cudaError_t error = free_in_context(host);
    pp_gpu_end_loan(&loan);
    return (int)error;
}
