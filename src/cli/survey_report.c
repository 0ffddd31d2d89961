/* A survey, as text and as JSON. */
#include "json.h"
#include "survey.h"

#include <inttypes.h>
#include <stdio.h>

struct label {
    char text[32];
};

static struct label size_label(int64_t bytes)
{
    struct label label = {"none"};
    if (bytes >= (int64_t)(1024 * MIB))
        (void)snprintf(label.text, sizeof label.text, "%.1f GiB",
                       mebibytes((uint64_t)bytes) / 1024);
    else if (bytes >= (int64_t)MIB)
        (void)snprintf(label.text, sizeof label.text, "%.4g MiB", mebibytes((uint64_t)bytes));
    else if (bytes >= 0)
        (void)snprintf(label.text, sizeof label.text, "%" PRId64 " bytes", bytes);
    return label;
}

static struct label number_label(double value, int decimals, const char *unknown)
{
    struct label label;
    if (value < 0)
        (void)snprintf(label.text, sizeof label.text, "%s", unknown);
    else
        (void)snprintf(label.text, sizeof label.text, "%.*f", decimals, value);
    return label;
}

static struct label version_label(int version)
{
    struct label label = {""};
    if (version > 0)
        (void)snprintf(label.text, sizeof label.text, "%d.%d", version / 1000, version % 1000 / 10);
    return label;
}

static const char *or_else(const char *text, const char *otherwise)
{
    return text && *text ? text : otherwise;
}

static int64_t cgroup_limit(const struct survey *survey)
{
    return survey->host.cgroup_limit_bytes ? (int64_t)survey->host.cgroup_limit_bytes : -1;
}

static bool cgroup_binds(const struct survey *survey)
{
    return cgroup_limit(survey) >= 0 && survey->host.cgroup_limit_bytes < survey->host.ram_bytes;
}

static void print_gpus(const struct survey *survey)
{
    printf("pinpool %s, CUDA runtime %s, driver for CUDA %s\n\nGPUs\n", pinpool_version(),
           version_label(survey->runtime_version).text,
           or_else(version_label(survey->driver_version).text, "(none)"));
    for (int i = 0; i < survey->gpu_count; i++)
        printf("  %d: %s, %s, NUMA node %s\n", i, survey->gpus[i].name,
               size_label((int64_t)survey->gpus[i].memory_bytes).text,
               number_label(survey->gpus[i].numa_node, 0, "unknown").text);
    if (survey->gpu_count == 0)
        printf("  none: %s\n", survey->no_gpu_reason);
}

static void print_sources(const struct survey *survey)
{
    printf("\nSources");
    if (survey->gpu_count > 0 && survey->measured_bytes > 0)
        printf(", in GB/s, on GPU %d with %s", survey->device,
               size_label((int64_t)survey->measured_bytes).text);
    printf("\n  %-10s %10s %10s %10s %10s\n", "", "pin", "to GPU", "from GPU", "NUMA node");
    for (const struct source_survey *source = survey->sources; source < survey->sources + SOURCES;
         source++) {
        if (source->available)
            printf("  %-10s %10s %10s %10s %10s\n", source->name,
                   number_label(source->pin_rate, 1, "-").text,
                   number_label(source->to_device_rate, 1, "-").text,
                   number_label(source->from_device_rate, 1, "-").text,
                   number_label(source->numa_node, 0, "any").text);
        else
            printf("  %-10s not available: %s\n", source->name, source->reason);
    }
    printf("  source=auto picks %s.\n", or_else(survey->auto_source, "nothing"));
    if (survey->simulated)
        printf("  This is the SIMULATED CUDA runtime: the rates say nothing about a GPU.\n");
}

static void print_host(const struct survey *survey)
{
    const pinpool_description *host = &survey->host;
    printf("\nHost\n  RAM             %s\n", size_label((int64_t)host->ram_bytes).text);
    printf("  cgroup limit    %s\n", size_label(cgroup_limit(survey)).text);
    printf("  ulimit -v       %s\n", size_label(survey->address_space_bytes).text);
    printf("  ulimit -l       %s\n", size_label(survey->memlock_bytes).text);
    printf("  NUMA nodes      %s; this process may use %s\n",
           or_else(survey->nodes_online, "unknown"), or_else(survey->nodes_allowed, "any"));
    printf("  huge pages      %s\n", or_else(survey->huge_pages, "unknown"));
    printf("  default budget  %s: 80%% of %s", size_label((int64_t)survey->default_budget).text,
           cgroup_binds(survey) ? "the cgroup's limit" : "RAM");
    if (host->ranks_from)
        printf(", over %" PRIu64 " ranks (%s)", host->ranks, host->ranks_from);
    printf("\n  PINPOOL_CONF    ");
    if (survey->conf_source)
        printf("gives source %s and a budget of %s\n", survey->conf_source,
               size_label((int64_t)survey->conf_budget).text);
    else
        printf("%s\n", or_else(survey->conf_error, "not set"));
}

