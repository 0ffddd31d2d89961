/* Devices, their contexts, and each thread's current one. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_PUSHED = 16 };

static struct CUctx_st devices[MAX_DEVICES];
static uint64_t last_context_id;
static _Thread_local CUcontext stack[MAX_PUSHED];
static _Thread_local size_t depth;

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

CUcontext sim_device(int ordinal)
{
    if (ordinal < 0 || ordinal >= sim_device_count())
        return NULL;
    devices[ordinal].ordinal = ordinal;
    return &devices[ordinal];
}

CUcontext sim_current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

static void activate(CUcontext context)
{
    if (context->id)
        return;
    context->id = ++last_context_id;
    context->legacy = sim_queue_open(context, false);
}

static int deactivate(CUcontext context)
{
    sim_await_device(context);
    sim_queues_close_all(context);
    sim_free_all(context);
    sim_events_end_all(context);
    context->id = 0;
    context->sticky_error = 0;
    context->held_by_runtime = false;
    return 0;
}

static int set_device(int ordinal)
{
    CUcontext context = sim_device(ordinal);
    if (!context)
        return cudaErrorInvalidDevice;
    activate(context);
    context->held_by_runtime = true;
    depth += depth == 0;
    stack[depth - 1] = context;
    return 0;
}

static int current_ordinal(void)
{
    return depth ? sim_current()->ordinal : 0;
}

void sim_bind_context(void)
{
    set_device(current_ordinal());
}

int sim_retain(int ordinal, CUcontext *context)
{
    *context = sim_device(ordinal);
    if (!*context)
        return cudaErrorInvalidDevice;
    activate(*context);
    (*context)->references++;
    return 0;
}

int sim_release(int ordinal)
{
    CUcontext context = sim_device(ordinal);
    if (!context || context->references == 0)
        sim_crash("a context was released more often than it was retained");
    return --context->references == 0 && !context->held_by_runtime ? deactivate(context) : 0;
}

int sim_push(CUcontext context)
{
    if (!context || depth == MAX_PUSHED)
        return cudaErrorInvalidValue;
    stack[depth++] = context;
    return 0;
}

int sim_pop(CUcontext *context)
{
    if (depth == 0)
        return cudaErrorDeviceUninitialized;
    *context = stack[--depth];
    return 0;
}

int sim_synchronize_device(void)
{
    if (!sim_current())
        return cudaErrorDeviceUninitialized;
    int error = sim_check_no_capture(sim_current(), false);
    if (!error)
        sim_await_device(sim_current());
    return error ? error : sim_current()->sticky_error;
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
    if (attribute == CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)
        return ASSIGN(value, !sim_lacks("register"));
    if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
        return ASSIGN(value, !sim_lacks("vmm"));
    if (attribute == HOST_NUMA_ID && !sim_lacks("host_numa"))
        return ASSIGN(value, node_of(ordinal));
    return cudaErrorInvalidValue;
}

static int describe(struct cudaDeviceProp *properties, int ordinal)
{
    if (!sim_device(ordinal))
        return cudaErrorInvalidDevice;
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = sim_device_memory(),
        .canMapHostMemory = 1,
        .unifiedAddressing = 1,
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

cudaError_t cudaGetDevice(int *device)
{
    return UNBOUND_CALL(ASSIGN(device, current_ordinal()));
}

cudaError_t cudaSetDevice(int device)
{
    return UNBOUND_CALL(set_device(device));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    return UNBOUND_CALL(describe(prop, device));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    return UNBOUND_CALL(sim_attribute(value, (int)attr, device));
}

cudaError_t cudaDeviceSynchronize(void)
{
    return RUNTIME_CALL(sim_synchronize_device());
}

/* Ending a context took 64 ms on an H100. */
cudaError_t cudaDeviceReset(void)
{
    cudaError_t error = UNBOUND_CALL(deactivate(sim_device(current_ordinal())));
    nanosleep(&(struct timespec){.tv_nsec = 30000000}, NULL);
    return error;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    return (cudaError_t)ASSIGN(driverVersion, CUDART_VERSION);
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion)
{
    return (cudaError_t)ASSIGN(runtimeVersion, CUDART_VERSION);
}
