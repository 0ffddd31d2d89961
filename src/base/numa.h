/* The host's NUMA nodes, and asking the kernel for memory on one. */
#ifndef PINPOOL_BASE_NUMA_H
#define PINPOOL_BASE_NUMA_H

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>

enum { NO_NODE = -1, MAX_NODES = CPU_SETSIZE };

typedef cpu_set_t node_set;

static inline bool node_is_in(int node, const node_set *nodes)
{
    return node >= 0 && CPU_ISSET((size_t)node, nodes);
}

/* Neither is empty: a host that shows no nodes has node 0. */
struct numa_facts {
    node_set present;
    node_set allowed; /* to this process */
};

struct numa_facts pp_numa_facts(const char *root);
/* NO_NODE if that cannot be learnt. */
int pp_numa_current_node(void);

enum { POLICY_PREFERRED = 1 }; /* the kernel's number */

struct numa_policy {
    int mode;
    node_set nodes;
};

/* The rest give false where a container forbids them, and in a build without libnuma. */

bool pp_numa_get_policy(struct numa_policy *policy);
bool pp_numa_set_policy(const struct numa_policy *policy);
/* Preferences, so a full node spills over to the others: for this thread, or for a range. */
bool pp_numa_prefer(int node);
bool pp_numa_prefer_for(void *base, size_t size, int node);

#endif
