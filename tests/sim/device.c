/* The simulated machine: its devices, and its driver's version. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An H100's, so that frameworks find code that was built for it. */
enum { CAPABILITY_MAJOR = 9, MULTIPROCESSORS = 132, WARP = 32, BLOCK_THREADS = 1024 };

int sim_device_count(void)
{
    static int count = -1;
    if (count < 0) {
        size_t asked = sim_setting("PINPOOL_SIM_DEVICES", 2);
        count = asked < MAX_DEVICES ? (int)asked : MAX_DEVICES;
    }
    return count;
}

size_t sim_device_memory(void)
{
    return sim_setting("PINPOOL_SIM_DEVICE_MIB", 4096) << 20;
}

int sim_driver_version(void)
{
#if CUDART_VERSION > 13000
    return (int)sim_setting("PINPOOL_SIM_DRIVER", CUDART_VERSION);
#else
    return (int)sim_setting("PINPOOL_SIM_DRIVER", 13000);
#endif
}

bool sim_lacks(const char *feature)
{
    const char *text = getenv("PINPOOL_SIM_LACKS");
    return (text && strstr(text, feature)) ||
           (strcmp(feature, "host_numa") == 0 && sim_driver_version() < 12020);
}

static int node_of(int ordinal)
{
    const char *list = getenv("PINPOOL_SIM_NODES");
    for (int i = 0; list && i < ordinal; i++)
        list = strchr(list + 1, ',');
    return list ? (int)strtol(list + (*list == ','), NULL, 10) : 0;
}

int sim_attribute(int *value, int attribute, int ordinal)
{
    enum { HOST_NUMA_ID = 134 };
    if (!sim_device(ordinal))
        return cudaErrorInvalidDevice;
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
        return ASSIGN(value, !sim_lacks("register"));
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
        return ASSIGN(value, !sim_lacks("host_pointers"));
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        return ASSIGN(value, !sim_lacks("vmm"));
    case HOST_NUMA_ID:
        return sim_lacks("host_numa") ? cudaErrorInvalidValue : ASSIGN(value, node_of(ordinal));
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return ASSIGN(value, CAPABILITY_MAJOR);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return ASSIGN(value, MULTIPROCESSORS);
    default: /* an absent feature, or a figure that only kernels need */
        return ASSIGN(value, 0);
    }
}

/* Frameworks divide by these figures on their way to a launch. */
static int describe(struct cudaDeviceProp *properties, int ordinal)
{
    if (!sim_device(ordinal))
        return cudaErrorInvalidDevice;
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = sim_device_memory(),
        .canMapHostMemory = 1,
        .unifiedAddressing = 1,
        .major = CAPABILITY_MAJOR,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = WARP,
        .maxThreadsPerBlock = BLOCK_THREADS,
        .maxThreadsPerMultiProcessor = 2 * BLOCK_THREADS,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {BLOCK_THREADS, BLOCK_THREADS, 64},
        .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
        .sharedMemPerBlock = 48 << 10,
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
    };
    (void)snprintf(properties->name, sizeof properties->name, "Simulated device %d", ordinal);
    return 0;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    if (count)
        *count = 0;
    return UNBOUND_CALL(ASSIGN(count, sim_device_count()));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    return UNBOUND_CALL(describe(prop, device));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    return UNBOUND_CALL(sim_attribute(value, (int)attr, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice)
{
    return UNBOUND_CALL(sim_device(device) && sim_device(peerDevice) ? ASSIGN(canAccessPeer, 0)
                                                                     : cudaErrorInvalidDevice);
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    return (cudaError_t)ASSIGN(driverVersion, sim_driver_version());
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion)
{
    return (cudaError_t)ASSIGN(runtimeVersion, CUDART_VERSION);
}
