/* How much more memory the host and the cgroup can give, by the kernel's own counters. */
#ifndef PINPOOL_BASE_AVAILABLE_H
#define PINPOOL_BASE_AVAILABLE_H

#include <stdbool.h>
#include <stddef.h>

struct available {
    size_t bytes; /* with the cache that the kernel can reclaim */
    bool is_cgroups;
};

/* root is as for pp_host_facts. */
struct available pp_available_memory(const char *root);

/*
 * The counters show a pin only once it is made, so processes take turns to read them and pin. The
 * turn is an flock on /proc/meminfo. Gives its descriptor, or -1 if this must go without.
 */
int pp_available_begin_turn(const char *root);
void pp_available_end_turn(int turn);

#endif
