#include "base/cgroup.h"

#include "base/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct hierarchy {
    const char *mount;
    const char *limit_file;
};

static const struct hierarchy version_1 = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes"};
static const struct hierarchy version_2 = {"/sys/fs/cgroup", "memory.max"};

static FILE *open_in(const char *root, const char *mount, const char *group, const char *name)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s%s%s/%s", root, mount, group, name);
    return length > 0 && (size_t)length < sizeof path ? fopen(path, "re") : NULL;
}

static size_t own_limit(const char *root, const struct hierarchy *hierarchy, const char *group)
{
    FILE *file = open_in(root, hierarchy->mount, group, hierarchy->limit_file);
    if (!file)
        return SIZE_MAX;
    char text[32];
    /* "max" reads as 0. */
    size_t limit = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0;
    (void)fclose(file);
    return limit ? limit : SIZE_MAX;
}

/* A container may see only the top of its path, so a missing level is no reason to stop. */
static size_t tightest_limit(const char *root, const struct hierarchy *hierarchy, char *group)
{
    size_t limit = own_limit(root, hierarchy, group);
    for (char *slash = strrchr(group, '/'); slash; slash = strrchr(group, '/')) {
        *slash = '\0';
        limit = min_size(limit, own_limit(root, hierarchy, group));
    }
    return limit;
}

/* A line is "ID:CONTROLLERS:PATH", with no controllers in version 2. */
static size_t limit_for_line(const char *root, char *line)
{
    (void)strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    char *group = strsep(&line, "\n");
    if (!group)
        return SIZE_MAX;
    if (*controllers == '\0')
        return tightest_limit(root, &version_2, group);
    while (controllers) {
        if (strcmp(strsep(&controllers, ","), "memory") == 0)
            return tightest_limit(root, &version_1, group);
    }
    return SIZE_MAX;
}

size_t pp_cgroup_memory_limit(const char *root)
{
    FILE *groups = open_in(root, "/proc", "/self", "cgroup");
    if (!groups)
        return SIZE_MAX;
    size_t limit = SIZE_MAX;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups))
        limit = min_size(limit, limit_for_line(root, line));
    (void)fclose(groups);
    return limit;
}
