#include "base/cpus.h"
#include "base/thread.h"
#include "support/fixtures.h"

#include <stdlib.h>

static const struct {
    bool binds;
    const char *variables[5];
} settings[] = {
    {false, {NULL}},
    {false, {"OMP_NUM_THREADS", "1", "OMP_PROC_BIND", ""}},
    {false, {"OMP_PROC_BIND", " FALSE ", "OMP_PLACES", "cores"}},
    {false, {"KMP_AFFINITY", "verbose,none"}},
    {true, {"OMP_PROC_BIND", "true"}},
    {true, {"OMP_PROC_BIND", "spread,close"}},
    {true, {"OMP_PLACES", "cores"}},
    {true, {"GOMP_CPU_AFFINITY", "0-63"}},
    {true, {"KMP_AFFINITY", "granularity=fine,compact"}},
};

static void *read_affinity(void *cpus)
{
    REQUIRE(sched_getaffinity(0, sizeof(cpu_set_t), cpus) == 0);
    return NULL;
}

TEST_EACH_WITH(TWO_CPUS, threads_leave_the_callers_processor_only_if_openmp_binds, settings)
{
    cpu_set_t all;
    cpu_set_t one;
    cpu_set_t seen;
    read_affinity(&all);
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
    clearenv();
    for (const char *const *pair = settings[_i].variables; *pair; pair += 2)
        setenv(pair[0], pair[1], 1);
    pthread_t thread;
    REQUIRE(pp_thread_start(&thread, "test", read_affinity, &seen));
    join_thread(thread);
    ck_assert_int_eq(CPU_COUNT(&seen), (int)pp_usable_cpus());
    ck_assert(settings[_i].binds ? CPU_COUNT(&seen) >= CPU_COUNT(&all) : CPU_EQUAL(&seen, &one));
    read_affinity(&seen);
    ck_assert(CPU_EQUAL(&seen, &one));
}

static void *start_from_one_processor(void *seen)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    pthread_t thread;
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0 && pp_usable_cpus() > 1);
    REQUIRE(pp_thread_start(&thread, "test", read_affinity, seen));
    return join_thread(thread);
}

TEST_WITH(TWO_CPUS, a_thread_that_is_bound_does_not_bind_those_that_it_starts)
{
    cpu_set_t all;
    cpu_set_t seen;
    clearenv();
    read_affinity(&all);
    join_thread(start_thread(start_from_one_processor, &seen));
    ck_assert(CPU_EQUAL(&seen, &all));
}
