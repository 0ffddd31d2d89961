#include "config/options.h"

#include "base/error.h"
#include "base/util.h"
#include "config/option_value.h"
#include "trace/trace.h"

#include <stdio.h>
#include <string.h>

#define SIZE_FORMS                                                                                 \
    "as bytes (4e9), a number with K, M, G or T (4G, 1.5 GiB), or a share of memory (50%)"

enum { MAX_DEFAULT_ARENAS = 16, MAX_DEFAULT_STAGE_THREADS = 8, MAX_QUOTED = 60 };

struct reading {
    struct settings *settings;
    const struct host_facts *host;
    const char *origin;
};

static bool read_max_pinned(const struct reading *reading, struct text value)
{
    size_t *size = &reading->settings->max_pinned;
    reading->settings->may_overdraw = false;
    return pp_parse_size(value, reading->host->memory, size) && *size > 0;
}

static bool read_reserve(const struct reading *reading, struct text value)
{
    return pp_parse_size(value, reading->host->memory, &reading->settings->reserve);
}

static bool read_reserve_chunk(const struct reading *reading, struct text value)
{
    size_t *size = &reading->settings->reserve_chunk;
    *size = SIZE_MAX;
    return pp_text_equals(value, "off") ||
           (pp_parse_size(value, reading->host->memory, size) && *size >= GRANULE_BYTES);
}

static bool read_fork(const struct reading *reading, struct text value)
{
    reading->settings->fork = pp_text_equals(value, "exclude") ? FORK_EXCLUDE : FORK_INHERIT;
    return pp_text_equals(value, "exclude") || pp_text_equals(value, "inherit");
}

static bool read_source(const struct reading *reading, struct text value)
{
    for (enum source_kind kind = 0; pp_source_name(kind); kind++) {
        if (pp_text_equals(value, pp_source_name(kind))) {
            reading->settings->source = kind;
            return true;
        }
    }
    return false;
}

static bool read_device(const struct reading *reading, struct text value)
{
    return pp_parse_device(value, &reading->settings->device);
}

static bool read_numa_node(const struct reading *reading, struct text value)
{
    unsigned node = 0;
    bool valid = true;
    if (pp_text_equals(value, "gpu")) {
        reading->settings->numa_node = NODE_OF_GPU;
    } else if (pp_text_equals(value, "any") || pp_text_equals(value, "-1")) {
        reading->settings->numa_node = NO_NODE;
    } else {
        valid = pp_parse_count(value, MAX_NODES - 1, &node);
        reading->settings->numa_node = (int)node;
    }
    return valid;
}

static bool read_decay(const struct reading *reading, struct text value)
{
    reading->settings->decay = DECAY_OFF;
    return pp_text_equals(value, "off") || pp_parse_time(value, &reading->settings->decay);
}

static bool read_arenas(const struct reading *reading, struct text value)
{
    unsigned *count = &reading->settings->arenas;
    return pp_parse_count(value, MAX_ARENAS, count) && *count > 0;
}

static bool read_shrink_before_growth(const struct reading *reading, struct text value)
{
    return pp_parse_switch(value, &reading->settings->shrink_before_growth);
}

static bool read_debug(const struct reading *reading, struct text value)
{
    return pp_parse_switch(value, &reading->settings->debug);
}

static bool read_quarantine(const struct reading *reading, struct text value)
{
    return pp_parse_size(value, reading->host->memory, &reading->settings->quarantine);
}

static bool read_stage_threads(const struct reading *reading, struct text value)
{
    unsigned *count = &reading->settings->stage_threads;
    return pp_parse_count(value, MAX_STAGE_THREADS, count) && *count > 0;
}

static bool read_stage_slice(const struct reading *reading, struct text value)
{
    size_t *size = &reading->settings->stage_slice;
    return pp_parse_size(value, reading->host->memory, size) && *size >= PAGE_BYTES;
}

static bool read_min_staged(const struct reading *reading, struct text value)
{
    return pp_parse_size(value, reading->host->memory, &reading->settings->min_staged);
}

/* "on" is refused: whoever writes that does not mean a file of that name. */
static bool read_trace(const struct reading *reading, struct text value)
{
    char *path = memset(reading->settings->trace, 0, sizeof reading->settings->trace);
    bool on;
    if (pp_parse_switch(value, &on))
        return !on;
    memcpy(path, value.start, (size_t)(value.end - value.start));
    return *path && pp_trace_path_is_valid(path);
}

static bool read_trace_limit(const struct reading *reading, struct text value)
{
    size_t *size = &reading->settings->trace_limit;
    return pp_parse_size(value, reading->host->memory, size) && *size >= MIN_TRACE_LIMIT;
}

#define KEY(name, accepts)                                                                         \
    {                                                                                              \
#name, accepts, read_##name, offsetof(struct settings, name),                              \
            sizeof(((struct settings *)0)->name)                                                   \
    }

