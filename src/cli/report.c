#include "report.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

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
    return result->bytes ? (double)result->bytes / result->seconds[method] / 1e9 : 0;
}

static double mebibytes(uint64_t bytes)
{
    return (double)bytes / (double)MIB;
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
    printf("Pool: %" PRIu64 " blocks from %.4g MiB pinned at the peak; %" PRIu64
           " pin calls, %" PRIu64 " unpin calls, %" PRIu64 " waits at the budget.\n",
           stats->total_blocks, mebibytes(stats->peak_pinned_bytes), stats->pin_calls,
           stats->unpin_calls, stats->total_waits);
    if (!input->rereadable)
        printf("The input can be read only once, so the timed reads came from a copy in memory.\n");
    if (result->simulated)
        printf("This ran on the SIMULATED CUDA runtime: the rates say nothing about a GPU.\n");
}

/* A file's name can be any bytes. Those that are not UTF-8 become U+FFFD. */
static void print_json_string(const char *text)
{
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(utf8);
    putchar('"');
    while (*text) {
        wchar_t code;
        size_t length = mbrtowc(&code, text, strlen(text), &(mbstate_t){0});
        bool valid = length <= 4 && code <= 0x10ffff;
        if (!valid || code < ' ' || code == '"' || code == '\\')
            printf("\\u%04x", valid ? (unsigned)code : 0xfffdU);
        else
            printf("%.*s", (int)length, text);
        text += valid ? length : 1;
    }
    putchar('"');
    uselocale(before);
    if (utf8)
        freelocale(utf8);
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
    for (size_t i = 0; i < count; i++)
        printf("    \"%s\": %" PRIu64 "%s\n", fields[i].key, fields[i].value,
               i + 1 < count ? "," : "");
}

void report_as_json(const struct input *input, const struct upload_result *result)
{
    printf("{\n  \"file\": ");
    print_json_string(input->name);
    printf(",\n  \"device\": ");
    print_json_string(result->device_name);
    printf(",\n  \"simulated\": %s,\n  \"bytes\": %" PRIu64 ",\n  \"batch_bytes\": %zu,\n"
           "  \"verified\": true,\n  \"methods\": {\n",
           result->simulated ? "true" : "false", result->bytes, result->batch_size);
    for (enum method method = 0; method < METHODS; method++)
        printf("    \"%s\": {\"seconds\": %.6f, \"gb_per_s\": %.3f}%s\n", method_names[method].key,
               result->seconds[method], gigabytes_per_second(result, method),
               method + 1 < METHODS ? "," : "");
    printf("  },\n  \"stats\": {\n");
    print_json_stats(&result->stats);
    printf("  }\n}\n");
}
