/* A survey, as text and as JSON. */
#include "json.h"
#include "survey.h"
#include "text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static struct label limit_label(int64_t bytes)
{
    return bytes < 0 ? (struct label){"none"} : size_label((double)bytes);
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

static void print_gpus(const struct survey *survey)
{
    printf("pinpool %s, CUDA runtime %s, driver for CUDA %s\n\nGPUs\n", pinpool_version(),
           version_label(survey->runtime_version).text,
           or_else(version_label(survey->driver_version).text, "(none)"));
    for (int i = 0; i < survey->gpu_count; i++)
        printf("  %d: %s, %s, NUMA node %s\n", i, survey->gpus[i].name,
               size_label((double)survey->gpus[i].memory_bytes).text,
               number_label(survey->gpus[i].numa_node, 0, "unknown").text);
    if (survey->gpu_count == 0)
        printf("  none: %s\n", survey->no_gpu_reason);
}

static void print_sources(const struct survey *survey)
{
    printf("\nSources");
    if (survey->gpu_count > 0 && survey->measured_bytes > 0)
        printf(", in GB/s, on GPU %d with %s", survey->device,
               size_label((double)survey->measured_bytes).text);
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
    if (survey->pythons.source)
        printf("  The default is hostalloc in C. In Python it is %s, since %s.\n",
               survey->pythons.source, survey->pythons.source_reason);
    if (survey->simulated)
        puts("  " SIMULATED_WARNING);
}

static void print_host(const struct survey *survey)
{
    const pinpool_description *host = &survey->host;
    printf("\nHost\n  RAM             %s\n", size_label((double)host->ram_bytes).text);
    printf("  cgroup limit    %s\n", limit_label(cgroup_limit(survey)).text);
    printf("  ulimit -v       %s\n", limit_label(survey->address_space_bytes).text);
    printf("  ulimit -l       %s\n", limit_label(survey->memlock_bytes).text);
    const char *nodes = or_else(survey->nodes_online, "0"); /* a kernel without NUMA has one */
    if (strpbrk(nodes, ",-"))
        printf("  NUMA nodes      2 or more, numbered %s; this process may use %s\n", nodes,
               or_else(survey->nodes_allowed, "any"));
    else
        printf("  NUMA nodes      1, numbered %s\n", nodes);
    printf("  huge pages      %s\n", or_else(survey->huge_pages, "unknown"));
    printf("  default budget  %s: 80%% of %s", size_label((double)survey->default_budget).text,
           cgroup_binds(survey) ? "the cgroup's limit" : "RAM");
    if (host->ranks_from)
        printf(", over %" PRIu64 " ranks (%s)", host->ranks, host->ranks_from);
    printf("; live blocks may exceed it\n  PINPOOL_CONF    ");
    if (survey->conf_source)
        printf("gives source %s and a budget of %s\n", survey->conf_source,
               size_label((double)survey->conf_budget).text);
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

static void emit_gpus(const struct survey *survey)
{
    emit_string("cuda_runtime_version", version_label(survey->runtime_version).text);
    emit_string("cuda_driver_version", or_else(version_label(survey->driver_version).text, NULL));
    emit_open("gpus", '[');
    for (int i = 0; i < survey->gpu_count; i++) {
        emit_open(NULL, '{');
        emit_string("name", survey->gpus[i].name);
        emit_count("memory_bytes", survey->gpus[i].memory_bytes);
        emit_known_count("numa_node", survey->gpus[i].numa_node);
        emit_close('}');
    }
    emit_close(']');
    emit_string("no_gpu_reason", or_else(survey->no_gpu_reason, NULL));
}

static void emit_sources(const struct survey *survey)
{
    emit_known_count("device", survey->gpu_count > 0 ? survey->device : -1);
    emit_known_count("measured_bytes",
                     survey->measured_bytes ? (int64_t)survey->measured_bytes : -1);
    emit_open("sources", '{');
    for (const struct source_survey *source = survey->sources; source < survey->sources + SOURCES;
         source++) {
        emit_open(source->name, '{');
        emit_bool("available", source->available);
        emit_string("reason", or_else(source->reason, NULL));
        emit_known_count("numa_node", source->numa_node);
        emit_known_real("pin_gb_per_s", source->pin_rate, 3);
        emit_known_real("to_device_gb_per_s", source->to_device_rate, 3);
        emit_known_real("from_device_gb_per_s", source->from_device_rate, 3);
        emit_close('}');
    }
    emit_close('}');
    emit_string("auto_source", survey->auto_source);
    emit_string("python_source", survey->pythons.source);
    emit_string("python_source_reason", survey->pythons.source_reason);
}

static void emit_host(const struct survey *survey)
{
    emit_open("host", '{');
    emit_count("ram_bytes", survey->host.ram_bytes);
    emit_known_count("cgroup_limit_bytes", cgroup_limit(survey));
    emit_known_count("address_space_limit_bytes", survey->address_space_bytes);
    emit_known_count("memlock_limit_bytes", survey->memlock_bytes);
    emit_string("numa_nodes_online", or_else(survey->nodes_online, NULL));
    emit_string("numa_nodes_allowed", or_else(survey->nodes_allowed, NULL));
    emit_string("huge_pages", or_else(survey->huge_pages, NULL));
    emit_close('}');
    emit_open("default_budget", '{');
    emit_count("max_pinned_bytes", survey->default_budget);
    emit_string("share_of", cgroup_binds(survey) ? "cgroup_limit" : "ram");
    emit_count("ranks", survey->host.ranks);
    emit_string("ranks_from", survey->host.ranks_from);
    emit_close('}');
    emit_open("pinpool_conf", '{');
    emit_string("text", survey->conf);
    emit_string("error", or_else(survey->conf_error, NULL));
    emit_string("source", survey->conf_source);
    emit_known_count("max_pinned_bytes", survey->conf_source ? (int64_t)survey->conf_budget : -1);
    emit_close('}');
}

void survey_print_json(const struct survey *survey)
{
    emit_open(NULL, '{');
    emit_string("version", pinpool_version());
    emit_bool("simulated", survey->simulated);
    emit_gpus(survey);
    emit_sources(survey);
    emit_host(survey);
    emit_open("advice", '[');
    for (int i = 0; i < survey->advice_count; i++)
        emit_string(NULL, survey->advice[i]);
    emit_close(']');
    emit_close('}');
}