static const struct key {
    const char *name;
    const char *accepts;
    bool (*read)(const struct reading *reading, struct text value);
    size_t offset;
    size_t size;
} keys[] = {
    KEY(max_pinned, "a size above 0, " SIZE_FORMS),
    KEY(reserve, "a size, " SIZE_FORMS),
    KEY(reserve_chunk, "off, or a size of at least 2M, " SIZE_FORMS),
    KEY(source, "hostalloc, shared, shared_or_hostalloc, register, vmm, auto or pageable"),
    KEY(fork, "inherit or exclude"),
    KEY(device, "a GPU's number, counted from 0 (1, cuda:1)"),
    KEY(numa_node, "gpu, any, or a node's number"),
    KEY(decay, "off, or a time with its unit (500ms, 10s, 2min)"),
    KEY(arenas, "a number from 1 to 256"),
    KEY(shrink_before_growth, "on or off"),
    KEY(stage_threads, "a number from 1 to 32"),
    KEY(stage_slice, "a size of at least 4K, " SIZE_FORMS),
    KEY(min_staged, "a size, " SIZE_FORMS),
    KEY(debug, "on or off"),
    KEY(quarantine, "a size, " SIZE_FORMS),
    KEY(trace, "off, or a file's path, with %p for the process's id, %h for the host, %% for %"),
    KEY(trace_limit, "a size of at least 64K, " SIZE_FORMS),
};

static int quoted_length(struct text text)
{
    return (int)min_size((size_t)(text.end - text.start), MAX_QUOTED);
}

static pinpool_status refuse_key(const struct reading *reading, struct text name)
{
    char known[256];
    size_t length = 0;
    for (size_t i = 0; i < ARRAY_LENGTH(keys) && length < sizeof known; i++)
        length += (size_t)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "",
                                   keys[i].name);
    return FAIL(PINPOOL_ERR_INVALID, "%s: \"%.*s\" is not a key; write KEY=VALUE with one of %s",
                reading->origin, quoted_length(name), name.start, known);
}

static pinpool_status read_item(const struct reading *reading, struct text item)
{
    const char *sign = item.start;
    while (sign < item.end && *sign != '=' && *sign != ':')
        sign++;
    struct text name = pp_text_trim((struct text){item.start, sign});
    struct text value =
        pp_text_unquote(pp_text_trim((struct text){sign + (sign < item.end), item.end}));
    for (const struct key *key = keys; key < keys + ARRAY_LENGTH(keys); key++) {
        if (!pp_text_equals(name, key->name))
            continue;
        if (key->read(reading, value))
            return PINPOOL_OK;
        return FAIL(PINPOOL_ERR_INVALID, "%s: %s cannot be \"%.*s\"; it accepts %s",
                    reading->origin, key->name, quoted_length(value), value.start, key->accepts);
    }
    return refuse_key(reading, name);
}

struct settings pp_settings_default(const struct host_facts *host)
{
    return (struct settings){
        .max_pinned = host->memory / 5 * 4 / host->ranks / PAGE_BYTES * PAGE_BYTES,
        .may_overdraw = true,
        .reserve_chunk = SIZE_MAX,
        .source = SOURCE_HOSTALLOC,
        .device = GPU_ANY_DEVICE,
        .numa_node = NODE_OF_GPU,
        .decay = 10000,
        .arenas = (unsigned)min_size(host->cpus, MAX_DEFAULT_ARENAS),
        .shrink_before_growth = true,
        .stage_threads =
            (unsigned)min_size(min_size(host->cpus, host->cpu_quota), MAX_DEFAULT_STAGE_THREADS),
        .stage_slice = 2 * MIB,
        .min_staged = DEFAULT_MIN_STAGED,
        .quarantine = 256 * MIB,
        .trace_limit = 64 * MIB,
    };
}

pinpool_status pp_settings_apply(struct settings *settings, const char *options, const char *origin,
                                 const struct host_facts *host)
{
    if (!options)
        return PINPOOL_OK;
    size_t length = strnlen(options, MAX_OPTIONS_LENGTH + 1);
    if (length > MAX_OPTIONS_LENGTH)
        return FAIL(PINPOOL_ERR_INVALID, "%s: longer than %d characters", origin,
                    MAX_OPTIONS_LENGTH);
    const struct reading reading = {settings, host, origin};
    struct text all = pp_text_unquote(pp_text_trim((struct text){options, options + length}));
    pinpool_status status = PINPOOL_OK;
    for (const char *at = all.start; at < all.end && status == PINPOOL_OK;) {
        const char *end = at + min_size(strcspn(at, ",;\r\n"), (size_t)(all.end - at));
        struct text item = pp_text_trim((struct text){at, end});
        if (item.start < item.end)
            status = read_item(&reading, item);
        at = end + (end < all.end);
    }
    return status;
}

const char *pp_settings_difference(const struct settings *a, const struct settings *b)
{
    for (const struct key *key = keys; key < keys + ARRAY_LENGTH(keys); key++) {
        if (memcmp((const char *)a + key->offset, (const char *)b + key->offset, key->size) != 0)
            return key->name;
    }
    return a->may_overdraw == b->may_overdraw ? NULL : "max_pinned";
}
