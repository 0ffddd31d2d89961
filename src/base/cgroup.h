/* The memory limit of this process's control group. */
#ifndef PINPOOL_BASE_CGROUP_H
#define PINPOOL_BASE_CGROUP_H

#include <stddef.h>

/* The tightest limit on the group and its ancestors, v1 or v2. SIZE_MAX if there is none. */
size_t pp_cgroup_memory_limit(const char *root);

#endif
