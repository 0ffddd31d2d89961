#include "base/mappings.h"

#include "base/error.h"
#include "base/files.h"
#include "base/host.h"
#include "base/util.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#define READ_ONLY_REMEDY "if nothing will write to it, register it as read-only"

struct area {
    uintptr_t start;
    uintptr_t end;
    const char *rights; /* such as "rw-s" */
    const char *file;   /* NULL if it has none */
};

static struct area read_area(char *line)
{
    char *rest;
    struct area area = {.start = strtoull(line, &rest, 16)};
    area.end = strtoull(rest + 1, &rest, 16);
    area.rights = rest + 1;
    area.file = strchr(rest, '/');
    rest[strcspn(rest, "\n")] = '\0';
    return area;
}

/* The kernel must see each write to such a page, and cannot see a device's. */
static bool is_written_back(const struct area *area)
{
    struct statfs system;
    if (area->rights[3] != 's' || !area->file || statfs(area->file, &system) != 0)
        return false;
    uint32_t kind = (uint32_t)system.f_type;
    return kind != TMPFS_MAGIC && kind != HUGETLBFS_MAGIC && kind != RAMFS_MAGIC;
}

static pinpool_status check_area(const struct area *area, const char *at, bool for_writing)
{
    if (area->rights[0] != 'r')
        return FAIL(PINPOOL_ERR_INVALID, "the memory at %p is not readable, so it cannot be pinned",
                    (const void *)at);
    if (for_writing && area->rights[1] != 'w')
        return FAIL(PINPOOL_ERR_INVALID, "the memory at %p is not writable; " READ_ONLY_REMEDY,
                    (const void *)at);
    if (for_writing && is_written_back(area))
        return FAIL(PINPOOL_ERR_INVALID,
                    "Linux cannot pin a shared mapping of the file %.200s for writing; map it "
                    "privately or, " READ_ONLY_REMEDY,
                    area->file);
    return PINPOOL_OK;
}

/* What a range's areas have among them. */
struct kinds {
    bool has_private;
    bool has_private_file;
    bool has_shared;
    bool has_unwritable;
    bool has_many_protections;
    int protection;
};

static void add_area(struct kinds *kinds, const struct area *area)
{
    int protection = PROT_READ | (area->rights[1] == 'w' ? PROT_WRITE : 0) |
                     (area->rights[2] == 'x' ? PROT_EXEC : 0);
    bool is_private = area->rights[3] != 's';
    kinds->has_private |= is_private;
    kinds->has_private_file |= is_private && area->file;
    kinds->has_shared |= !is_private;
    kinds->has_unwritable |= !(protection & PROT_WRITE) || is_written_back(area);
    kinds->has_many_protections |= kinds->protection && kinds->protection != protection;
    kinds->protection = protection;
}

/*
 * Linux gives a lasting pin of private memory pages of its own, even for reading, and driver 580
 * never returns from a read-only pin of a privately mapped file. So such memory is pinned for
 * writing, which costs no more.
 */
static pinpool_status plan_for(const struct kinds *kinds, const char *memory, struct pin_plan *plan)
{
    plan->copies_pages = kinds->has_private_file;
    if (!plan->is_read_only || !kinds->has_private)
        return PINPOOL_OK;
    if (kinds->has_unwritable && (kinds->has_shared || kinds->has_many_protections))
        return FAIL(PINPOOL_ERR_INVALID,
                    "the memory at %p spans mappings of different kinds, some of them private; "
                    "register each by itself",
                    (const void *)memory);
    plan->is_read_only = false;
    plan->protection = kinds->has_unwritable ? kinds->protection : 0;
    return PINPOOL_OK;
}

