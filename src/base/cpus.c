#include "base/cpus.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && value[strspn(value, " \t")] != '\0';
}

static bool mentions(const char *variable, const char *word)
{
    const char *value = getenv(variable);
    return value && strcasestr(value, word);
}

/* The standard's variables, then GNU's and Intel's. OMP_PROC_BIND=false overrides the places. */
static bool openmp_binds(void)
{
    if (is_set("KMP_AFFINITY"))
        return !mentions("KMP_AFFINITY", "none") && !mentions("KMP_AFFINITY", "disabled");
    if (is_set("OMP_PROC_BIND"))
        return !mentions("OMP_PROC_BIND", "false");
    return is_set("OMP_PLACES") || is_set("GOMP_CPU_AFFINITY");
}

static bool find_function(const char *name, void *function)
{
    void *address = dlsym(RTLD_DEFAULT, name);
    memcpy(function, &address, sizeof address);
    if (!address)
        (void)dlerror();
    return address;
}

/* OpenMP makes its places from the affinity that the process began with, such as taskset's. */
static bool find_openmps_places(cpu_set_t *cpus)
{
    int (*count_places)(void);
    int (*count_cpus)(int place);
    void (*list_cpus)(int place, int *ids);
    if (!find_function("omp_get_num_places", &count_places) ||
        !find_function("omp_get_place_num_procs", &count_cpus) ||
        !find_function("omp_get_place_proc_ids", &list_cpus))
        return false;
    CPU_ZERO(cpus);
    for (int place = count_places() - 1; place >= 0; place--) {
        int ids[CPU_SETSIZE];
        int count = count_cpus(place);
        if (count > CPU_SETSIZE)
            return false;
        list_cpus(place, ids);
        for (int i = 0; i < count; i++)
            CPU_SET((size_t)ids[i], cpus);
    }
    return CPU_COUNT(cpus) > 0;
}

/* The kernel cuts an affinity down to the cpuset, so this sets one, reads it, and restores. */
static bool find_cpus_beyond_openmp(cpu_set_t *cpus)
{
    cpu_set_t own;
    if (!openmp_binds() || sched_getaffinity(0, sizeof own, &own) != 0)
        return false;
    if (!find_openmps_places(cpus))
        memset(cpus, 0xff, sizeof *cpus);
    CPU_OR(cpus, cpus, &own);
    bool found = sched_setaffinity(0, sizeof *cpus, cpus) == 0 &&
                 sched_getaffinity(0, sizeof *cpus, cpus) == 0;
    (void)sched_setaffinity(0, sizeof own, &own);
    return found;
}

bool pp_process_cpus(cpu_set_t *cpus)
{
    cpu_set_t mains;
    if (!find_cpus_beyond_openmp(cpus) && sched_getaffinity(0, sizeof *cpus, cpus) != 0)
        return false;
    if (sched_getaffinity(getpid(), sizeof mains, &mains) == 0)
        CPU_OR(cpus, cpus, &mains);
    return true;
}

unsigned pp_usable_cpus(void)
{
    cpu_set_t cpus;
    return pp_process_cpus(&cpus) ? (unsigned)CPU_COUNT(&cpus) : CPU_SETSIZE;
}
