#include "base/tick.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/auxv.h>

int (*pp_tick_clock)(clockid_t, struct timespec *) = clock_gettime;

/* The C library's wrapper is a third of the cost. */
__attribute__((constructor)) static void find_kernels_clock(void)
{
#ifdef __x86_64__
    if (!getauxval(AT_SYSINFO_EHDR)) /* as under Valgrind; dlopen would search the disk for it */
        return;
    void *vdso = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void *address = vdso ? dlsym(vdso, "__vdso_clock_gettime") : NULL;
    if (address)
        memcpy(&pp_tick_clock, &address, sizeof address);
    else
        (void)dlerror();
#endif
}
