/* What pinpool info finds out. A number below 0, and an empty text, mean "not known". */
#ifndef PINPOOL_CLI_SURVEY_H
#define PINPOOL_CLI_SURVEY_H

#include "cli.h"

enum { MAX_GPUS = 64, MESSAGE_BYTES = 512, MAX_ADVICE = 16 };
enum source { HOSTALLOC, SHARED, REGISTER, VMM, PAGEABLE, SOURCES };

struct gpu_survey {
    char name[256];
    uint64_t memory_bytes;
    int numa_node;
};

struct source_survey {
    const char *name;
    bool available;
    char reason[MESSAGE_BYTES]; /* why not */
    int numa_node;
    /* In GB/s. */
    double pin_rate;
    double to_device_rate;
    double from_device_rate;
};

struct survey {
    bool simulated;
    int runtime_version; /* as CUDA numbers them; 0 for no driver */
    int driver_version;
    int gpu_count;
    struct gpu_survey gpus[MAX_GPUS];
    char no_gpu_reason[MESSAGE_BYTES];

    int device; /* that the rates were taken on */
    size_t measured_bytes;
    struct source_survey sources[SOURCES];
    const char *auto_source;
    pinpool_description pythons; /* of a default pool that Python makes; no source without a GPU */

    char nodes_online[256];
    char nodes_allowed[256];
    char huge_pages[16];   /* always, madvise or never */
    int64_t memlock_bytes; /* below 0 for no limit */
    int64_t address_space_bytes;
    pinpool_description host;
    uint64_t default_budget;

    const char *conf; /* PINPOOL_CONF, or NULL */
    char conf_error[MESSAGE_BYTES];
    const char *conf_source;
    uint64_t conf_budget;

    char advice[MAX_ADVICE][MESSAGE_BYTES];
    int advice_count;
};

static inline bool cgroup_binds(const struct survey *survey)
{
    return survey->host.cgroup_limit_bytes > 0 &&
           survey->host.cgroup_limit_bytes < survey->host.ram_bytes;
}

/* survey.c. What is missing on the host is a finding, and no failure. */
enum outcome survey_host(struct survey *survey);
/* rates.c */
void survey_sources(struct survey *survey);
/* advice.c */
void survey_advise(struct survey *survey);
/* survey_report.c */
void survey_print_text(const struct survey *survey);
void survey_print_json(const struct survey *survey);

#endif
