/* Finding the driver's calls by name. A variant that is newer than the one asked for is absent. */
#include "internal.h"

#include <dlfcn.h>
#include <string.h>

/* Gives the newest variant up to version: best, unless the table has a newer one. */
static const struct entry_point *newest(const struct entry_point *table, const char *name,
                                        int version, const struct entry_point *best)
{
    for (const struct entry_point *entry = table; entry->name; entry++) {
        if (entry->since <= version && (!best || entry->since > best->since) &&
            strcmp(entry->name, name) == 0)
            best = entry;
    }
    return best;
}

static const struct entry_point *find(const char *name, int version)
{
    const struct entry_point *best = newest(sim_entry_points, name, version, NULL);
    return newest(sim_stubs, name, version, newest(sim_host_calls, name, version, best));
}

static CUresult (*interposers_lookup)(const char *, any_function *, int, cuuint64_t, int *);

static void find_interposer(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void *address =
        driver && dlsym(driver, "pinpool_sim") ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
    if (address &&
        memcmp((void *)&address, &find("cuGetProcAddress", 12000)->function, sizeof address) != 0)
        memcpy((void *)&interposers_lookup, (void *)&address, sizeof address);
}

any_function sim_interposed(const char *name, bool is_per_thread)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    any_function call = NULL;
    pthread_once(&once, find_interposer);
    if (interposers_lookup)
        (void)interposers_lookup(name, &call, 12000,
                                 is_per_thread ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                               : CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                                 NULL);
    return call;
}

/* An absent call is a success with no address, as the header says. */
int sim_look_up(const char *name, int version, void **address, int *result)
{
    *address = NULL;
    if (version > sim_driver_version())
        return cudaErrorInvalidValue;
    const struct entry_point *entry = find(name, version);
    if (entry)
        memcpy(address, &entry->function, sizeof *address);
    if (result)
        *result = entry                              ? CU_GET_PROC_ADDRESS_SUCCESS
                  : find(name, sim_driver_version()) ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
                                                     : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus)
{
    (void)flags;
    return UNBOUND_CALL(sim_look_up(symbol, (int)cudaVersion, funcPtr, (int *)driverStatus));
}
#endif

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *driverStatus)
{
    (void)flags;
    int version = CUDART_VERSION < sim_driver_version() ? CUDART_VERSION : sim_driver_version();
    return UNBOUND_CALL(sim_look_up(symbol, version, funcPtr, (int *)driverStatus));
}
#endif