pinpool_status pp_mappings_plan_pin(const char *memory, size_t size, bool for_writing,
                                    struct pin_plan *plan)
{
    *plan = (struct pin_plan){.is_read_only = !for_writing};
    struct kinds kinds = {0};
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return PINPOOL_OK;
    pinpool_status status = PINPOOL_OK;
    char *line = NULL;
    size_t checked = 0;
    for (size_t capacity = 0;
         status == PINPOOL_OK && checked < size && getline(&line, &capacity, maps) > 0;) {
        struct area area = read_area(line);
        uintptr_t at = (uintptr_t)memory + checked;
        if (area.start > at)
            break;
        if (area.end > at) {
            status = check_area(&area, memory + checked, for_writing);
            add_area(&kinds, &area);
            checked += area.end - at;
        }
    }
    free(line);
    (void)fclose(maps);
    if (status == PINPOOL_OK && checked < size)
        return FAIL(PINPOOL_ERR_INVALID, "the memory at %p is not mapped, so it cannot be pinned",
                    (const void *)(memory + checked));
    return status == PINPOOL_OK ? plan_for(&kinds, memory, plan) : status;
}

struct fork_survey {
    uintptr_t start;
    uintptr_t end;
    bool is_in_private_area;
    size_t inherited_areas;
};

/* An area's line is followed by others whose keys begin with a capital. */
static void survey_line(char *line, void *context)
{
    struct fork_survey *survey = context;
    if (*line < 'A' || *line > 'Z') {
        struct area area = read_area(line);
        survey->is_in_private_area =
            area.start < survey->end && survey->start < area.end && area.rights[3] != 's';
        survey->inherited_areas += survey->is_in_private_area;
    } else if (survey->is_in_private_area && strstr(line, "VmFlags:") && strstr(line, " dc")) {
        survey->inherited_areas--;
    }
}

pinpool_status pp_mappings_check_forks(const char *memory, size_t size)
{
    struct fork_survey survey = {.start = (uintptr_t)memory, .end = (uintptr_t)memory + size};
    if (!pp_forks_keep_private_pins())
        pp_read_lines(survey_line, &survey, "/proc/self/smaps");
    if (survey.inherited_areas == 0)
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_UNSUPPORTED,
                "before Linux 5.12, a fork can leave the CPU and the GPU on different copies of "
                "private memory; use shared memory (share_memory_ in PyTorch), give the pages "
                "MADV_DONTFORK, or register them as read-only");
}

/* Linux 6.11's struct procmap_query, which older headers lack. */
struct map_query {
    uint64_t size, query_flags, address;
    uint64_t start, end, flags, page_size, offset, inode;
    uint32_t unused[8];
};

#define MAP_QUERY _IOWR('f', 17, struct map_query)
enum { QUERIED_READABLE = 1, QUERIED_SHARED = 8 };

struct mapped_range pp_mappings_find(uintptr_t address)
{
    struct mapped_range found = {0};
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return found;
    struct map_query query = {sizeof query, .address = address};
    char *line = NULL;
    if (ioctl(fileno(maps), MAP_QUERY, &query) == 0) {
        found = (struct mapped_range){query.start, query.end,
                                      !query.inode && !(query.flags & QUERIED_SHARED),
                                      query.flags & QUERIED_READABLE};
    } else if (errno != ENOENT) {
        for (size_t capacity = 0; found.end <= address && getline(&line, &capacity, maps) > 0;) {
            struct area area = read_area(line);
            found = (struct mapped_range){area.start, area.end, area.rights[3] == 'p' && !area.file,
                                          area.rights[0] == 'r'};
        }
    }
    free(line);
    (void)fclose(maps);
    return found.start <= address && address < found.end ? found : (struct mapped_range){0};
}

static void count_line(char *line, void *count)
{
    (void)line;
    ++*(size_t *)count;
}

size_t pp_mappings_count(void)
{
    size_t count = 0;
    pp_read_lines(count_line, &count, "/proc/self/maps");
    return count;
}

size_t pp_mappings_resident_bytes(char *pages, size_t size, size_t page_size)
{
    unsigned char flags[4096];
    size_t resident = 0;
    for (size_t done = 0, length; done < size; done += length) {
        length = min_size(size - done, sizeof flags * page_size);
        if (mincore(pages + done, length, flags) != 0)
            break;
        for (size_t i = 0; i < length / page_size; i++)
            resident += (flags[i] & 1) ? page_size : 0;
    }
    return resident;
}
