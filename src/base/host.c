#include "base/host.h"

#include "base/cgroup.h"
#include "base/cpus.h"
#include "base/util.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { MAX_COUNT = 1 << 20 };

/* Reads a count and moves *text past it. Gives 0 if there is none. */
static unsigned read_count(const char **text)
{
    if (!isdigit((unsigned char)**text))
        return 0;
    char *end;
    unsigned long count = strtoul(*text, &end, 10);
    *text = end;
    return count <= MAX_COUNT ? (unsigned)count : 0;
}

static unsigned count_from_environment(const char *name)
{
    const char *text = getenv(name);
    if (!text)
        return 0;
    unsigned count = read_count(&text);
    return *text == '\0' ? count : 0;
}

/* Slurm lists each node's tasks in order: "4(x2),3" is two nodes of four, then one of three. */
static unsigned count_from_list(const char *name)
{
    const char *text = getenv(name);
    unsigned node = count_from_environment("SLURM_NODEID");
    while (text) {
        unsigned tasks = read_count(&text);
        unsigned nodes = 1;
        if (strncmp(text, "(x", 2) == 0) {
            text += 2;
            nodes = read_count(&text);
        }
        if (node < nodes)
            return tasks;
        node -= nodes;
        text = strchr(text, ',');
        if (text)
            text++;
    }
    return 0;
}

/*
 * Only srun starts one process for each task. A batch script, and salloc's shell, are one process
 * whatever the job's counts say. They have no step, or one whose id is among the highest 16.
 */
static unsigned count_from_slurm(const char *name)
{
    const char *step = getenv("SLURM_STEP_ID");
    step = step ? step : getenv("SLURM_STEPID");
    bool is_in_step = step ? isdigit((unsigned char)*step) && strtoul(step, NULL, 10) < 0xfffffff0
                           : getenv("SLURM_STEP_TASKS_PER_NODE") != NULL;
    return is_in_step ? count_from_list(name) : 0;
}

/* The innermost launcher comes first: torchrun is often one Slurm task. */
static void find_ranks(struct host_facts *facts)
{
    static const struct {
        const char *variable;
        unsigned (*read)(const char *variable);
    } launchers[] = {
        {"LOCAL_WORLD_SIZE", count_from_environment},
        {"OMPI_COMM_WORLD_LOCAL_SIZE", count_from_environment},
        {"MPI_LOCALNRANKS", count_from_environment},
        {"SLURM_STEP_TASKS_PER_NODE", count_from_slurm},
        {"SLURM_NTASKS_PER_NODE", count_from_slurm},
        {"SLURM_TASKS_PER_NODE", count_from_slurm},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(launchers) && !facts->ranks_from; i++) {
        unsigned ranks = launchers[i].read(launchers[i].variable);
        facts->ranks = ranks ? ranks : 1;
        facts->ranks_from = ranks ? launchers[i].variable : NULL;
    }
}

size_t pp_address_space_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur
                                                                                : SIZE_MAX;
}

bool pp_forks_keep_private_pins(void)
{
    struct utsname kernel;
    if (uname(&kernel) != 0)
        return false;
    char *end;
    long major = strtol(kernel.release, &end, 10);
    long minor = *end == '.' ? strtol(end + 1, NULL, 10) : 0;
    return major > 5 || (major == 5 && minor >= 12);
}

struct host_facts pp_host_facts(const char *root)
{
    struct host_facts facts = {
        .root = root,
        .page_size = (size_t)sysconf(_SC_PAGESIZE),
        .ram = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE),
        .cgroup_limit = pp_cgroup_memory_limit(root),
        .cpus = pp_usable_cpus(),
        .cpu_quota = pp_cgroup_cpu_limit(root),
        .numa = pp_numa_facts(root),
    };
    facts.memory = min_size(facts.ram, facts.cgroup_limit);
    facts.margin = max_size(round_up(facts.memory / 20, MIB), 256 * MIB);
    find_ranks(&facts);
    return facts;
}
