/* What this process may use of the host. */
#ifndef PINPOOL_BASE_HOST_H
#define PINPOOL_BASE_HOST_H

#include "base/numa.h"

struct host_facts {
    const char *root; /* as given to pp_host_facts */
    size_t page_size;
    size_t ram;
    size_t cgroup_limit;    /* SIZE_MAX if there is none */
    size_t memory;          /* the lesser of the two */
    size_t margin;          /* of available memory, which a pool past its share leaves */
    unsigned ranks;         /* processes of this job on this host; 1 if no launcher says */
    const char *ranks_from; /* the variable that says so, or NULL */
    unsigned cpus;          /* that the library's threads may run on */
    size_t cpu_quota;       /* the cgroup's, in whole processors; SIZE_MAX if there is none */
    struct numa_facts numa;
};

/* ulimit -v in bytes, or SIZE_MAX. */
size_t pp_address_space_limit(void);
/*
 * Whether a fork leaves the parent its pinned private pages. Before Linux 5.12 the parent's next
 * write may move it to a copy, while the GPU keeps the old page.
 */
bool pp_forks_keep_private_pins(void);
/* root is put before every path under /proc and /sys: "" except in tests. */
struct host_facts pp_host_facts(const char *root);

#endif
