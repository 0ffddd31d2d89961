/* Contexts: each device's primary one, those that a program creates, and each thread's stack. */
#include "internal.h"

#include <stdlib.h>
#include <time.h>

enum { MAX_PUSHED = 16 };

static struct CUctx_st primaries[MAX_DEVICES];
static CUcontext created; /* the destroyed ones stay, so that a use is noticed */
static uint64_t last_id;
static _Thread_local CUcontext stack[MAX_PUSHED];
static _Thread_local size_t depth;

CUcontext sim_device(int ordinal)
{
    if (ordinal < 0 || ordinal >= sim_device_count())
        return NULL;
    primaries[ordinal].ordinal = ordinal;
    return &primaries[ordinal];
}

CUcontext sim_current_handle(void)
{
    return depth ? stack[depth - 1] : NULL;
}

CUcontext sim_regular(CUcontext context)
{
    return context && context->is_green ? sim_device(context->ordinal) : context;
}

CUcontext sim_current(void)
{
    return sim_regular(sim_current_handle());
}

static bool is_primary(CUcontext context)
{
    return context == sim_device(context->ordinal);
}

/* A primary context's handle lasts through a reset. The header leaves any other's undefined. */
static void check_handle(CUcontext context)
{
    if (!context->id && !is_primary(context))
        sim_crash("a destroyed context was used");
}

static void activate(CUcontext context)
{
    if (context->id)
        return;
    context->id = ++last_id;
    context->legacy = sim_queue_open(sim_regular(context), false);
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

int sim_set_current(CUcontext context)
{
    if (!context) {
        depth -= depth > 0;
        return 0;
    }
    check_handle(context);
    depth += depth == 0;
    stack[depth - 1] = context;
    return 0;
}

static int set_device(int ordinal)
{
    CUcontext context = sim_device(ordinal);
    if (!context)
        return cudaErrorInvalidDevice;
    activate(context);
    context->held_by_runtime = true;
    return sim_set_current(context);
}

static int current_ordinal(void)
{
    return depth ? sim_current()->ordinal : 0;
}

void sim_bind_context(void)
{
    if (!depth || is_primary(sim_current_handle()))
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

int sim_reset(int ordinal)
{
    return sim_device(ordinal) ? deactivate(sim_device(ordinal)) : cudaErrorInvalidDevice;
}

int sim_push(CUcontext context)
{
    if (!context || depth == MAX_PUSHED)
        return cudaErrorInvalidValue;
    check_handle(context);
    stack[depth++] = context;
    return 0;
}

int sim_pop(CUcontext *context)
{
    if (depth == 0)
        return cudaErrorDeviceUninitialized;
    depth--;
    if (context)
        *context = stack[depth];
    return 0;
}

int sim_context_create(CUcontext *context, int ordinal, bool is_green)
{
    CUcontext primary;
    if (!sim_device(ordinal))
        return cudaErrorInvalidDevice;
    if (is_green)
        sim_retain(ordinal, &primary);
    *context = sim_calloc(sizeof **context);
    **context = (struct CUctx_st){.next = created, .ordinal = ordinal, .is_green = is_green};
    created = *context;
    activate(*context);
    return is_green ? 0 : sim_push(*context);
}

int sim_context_destroy(CUcontext context)
{
    if (!context || is_primary(context))
        return cudaErrorDeviceUninitialized;
    check_handle(context);
    depth -= sim_current_handle() == context;
    if (!context->is_green)
        return deactivate(context);
    sim_queue_close(context->legacy);
    context->id = 0;
    return sim_release(context->ordinal);
}

int sim_context_id(CUcontext context, unsigned long long *id)
{
    context = context ? context : sim_current_handle();
    if (!context)
        return cudaErrorDeviceUninitialized;
    check_handle(context);
    return context->id ? ASSIGN(id, context->id) : cudaErrorContextIsDestroyed;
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

cudaError_t cudaGetDevice(int *device)
{
    return UNBOUND_CALL(ASSIGN(device, current_ordinal()));
}

cudaError_t cudaSetDevice(int device)
{
    return UNBOUND_CALL(set_device(device));
}

cudaError_t cudaDeviceSynchronize(void)
{
    return RUNTIME_CALL(sim_synchronize_device());
}

/* Ending a context took 64 ms on an H100. */
cudaError_t cudaDeviceReset(void)
{
    THROUGH_DRIVER("cuDevicePrimaryCtxReset", false, (CUdevice), current_ordinal());
    cudaError_t error = UNBOUND_CALL(sim_reset(current_ordinal()));
    nanosleep(&(struct timespec){.tv_nsec = 30000000}, NULL);
    return error;
}
