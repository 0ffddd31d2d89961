/* The limits of this process's control group. */
#ifndef PINPOOL_BASE_CGROUP_H
#define PINPOOL_BASE_CGROUP_H

#include <stddef.h>

/* The tightest memory limit on the group and its ancestors, v1 or v2. SIZE_MAX if there is none. */
size_t pp_cgroup_memory_limit(const char *root);
/* The least that any of them has left under its limit, counting reclaimable cache. Or SIZE_MAX. */
size_t pp_cgroup_available_memory(const char *root);
/* The tightest quota of processor time, rounded up to whole processors. */
size_t pp_cgroup_cpu_limit(const char *root);

#endif
