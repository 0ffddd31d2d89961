#include "base/cgroup.h"

#include "base/files.h"
#include "base/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct search;

struct controller {
    const char *name;
    const char *usual_mount; /* in version 1 */
    /* Lowers the search's limit to that of the group in this folder. */
    void (*read)(struct search *search, const char *folder);
};

/* One line of /proc/self/cgroup, and the tightest limit found so far. */
struct search {
    const struct controller *controller;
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

static void read_memory(struct search *search, const char *folder)
{
    pp_read_lines(read_limit, search, "%s/%s", folder,
                  search->is_version_1 ? "memory.limit_in_bytes" : "memory.max");
    if (search->is_version_1)
        pp_read_lines(read_inherited_limit, search, "%s/memory.stat", folder);
}

/* Reads one number, or two. "max" reads as 0. */
static void read_numbers(char *line, void *context)
{
    long long *numbers = context;
    numbers[0] = strtoll(line, &line, 10);
    numbers[1] = strtoll(line, NULL, 10);
}

static void add_reclaimable(char *line, void *bytes)
{
    const char *key = strsep(&line, " ");
    if (line && lists("active_file,inactive_file,slab_reclaimable", key))
        *(size_t *)bytes += strtoull(line, NULL, 10);
}

/* In version 1 only these figures cover the groups below. */
static void add_total_reclaimable(char *line, void *bytes)
{
    if (strncmp(line, "total_", strlen("total_")) == 0)
        add_reclaimable(line + strlen("total_"), bytes);
}

static void read_available(struct search *search, const char *folder)
{
    struct search own = *search;
    own.limit = SIZE_MAX;
    read_memory(&own, folder);
    if (own.limit == SIZE_MAX)
        return;
    long long used[2] = {0};
    size_t reclaimable = 0;
    pp_read_lines(read_numbers, used, "%s/%s", folder,
                  search->is_version_1 ? "memory.usage_in_bytes" : "memory.current");
    pp_read_lines(search->is_version_1 ? add_total_reclaimable : add_reclaimable, &reclaimable,
                  "%s/memory.stat", folder);
    search->limit = min_size(search->limit, less(own.limit, less((size_t)used[0], reclaimable)));
}

/* A quota is so many microseconds in each period. A part of a processor is worth a thread. */
static void read_cpu(struct search *search, const char *folder)
{
    long long numbers[3] = {0};
    pp_read_lines(read_numbers, numbers, "%s/%s", folder,
                  search->is_version_1 ? "cpu.cfs_quota_us" : "cpu.max");
    if (search->is_version_1)
        pp_read_lines(read_numbers, numbers + 1, "%s/cpu.cfs_period_us", folder);
    long long quota = numbers[0];
    long long period = numbers[1];
    if (quota > 0 && period > 0)
        search->limit = min_size(search->limit, (size_t)((quota - 1) / period + 1));
}

/* A container may see only the top of its path, so a missing level is no reason to stop. */
static void read_upward(struct search *search, const char *mount, const char *group)
{
    char folder[PATH_MAX];
    for (int length = (int)strlen(group); length >= 0; length--) {
        if ((group[length] == '/' || group[length] == '\0') &&
            snprintf(folder, sizeof folder, "%s%s%.*s", search->root, mount, length, group) <
                PATH_MAX)
            search->controller->read(search, folder);
    }
}

/* A line is "ID PARENT DEVICE TOP MOUNT ... - TYPE SOURCE OPTIONS". MOUNT shows TOP and below. */
static void read_mount(char *line, void *context)
{
    struct search *search = context;
    char *rest = strstr(line, search->is_version_1 ? " - cgroup " : " - cgroup2 ");
    if (!rest || (search->is_version_1 && !lists(strrchr(rest, ' ') + 1, search->controller->name)))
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
    if (!line || (*controllers && !lists(controllers, search->controller->name)))
        return;
    search->is_version_1 = *controllers;
    search->group = line;
    read_upward(search, search->is_version_1 ? search->controller->usual_mount : "/sys/fs/cgroup",
                line);
    pp_read_lines(read_mount, search, "%s/proc/self/mountinfo", search->root);
}

static size_t find_limit(const char *root, const struct controller *controller)
{
    struct search search = {.controller = controller, .root = root, .limit = SIZE_MAX};
    pp_read_lines(read_group, &search, "%s/proc/self/cgroup", root);
    return search.limit;
}

size_t pp_cgroup_memory_limit(const char *root)
{
    return find_limit(root, &(struct controller){"memory", "/sys/fs/cgroup/memory", read_memory});
}

size_t pp_cgroup_available_memory(const char *root)
{
    return find_limit(root,
                      &(struct controller){"memory", "/sys/fs/cgroup/memory", read_available});
}

size_t pp_cgroup_cpu_limit(const char *root)
{
    return find_limit(root, &(struct controller){"cpu", "/sys/fs/cgroup/cpu", read_cpu});
}
