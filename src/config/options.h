/* The option string, and the settings that it stands for. */
#ifndef PINPOOL_CONFIG_OPTIONS_H
#define PINPOOL_CONFIG_OPTIONS_H

#include "base/host.h"
#include "source/source.h"

enum { MAX_OPTIONS_LENGTH = 4096, MAX_ARENAS = 256, MAX_STAGE_THREADS = 32 };

#define DECAY_OFF ((int64_t)-1)

enum fork_policy { FORK_INHERIT, FORK_EXCLUDE };

/* Where staging breaks even, with the source in the cache and the helpers asleep. */
#define DEFAULT_MIN_STAGED MIB

struct settings {
    size_t max_pinned;
    bool may_overdraw; /* nobody set max_pinned, so it is only the rank's share */
    size_t reserve;
    size_t reserve_chunk; /* SIZE_MAX if there is no limit */
    enum source_kind source;
    enum fork_policy fork;
    int device;
    int numa_node;
    int64_t decay; /* in milliseconds, or DECAY_OFF */
    unsigned arenas;
    bool shrink_before_growth;
    bool debug;
    size_t quarantine;
    unsigned stage_threads;
    size_t stage_slice;
    size_t min_staged;
    char trace[MAX_OPTIONS_LENGTH]; /* a path, padded with zeros; empty if there is no trace */
    size_t trace_limit;
    struct shared_file *shared_file; /* a channel's; no option sets it */
};

struct settings pp_settings_default(const struct host_facts *host);
/* Lays options, which may be NULL, over *settings. origin names the string in a message. */
pinpool_status pp_settings_apply(struct settings *settings, const char *options, const char *origin,
                                 const struct host_facts *host);
/* The first key on which the two differ, or NULL. */
const char *pp_settings_difference(const struct settings *a, const struct settings *b);

#endif
