/* The GPUs, the kernel's settings, the limits and the budget. This makes no context. */
#include "survey.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* The text after key and any blanks, on the first line that has it, up to one of the stops. */
static void read_after(const char *path, const char *key, const char *stops, char *to, size_t size)
{
    char line[1024];
    FILE *file = fopen(path, "re");
    while (file && !*to && fgets(line, sizeof line, file)) {
        const char *at = strstr(line, key);
        if (!at)
            continue;
        at += strlen(key);
        at += strspn(at, " \t");
        (void)snprintf(to, size, "%.*s", (int)strcspn(at, stops), at);
    }
    if (file)
        (void)fclose(file);
}

static int64_t bytes_of(struct rlimit limit)
{
    return limit.rlim_cur > INT64_MAX ? -1 : (int64_t)limit.rlim_cur;
}

static void survey_kernel(struct survey *survey)
{
    read_after("/sys/devices/system/node/online", "", "\n", survey->nodes_online,
               sizeof survey->nodes_online);
    read_after("/proc/self/status", "Mems_allowed_list:", "\n", survey->nodes_allowed,
               sizeof survey->nodes_allowed);
    char enabled[4] = "";
    read_after("/proc/self/status", "THP_enabled:", "\n", enabled, sizeof enabled);
    if (strcmp(enabled, "0") == 0)
        strcpy(survey->huge_pages, "never");
    read_after("/sys/kernel/mm/transparent_hugepage/enabled", "[", "]", survey->huge_pages,
               sizeof survey->huge_pages);
    struct rlimit limit;
    survey->memlock_bytes = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 ? bytes_of(limit) : -1;
    survey->address_space_bytes = getrlimit(RLIMIT_AS, &limit) == 0 ? bytes_of(limit) : -1;
}

static void survey_gpu(struct gpu_survey *gpu, int ordinal)
{
    const enum cudaDeviceAttr host_numa_id = (enum cudaDeviceAttr)134; /* named by CUDA 12.2 */
    struct cudaDeviceProp properties;
    if (cudaGetDeviceProperties(&properties, ordinal) == cudaSuccess) {
        (void)snprintf(gpu->name, sizeof gpu->name, "%s", properties.name);
        gpu->memory_bytes = properties.totalGlobalMem;
    }
    if (cudaDeviceGetAttribute(&gpu->numa_node, host_numa_id, ordinal) != cudaSuccess)
        gpu->numa_node = -1;
}

static void survey_gpus(struct survey *survey)
{
    survey->simulated = runtime_is_simulated();
    survey->runtime_version = CUDART_VERSION;
    (void)cudaRuntimeGetVersion(&survey->runtime_version);
    (void)cudaDriverGetVersion(&survey->driver_version);
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    survey->gpu_count = error != cudaSuccess ? 0 : count < MAX_GPUS ? count : MAX_GPUS;
    if (survey->gpu_count == 0)
        (void)snprintf(survey->no_gpu_reason, MESSAGE_BYTES, "%s",
                       survey->driver_version == 0 ? "this host has no NVIDIA driver"
                                                   : cudaGetErrorString(error));
    for (int i = 0; i < survey->gpu_count; i++)
        survey_gpu(&survey->gpus[i], i);
}

static pinpool_status read_pool(const char *options, pinpool_description *description,
                                uint64_t *budget)
{
    pinpool_pool *pool;
    pinpool_stats stats = {0};
    pinpool_status status = pinpool_create(options, &pool);
    if (status != PINPOOL_OK)
        return status;
    status = pinpool_describe(pool, description, sizeof *description);
    if (status == PINPOOL_OK)
        status = pinpool_get_stats(pool, &stats, sizeof stats);
    *budget = stats.max_pinned_bytes;
    (void)pinpool_destroy(pool);
    return status;
}

/* With no trace, which would replace the file of a run that has ended, or fail beside one. */
static bool try_conf(struct survey *survey, const char *override, pinpool_description *description)
{
    char *options;
    if (asprintf(&options, "%s,%s,trace=off", survey->conf, override) < 0)
        return false;
    bool works = read_pool(options, description, &survey->conf_budget) == PINPOOL_OK;
    free(options);
    const char *message = pinpool_last_error();
    if (!works)
        (void)snprintf(survey->conf_error, MESSAGE_BYTES, "%s",
                       strncmp(message, "options: ", 9) == 0 ? message + 9 : message);
    return works;
}

/* The reserve is tried apart from the source, since pinning it just to look would take long. */
static void survey_conf(struct survey *survey)
{
    pinpool_description description;
    survey->conf = getenv("PINPOOL_CONF");
    if (survey->conf && try_conf(survey, "source=pageable,debug=off", &description) &&
        try_conf(survey, "reserve=0", &description))
        survey->conf_source = description.source;
}

enum outcome survey_host(struct survey *survey)
{
    survey_kernel(survey);
    survey_gpus(survey);
    survey_conf(survey);
    pinpool_description best;
    uint64_t budget;
    if (read_pool("source=auto", &best, &budget) == PINPOOL_OK)
        survey->auto_source = best.source;
    return check_pool(read_pool(NULL, &survey->host, &survey->default_budget));
}
