/*
 * For the Python package, which is built with PINPOOL_FIND_RUNTIME and links to no libcudart: the
 * runtime's calls, passed on to whichever libcudart the process has or would load.
 */
#include "gpu/driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define NO_RUNTIME cudaErrorSharedObjectInitFailed

/* Each path ends with a zero, and the list with another. */
static _Atomic(const char *) paths = "libcudart.so.13\0libcudart.so.12\0";
static _Atomic(void *) runtime;

PINPOOL_API void pinpool_private_set_runtimes(const char *list);
void pinpool_private_set_runtimes(const char *list)
{
    size_t length = 0;
    while (list[length])
        length += strlen(list + length) + 1;
    char *copy = malloc(length + 1);
    if (copy)
        paths = memcpy(copy, list, length + 1);
}

static void *open_first(const char *list, int mode)
{
    void *found = NULL;
    for (; *list && !found; list += strlen(list) + 1)
        found = dlopen(list, RTLD_LAZY | mode);
    return found;
}

static void *find_runtime(void)
{
    void *found = open_first(paths, RTLD_NOLOAD);
    found = found ? found : open_first("libcudart.so.13\0libcudart.so.12\0", RTLD_NOLOAD);
    return found ? found : open_first(paths, 0);
}

static bool look_up(const char *name, void *function)
{
    void *address = runtime ? dlsym(runtime, name) : NULL;
    memcpy(function, &address, sizeof address);
    return address;
}

/* With a driver, a runtime that is linked statically may have work in flight. */
cudaError_t pp_found_entry_point(const char *name, void **address, unsigned version)
{
    cudaError_t (*by_version)(const char *, void **, unsigned, unsigned long long, void *);
    cudaError_t (*before_12_5)(const char *, void **, unsigned long long, void *);
    if (!runtime)
        runtime = find_runtime();
    if (look_up("cudaGetDriverEntryPointByVersion", (void *)&by_version))
        return by_version(name, address, version, cudaEnableLegacyStream, NULL);
    if (look_up("cudaGetDriverEntryPoint", (void *)&before_12_5))
        return before_12_5(name, address, cudaEnableLegacyStream, NULL);
    return dlopen("libcuda.so.1", RTLD_LAZY) ? NO_RUNTIME : cudaErrorStubLibrary;
}

/* None of these is on a fast path, so each call looks its function up. */
#define PASS_ON(name, parameters, arguments)                                                       \
    cudaError_t name parameters                                                                    \
    {                                                                                              \
        __typeof__(&(name)) call;                                                                  \
        return look_up(#name, (void *)&call) ? call arguments : NO_RUNTIME;                        \
    }

PASS_ON(cudaDriverGetVersion, (int *driverVersion), (driverVersion))
PASS_ON(cudaFreeHost, (void *ptr), (ptr))
PASS_ON(cudaGetDevice, (int *device), (device))
PASS_ON(cudaGetLastError, (void), ())
PASS_ON(cudaHostAlloc, (void **pHost, size_t size, unsigned flags), (pHost, size, flags))
PASS_ON(cudaHostGetDevicePointer, (void **pDevice, void *pHost, unsigned flags),
        (pDevice, pHost, flags))
PASS_ON(cudaHostRegister, (void *ptr, size_t size, unsigned flags), (ptr, size, flags))
PASS_ON(cudaHostUnregister, (void *ptr), (ptr))

/* The struct is longer in CUDA 13. */
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    __typeof__(&cudaPointerGetAttributes) call;
    struct cudaPointerAttributes roomy[8] = {0};
    cudaError_t error =
        look_up("cudaPointerGetAttributes", (void *)&call) ? call(roomy, ptr) : NO_RUNTIME;
    *attributes = roomy[0];
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    __typeof__(&cudaGetErrorString) call;
    if (look_up("cudaGetErrorString", (void *)&call))
        return call(error);
    const char *named = getenv("PINPOOL_CUDART");
    if (named && *named)
        return "PINPOOL_CUDART names no libcudart that can be loaded; correct it, or unset it";
    return "no libcudart of CUDA 12 or 13 was found. With PyTorch or CuPy, use a build for one of "
           "those. Otherwise pip install nvidia-cuda-runtime (or nvidia-cuda-runtime-cu12), or "
           "name the file in PINPOOL_CUDART";
}