void survey_print_text(const struct survey *survey)
{
    print_gpus(survey);
    print_sources(survey);
    print_host(survey);
    if (survey->advice_count > 0)
        printf("\nAdvice\n");
    for (int i = 0; i < survey->advice_count; i++)
        printf("  - %s\n", survey->advice[i]);
}

static void json_known_count(const char *key, int64_t value)
{
    if (value < 0)
        json_null(key);
    else
        json_count(key, (uint64_t)value);
}

static void json_rate(const char *key, double rate)
{
    if (rate < 0)
        json_null(key);
    else
        json_real(key, rate, 3);
}

static void json_gpus(const struct survey *survey)
{
    json_string("cuda_runtime", version_label(survey->runtime_version).text);
    json_string("cuda_driver", or_else(version_label(survey->driver_version).text, NULL));
    json_open("gpus", '[');
    for (int i = 0; i < survey->gpu_count; i++) {
        json_open(NULL, '{');
        json_string("name", survey->gpus[i].name);
        json_count("memory_bytes", survey->gpus[i].memory_bytes);
        json_known_count("numa_node", survey->gpus[i].numa_node);
        json_close('}');
    }
    json_close(']');
    json_string("no_gpu_reason", or_else(survey->no_gpu_reason, NULL));
}

static void json_sources(const struct survey *survey)
{
    json_known_count("device", survey->gpu_count > 0 ? survey->device : -1);
    json_count("measured_bytes", survey->measured_bytes);
    json_open("sources", '{');
    for (const struct source_survey *source = survey->sources; source < survey->sources + SOURCES;
         source++) {
        json_open(source->name, '{');
        json_bool("available", source->available);
        json_string("reason", or_else(source->reason, NULL));
        json_known_count("numa_node", source->numa_node);
        json_rate("pin_gb_per_s", source->pin_rate);
        json_rate("to_device_gb_per_s", source->to_device_rate);
        json_rate("from_device_gb_per_s", source->from_device_rate);
        json_close('}');
    }
    json_close('}');
    json_string("auto_source", survey->auto_source);
}

static void json_host(const struct survey *survey)
{
    json_open("host", '{');
    json_count("ram_bytes", survey->host.ram_bytes);
    json_known_count("cgroup_limit_bytes", cgroup_limit(survey));
    json_known_count("address_space_limit_bytes", survey->address_space_bytes);
    json_known_count("memlock_limit_bytes", survey->memlock_bytes);
    json_string("numa_nodes", or_else(survey->nodes_online, NULL));
    json_string("numa_nodes_allowed", or_else(survey->nodes_allowed, NULL));
    json_string("huge_pages", or_else(survey->huge_pages, NULL));
    json_close('}');
    json_open("default_budget", '{');
    json_count("bytes", survey->default_budget);
    json_string("share_of", cgroup_binds(survey) ? "cgroup_limit" : "ram");
    json_count("ranks", survey->host.ranks);
    json_string("ranks_from", survey->host.ranks_from);
    json_close('}');
    json_open("pinpool_conf", '{');
    json_string("text", survey->conf);
    json_string("error", or_else(survey->conf_error, NULL));
    json_string("source", survey->conf_source);
    json_known_count("max_pinned_bytes", survey->conf_source ? (int64_t)survey->conf_budget : -1);
    json_close('}');
}

void survey_print_json(const struct survey *survey)
{
    json_open(NULL, '{');
    json_string("version", pinpool_version());
    json_bool("simulated", survey->simulated);
    json_gpus(survey);
    json_sources(survey);
    json_host(survey);
    json_open("advice", '[');
    for (int i = 0; i < survey->advice_count; i++)
        json_string(NULL, survey->advice[i]);
    json_close(']');
    json_close('}');
}
