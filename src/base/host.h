/* What this process may use of the host. */
#ifndef PINPOOL_BASE_HOST_H
#define PINPOOL_BASE_HOST_H

#include <stddef.h>

struct host_facts {
    size_t memory;  /* the lesser of RAM and the cgroup's limit */
    unsigned ranks; /* processes of this job on this host; 1 if no launcher says */
    unsigned cpus;
};

/* root is put before every path under /proc and /sys: "" except in tests. */
struct host_facts pp_host_facts(const char *root);

#endif
