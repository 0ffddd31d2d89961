/* What to do about the things that a survey found slow or missing. */
#include "survey.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Under half of what the slowest link of a current GPU, PCIe 3 x16, carries. */
#define SLOW_COPY_RATE 5.0
#define SMALL_BUDGET (256 * MIB)

__attribute__((format(printf, 2, 3))) static void advise(struct survey *survey, const char *format,
                                                         ...)
{
    if (survey->advice_count == MAX_ADVICE)
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(survey->advice[survey->advice_count++], MESSAGE_BYTES, format, arguments);
    va_end(arguments);
}

static void advise_without_gpu(struct survey *survey)
{
    if (survey->driver_version > 0 &&
        survey->driver_version / 1000 < survey->runtime_version / 1000)
        advise(survey,
               "The driver is too old for CUDA %d. Update it, or build pinpool with an older CUDA.",
               survey->runtime_version / 1000);
    else if (survey->driver_version > 0 && getenv("CUDA_VISIBLE_DEVICES"))
        advise(survey, "CUDA_VISIBLE_DEVICES is set, and may be hiding the GPUs.");
    else if (survey->driver_version == 0)
        advise(survey, "If this host has a GPU, install NVIDIA's driver; in a container, pass the "
                       "GPU in (docker run --gpus all).");
    advise(survey,
           "Without a GPU, source=auto or source=pageable lets a program run on plain memory.");
}

static void advise_on_sources(struct survey *survey)
{
    const struct source_survey *sources = survey->sources;
    if (!sources[VMM].available)
        advise(survey, "Without vmm, growth stalls other threads' CUDA calls and memory goes back "
                       "only on a trim. Set a reserve, to pin once at the start.");
    else if (!survey->conf_source || strcmp(survey->conf_source, "hostalloc") == 0)
        advise(survey, "hostalloc, the default, stalls other threads while it pins. source=vmm "
                       "does not, and gives idle memory back.");
    if (sources[REGISTER].available && strcmp(survey->huge_pages, "never") == 0)
        advise(survey, "Huge pages are off, so source=register pins at about half its speed. Write "
                       "madvise to /sys/kernel/mm/transparent_hugepage/enabled.");
    if (survey->conf_source && strcmp(survey->conf_source, "register") == 0)
        advise(survey, "A fork copies all of source=register's memory. source=shared pins as "
                       "fast, and costs a fork nothing.");
    double rate = sources[HOSTALLOC].to_device_rate;
    if (!survey->simulated && rate > 0 && rate < SLOW_COPY_RATE)
        advise(survey,
               "Pinned copies reach only %.1f GB/s. Look for another user of the GPU, or a narrow "
               "link (nvidia-smi -q).",
               rate);
    if (survey->measured_bytes > 0 && sources[HOSTALLOC].available && rate < 0)
        advise(survey, "No copy could be measured. The GPU may be full; try a smaller --size.");
    int node = survey->gpus[survey->device].numa_node;
    if (strpbrk(survey->nodes_online, ",-") && sources[HOSTALLOC].available &&
        sources[HOSTALLOC].numa_node < 0)
        advise(
            survey,
            node < 0
                ? "The driver does not say which NUMA node the GPU is on. Name it with numa_node."
                : "hostalloc, shared and register are not placed on the GPU's NUMA node. That "
                  "needs a "
                  "build with libnuma, a process that may use the node and has no policy of its "
                  "own, and in a container CAP_SYS_NICE.");
}

void survey_advise(struct survey *survey)
{
    if (*survey->conf_error)
        advise(survey, "The default pool cannot be made until PINPOOL_CONF is mended.");
    if (survey->gpu_count == 0)
        advise_without_gpu(survey);
    else
        advise_on_sources(survey);
    uint64_t memory =
        cgroup_binds(survey) ? survey->host.cgroup_limit_bytes : survey->host.ram_bytes;
    if (survey->conf_budget > memory / survey->host.ranks)
        advise(survey, "PINPOOL_CONF's max_pinned is more than this process's share of memory, so "
                       "the kernel may kill it before the budget is reached.");
    if (!survey->conf_source && survey->default_budget < SMALL_BUDGET)
        advise(survey, "The default budget is small. Give the job more memory, or set max_pinned.");
    if (survey->address_space_bytes >= 0)
        advise(survey,
               "CUDA and source=vmm reserve far more address space than they use. Lift ulimit -v.");
}
