/* The advice of pinpool info, on hosts that are made up. */
#include "cli/survey.h"
#undef MIB
#include "support/harness.h"

static struct survey host;

static void set_up_healthy_host(void)
{
    host = (struct survey){
        .runtime_version = 13000,
        .driver_version = 13000,
        .gpu_count = 1,
        .nodes_online = "0-1",
        .huge_pages = "madvise",
        .address_space_bytes = -1,
        .host = {.ram_bytes = 64 * GIB, .ranks = 2},
        .default_budget = 25 * GIB,
        .conf_source = "vmm",
        .conf_budget = 25 * GIB,
    };
    for (size_t i = 0; i < SOURCES; i++)
        host.sources[i] = (struct source_survey){.available = true, .to_device_rate = 40};
}

static bool advises(const char *part)
{
    survey_advise(&host);
    bool found = false;
    for (int i = 0; i < host.advice_count; i++)
        found |= strstr(host.advice[i], part) != NULL;
    set_up_healthy_host();
    return found;
}

TEST(a_healthy_host_gets_no_advice)
{
    set_up_healthy_host();
    ck_assert(!advises(""));
}

TEST(each_thing_that_is_slow_or_missing_gets_its_own)
{
    set_up_healthy_host();
    strcpy(host.huge_pages, "never");
    ck_assert(advises("Huge pages are off"));
    host.sources[VMM].available = false;
    ck_assert(advises("Set a reserve"));
    host.sources[HOSTALLOC].to_device_rate = 3;
    ck_assert(advises("only 3.0 GB/s"));
    host.sources[HOSTALLOC].numa_node = -1;
    ck_assert(advises("libnuma"));
    host.sources[HOSTALLOC].numa_node = host.gpus[0].numa_node = -1;
    ck_assert(advises("Name it with numa_node"));
    host.conf_source = "register";
    ck_assert(advises("A fork copies"));
    host.measured_bytes = MIB;
    host.sources[HOSTALLOC].to_device_rate = -1;
    ck_assert(advises("smaller --size"));
    host.conf_budget = 33 * GIB;
    ck_assert(advises("may kill it"));
    host.host.cgroup_limit_bytes = 8 * GIB;
    ck_assert(advises("may kill it"));
    host.conf_source = NULL;
    host.default_budget = 100 * MIB;
    ck_assert(advises("budget is small"));
    host.address_space_bytes = (int64_t)GIB;
    ck_assert(advises("ulimit -v"));
    host.gpu_count = 0;
    host.driver_version = 12040;
    ck_assert(advises("too old for CUDA 13"));
    host.gpu_count = host.driver_version = 0;
    ck_assert(advises("--gpus"));
}
