/* Tries each source: whether it works here, how fast it pins, and how fast its memory is copied. */
#include "survey.h"

#include <stdio.h>
#include <string.h>

enum { REPEATS = 3 };

static double rate_since(double started, size_t bytes)
{
    return (double)bytes / (seconds_now() - started) / 1e9;
}

static double copy_rate(void *to, const void *from, size_t size)
{
    double best = -1;
    for (int i = 0; i < REPEATS; i++) {
        double started = seconds_now();
        if (cudaMemcpy(to, from, size, cudaMemcpyDefault) != cudaSuccess ||
            cudaDeviceSynchronize() != cudaSuccess)
            return -1;
        double rate = rate_since(started, size);
        best = rate > best ? rate : best;
    }
    return best;
}

/* The first pin pays for things that are done once, so a small one goes before the timed one. */
static pinpool_status try_pool(struct source_survey *source, pinpool_pool *pool, size_t size,
                               void *device)
{
    void *block;
    pinpool_status status = pinpool_alloc(pool, 1, &block);
    if (status != PINPOOL_OK)
        return status;
    (void)pinpool_free(block);
    (void)pinpool_trim(pool, 0);
    pinpool_description description;
    if (pinpool_describe(pool, &description, sizeof description) == PINPOOL_OK)
        source->numa_node = (int)description.numa_node;
    if (size == 0)
        return PINPOOL_OK;
    double started = seconds_now();
    status = pinpool_reserve(pool, size);
    if (status != PINPOOL_OK)
        return status;
    source->pin_rate = rate_since(started, size);
    status = pinpool_alloc(pool, size, &block);
    if (status == PINPOOL_OK && device) {
        source->to_device_rate = copy_rate(device, memset(block, 1, size), size);
        source->from_device_rate = copy_rate(block, device, size);
    }
    (void)pinpool_free(block);
    return status;
}

static void try_source(struct source_survey *source, size_t size, void *device)
{
    char options[64];
    pinpool_pool *pool;
    (void)snprintf(options, sizeof options, "source=%s", source->name);
    pinpool_status status = pinpool_create(options, &pool);
    if (status == PINPOOL_OK)
        status = try_pool(source, pool, size, device);
    source->available = status == PINPOOL_OK;
    if (!source->available)
        (void)snprintf(source->reason, MESSAGE_BYTES, "%s", pinpool_last_error());
    (void)pinpool_destroy(pool);
}

static void try_pythons_source(struct survey *survey)
{
    pinpool_pool *pool;
    void *block = NULL;
    if (pinpool_create("source=shared_or_hostalloc", &pool) == PINPOOL_OK &&
        pinpool_alloc(pool, 1, &block) == PINPOOL_OK)
        (void)pinpool_describe(pool, &survey->pythons, sizeof survey->pythons);
    (void)pinpool_free(block);
    (void)pinpool_destroy(pool);
}

void survey_sources(struct survey *survey)
{
    static const char *const names[SOURCES] = {"hostalloc", "shared", "register", "vmm",
                                               "pageable"};
    void *device = NULL;
    if (survey->gpu_count > 0 && cudaSetDevice(survey->device) == cudaSuccess &&
        survey->measured_bytes > 0 && cudaMalloc(&device, survey->measured_bytes) != cudaSuccess)
        device = NULL;
    for (enum source i = 0; i < SOURCES; i++) {
        survey->sources[i] = (struct source_survey){.name = names[i],
                                                    .numa_node = -1,
                                                    .pin_rate = -1,
                                                    .to_device_rate = -1,
                                                    .from_device_rate = -1};
        try_source(&survey->sources[i], survey->measured_bytes, device);
    }
    try_pythons_source(survey);
    survey->sources[PAGEABLE].pin_rate = -1; /* nothing was pinned */
    if (device)
        (void)cudaFree(device);
}
