/* Finds the real driver's calls, and gives out the hooks in their place. */
#include "interpose/driver.h"

#include "interpose/counts.h"
#include "interpose/settings.h"

#include <dlfcn.h>
#include <string.h>

typedef void (*any_function)(void);

struct real_driver real;

#define HOOKED_ROW(name, ...) {"cu" #name, (void *)&real.name, (any_function)hook_##name},
#define UNHOOKED_ROW(name, ...) {"cu" #name, (void *)&real.name, NULL},

static const struct call {
    const char *name;
    void *slot;
    any_function hook;
} calls[] = {COPIES(HOOKED_ROW) ASYNC_COPIES(HOOKED_ROW) OTHER_HOOKS(HOOKED_ROW)
                 UNHOOKED(UNHOOKED_ROW)};

#define FOR_EACH_CALL(call)                                                                        \
    for (const struct call *(call) = calls; (call) < calls + sizeof calls / sizeof *calls; (call)++)

static CUresult absent(void)
{
    return CUDA_ERROR_NOT_FOUND;
}

/* A preloaded dlsym may answer with hooks of its own, which call ours. The driver's is libc's. */
__attribute__((constructor)) static void find_real_calls(void)
{
    void *driver = dlopen(REAL_DRIVER, RTLD_LAZY | RTLD_NOLOAD);
    void *address = driver ? dlsym(driver, "dlsym") : NULL;
    void *(*look_up)(void *, const char *) = dlsym;
    if (address)
        memcpy((void *)&look_up, (void *)&address, sizeof address);
    FOR_EACH_CALL(call)
    {
        address = driver ? look_up(driver, call->name) : NULL;
        memcpy(call->slot,
               address ? (void *)&address : (void *)&(any_function){(any_function)absent},
               sizeof address);
    }
    (void)dlerror();
    is_counting = is_set(REPORT_VARIABLE);
}

/* By address: the driver has chosen the version by then, and the variant for stream 0. */
static CUresult swap(CUresult result, void **address)
{
    FOR_EACH_CALL(call)
    {
        if (result == CUDA_SUCCESS && call->hook &&
            memcmp(call->slot, (void *)address, sizeof *address) == 0)
            memcpy((void *)address, (const void *)&call->hook, sizeof *address);
    }
    return result;
}

CUresult hook_GetProcAddress(const char *name, void **address, int version, cuuint64_t flags)
{
    return swap(real.GetProcAddress(name, address, version, flags), address);
}

CUresult hook_GetProcAddress_v2(const char *name, void **address, int version, cuuint64_t flags,
                                CUdriverProcAddressQueryResult *found)
{
    return swap(real.GetProcAddress_v2(name, address, version, flags, found), address);
}

CUcontext live_primary_context(CUdevice device)
{
    CUcontext context = NULL;
    unsigned flags;
    int is_active = 0;
    if (real.DevicePrimaryCtxGetState(device, &flags, &is_active) == CUDA_SUCCESS && is_active &&
        real.DevicePrimaryCtxRetain(&context, device) == CUDA_SUCCESS)
        (void)real.DevicePrimaryCtxRelease_v2(device);
    return context;
}
