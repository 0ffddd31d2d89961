/* How much more memory the host and the cgroup can give, by the kernel's own counters. */
#ifndef PINPOOL_BASE_AVAILABLE_H
#define PINPOOL_BASE_AVAILABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct available {
    size_t bytes; /* with the cache that the kernel can reclaim */
    bool is_cgroups;
};

/* root is as for pp_host_facts. */
struct available pp_available_memory(const char *root);

/*
 * The counters show a pin only once it is made, so processes take turns to read them and pin. The
 * turn is an flock on /proc/meminfo. This starts as {0}.
 */
struct turn {
    bool is_held;
    int file;
    int64_t wanted_since;
    int64_t last_progress; /* when its holder was last seen to take memory */
    size_t available_then;
};

/* False if another has it. After a wait in which nobody pins, it is true without the turn. */
bool pp_turn_try(struct turn *turn, const char *root, int64_t now);
void pp_turn_end(struct turn *turn);

#endif
