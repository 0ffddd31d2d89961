#include "stage_report.h"

#include "json.h"
#include "text.h"

#include <inttypes.h>
#include <stdio.h>

static const struct {
    const char *label;
    const char *key;
} method_names[METHODS] = {
    [THROUGH_POOL] = {"pinpool", "pinpool"},
    [FROM_PAGEABLE] = {"pageable memory", "pageable"},
    [PIN_EACH_BATCH] = {"cudaHostAlloc per batch", "hostalloc_per_batch"},
};

static double gigabytes_per_second(const struct upload_result *result, enum method method)
{
    return result->bytes ? (double)result->bytes / result->seconds[method] / 1e9 : -1;
}

void report_as_text(const struct input *input, const struct upload_result *result)
{
    if (result->bytes == 0) {
        printf("%s is empty: nothing to copy.\n", input->name);
        return;
    }
    printf("%s: %" PRIu64 " bytes to %s, in batches of %zu bytes\n\n", input->name, result->bytes,
           result->device_name, result->batch_size);
    for (enum method method = 0; method < METHODS; method++)
        printf("  %-24s %7.2f GB/s %9.3f s\n", method_names[method].label,
               gigabytes_per_second(result, method), result->seconds[method]);
    printf("\nVerified: every byte read back from the device matches, for each method.\n");
    const pinpool_stats *stats = &result->stats;
    printf("Pool: %" PRIu64 " blocks from %s pinned at the peak, on %s; %" PRIu64
           " pin calls, %" PRIu64 " unpin calls, %" PRIu64 " waits at the budget.\n",
           stats->total_blocks, size_label((double)stats->peak_pinned_bytes).text,
           result->pool.source, stats->pin_calls, stats->unpin_calls, stats->total_waits);
    if (!input->rereadable)
        printf("The input can be read only once, so the timed reads came from a copy in memory.\n");
    if (result->simulated)
        puts(SIMULATED_WARNING);
}

#define STAT(name)                                                                                 \
    {                                                                                              \
#name, stats->name                                                                         \
    }

static void print_json_stats(const pinpool_stats *stats)
{
    const struct {
        const char *key;
        uint64_t value;
    } fields[] = {
        STAT(live_bytes),
        STAT(pending_bytes),
        STAT(held_bytes),
        STAT(cached_bytes),
        STAT(largest_free_bytes),
        STAT(pinned_bytes),
        STAT(peak_pinned_bytes),
        STAT(total_pinned_bytes),
        STAT(pin_calls),
        STAT(unpin_calls),
        STAT(max_pinned_bytes),
        STAT(reserved_bytes),
        STAT(metadata_bytes),
        STAT(live_blocks),
        STAT(total_blocks),
        STAT(waiters),
        STAT(total_waits),
        STAT(streams),
        STAT(events),
        STAT(event_queries),
        STAT(writes_after_free),
    };
    const size_t count = sizeof fields / sizeof fields[0];
    _Static_assert(sizeof fields / sizeof fields[0] == sizeof *stats / sizeof(uint64_t),
                   "every field is reported");
    emit_open("stats", '{');
    for (size_t i = 0; i < count; i++)
        emit_count(fields[i].key, fields[i].value);
    emit_close('}');
}

void report_as_json(const struct input *input, const struct upload_result *result)
{
    emit_open(NULL, '{');
    emit_string("version", pinpool_version());
    emit_bool("simulated", result->simulated);
    emit_count("device", (uint64_t)result->device);
    emit_string("device_name", result->device_name);
    emit_string("source", result->pool.source);
    emit_string("file", input->name);
    emit_count("file_bytes", result->bytes);
    emit_count("batch_bytes", result->batch_size);
    emit_bool("verified", true);
    emit_open("methods", '{');
    for (enum method method = 0; method < METHODS; method++) {
        emit_open(method_names[method].key, '{');
        emit_known_real("elapsed_seconds", result->seconds[method], 6);
        emit_known_real("to_device_gb_per_s", gigabytes_per_second(result, method), 3);
        emit_close('}');
    }
    emit_close('}');
    print_json_stats(&result->stats);
    emit_close('}');
}
