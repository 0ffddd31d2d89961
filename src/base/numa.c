#include "base/numa.h"

#include "base/files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A list such as "0-3,8". */
static void read_nodes(char *text, void *nodes)
{
    for (char *item; (item = strsep(&text, ","));) {
        char *end;
        unsigned long first = strtoul(item, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, NULL, 10) : first;
        for (size_t node = first; end > item && node <= last && node < MAX_NODES; node++)
            CPU_SET(node, (node_set *)nodes);
    }
}

static void read_allowed_nodes(char *line, void *nodes)
{
    if (strcmp(strsep(&line, ":"), "Mems_allowed_list") == 0)
        read_nodes(line, nodes);
}

struct numa_facts pp_numa_facts(const char *root)
{
    struct numa_facts facts = {0};
    pp_read_lines(read_nodes, &facts.present, "%s/sys/devices/system/node/online", root);
    pp_read_lines(read_allowed_nodes, &facts.allowed, "%s/proc/self/status", root);
    CPU_OR(&facts.present, &facts.present, &facts.allowed);
    if (CPU_COUNT(&facts.present) == 0)
        CPU_SET(0, &facts.present);
    if (CPU_COUNT(&facts.allowed) == 0)
        facts.allowed = facts.present;
    return facts;
}

int pp_numa_current_node(void)
{
    unsigned node;
    return syscall(SYS_getcpu, NULL, &node, NULL) == 0 ? (int)node : NO_NODE;
}

#if defined(PINPOOL_LIBNUMA) || defined(PINPOOL_NUMA_SYSCALLS)
#ifdef PINPOOL_LIBNUMA
#include <numaif.h>
#else /* A wheel has to load on hosts without libnuma. */
#define get_mempolicy(...) syscall(SYS_get_mempolicy, __VA_ARGS__)
#define set_mempolicy(...) syscall(SYS_set_mempolicy, __VA_ARGS__)
#define mbind(...) syscall(SYS_mbind, __VA_ARGS__)
#endif

/* The kernel reads one bit fewer than it is told to. */
#define MASK(nodes) (void *)(nodes), MAX_NODES + 1UL

static struct numa_policy preferring(int node)
{
    struct numa_policy policy = {.mode = POLICY_PREFERRED};
    CPU_SET((size_t)node, &policy.nodes);
    return policy;
}

bool pp_numa_get_policy(struct numa_policy *policy)
{
    *policy = (struct numa_policy){0};
    return get_mempolicy(&policy->mode, MASK(&policy->nodes), NULL, 0UL) == 0;
}

bool pp_numa_set_policy(const struct numa_policy *policy)
{
    node_set nodes = policy->nodes;
    return set_mempolicy(policy->mode, MASK(&nodes)) == 0;
}

bool pp_numa_prefer(int node)
{
    struct numa_policy policy = preferring(node);
    return pp_numa_set_policy(&policy);
}

bool pp_numa_prefer_for(void *base, size_t size, int node)
{
    struct numa_policy policy = preferring(node);
    return mbind(base, size, policy.mode, MASK(&policy.nodes), 0) == 0;
}
#else
bool pp_numa_get_policy(struct numa_policy *policy)
{
    (void)policy;
    return false;
}

bool pp_numa_set_policy(const struct numa_policy *policy)
{
    (void)policy;
    return false;
}

bool pp_numa_prefer(int node)
{
    (void)node;
    return false;
}

bool pp_numa_prefer_for(void *base, size_t size, int node)
{
    (void)base, (void)size, (void)node;
    return false;
}
#endif
