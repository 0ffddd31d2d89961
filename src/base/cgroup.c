#include "base/cgroup.h"

#include "base/files.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>

/* One line of /proc/self/cgroup, and the tightest limit found so far. */
struct search {
    const char *root;
    bool is_version_1;
    const char *group;
    size_t limit;
};

static bool lists(const char *words, const char *word)
{
    size_t length = strlen(word);
    for (const char *at = words; at; at = strchr(at, ',')) {
        at += *at == ',';
        if (strncmp(at, word, length) == 0 && (at[length] == ',' || at[length] == '\0'))
            return true;
    }
    return false;
}

/* "max" reads as 0, and version 1 writes "no limit" as nearly 2^63. */
static void read_limit(char *line, void *context)
{
    struct search *search = context;
    size_t limit = strtoull(line, NULL, 10);
    if (limit > 0 && limit < (size_t)1 << 62)
        search->limit = min_size(search->limit, limit);
}

/* In version 1 this covers the ancestors that a container cannot see. */
static void read_inherited_limit(char *line, void *search)
{
    if (strcmp(strsep(&line, " "), "hierarchical_memory_limit") == 0 && line)
        read_limit(line, search);
}

/* A container may see only the top of its path, so a missing level is no reason to stop. */
static void read_upward(struct search *search, const char *mount, const char *group)
{
    const char *file = search->is_version_1 ? "memory.limit_in_bytes" : "memory.max";
    for (int length = (int)strlen(group); length >= 0; length--) {
        if (group[length] != '/' && group[length] != '\0')
            continue;
        pp_read_lines(read_limit, search, "%s%s%.*s/%s", search->root, mount, length, group, file);
        if (search->is_version_1)
            pp_read_lines(read_inherited_limit, search, "%s%s%.*s/memory.stat", search->root, mount,
                          length, group);
    }
}

/* A line is "ID PARENT DEVICE TOP MOUNT ... - TYPE SOURCE OPTIONS". MOUNT shows TOP and below. */
static void read_mount(char *line, void *context)
{
    struct search *search = context;
    char *rest = strstr(line, search->is_version_1 ? " - cgroup " : " - cgroup2 ");
    if (!rest || (search->is_version_1 && !lists(strrchr(rest, ' ') + 1, "memory")))
        return;
    for (int skipped = 0; skipped < 3; skipped++)
        (void)strsep(&line, " ");
    const char *top = strsep(&line, " ");
    const char *mount = strsep(&line, " ");
    if (!mount)
        return;
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    const char *group = search->group;
    if (strncmp(group, top, length) == 0 && (group[length] == '/' || group[length] == '\0'))
        read_upward(search, mount, group + length);
}

/* A line is "ID:CONTROLLERS:PATH", with no controllers in version 2. */
static void read_group(char *line, void *context)
{
    struct search *search = context;
    (void)strsep(&line, ":");
    const char *controllers = strsep(&line, ":");
    if (!line || (*controllers && !lists(controllers, "memory")))
        return;
    search->is_version_1 = *controllers;
    search->group = line;
    read_upward(search, search->is_version_1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup", line);
    pp_read_lines(read_mount, search, "%s/proc/self/mountinfo", search->root);
}

size_t pp_cgroup_memory_limit(const char *root)
{
    struct search search = {.root = root, .limit = SIZE_MAX};
    pp_read_lines(read_group, &search, "%s/proc/self/cgroup", root);
    return search.limit;
}
