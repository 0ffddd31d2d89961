#include "source/shared_file.h"

#include "base/cancel.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/shared_map.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

struct file_range {
    struct list link;
    size_t offset;
    size_t size;
    char *base; /* NULL while it is only withheld */
    struct lifetime withheld_for;
};

static pinpool_status cannot_make_memory(void)
{
    return FAIL(errno == ENOMEM ? PINPOOL_ERR_NO_MEMORY : PINPOOL_ERR_IO,
                "cannot make a channel's shared memory: %s", ERROR_TEXT(errno));
}

static pinpool_status lengthen(struct shared_file *shared, size_t length)
{
    struct rlimit allowed; /* growing beyond it raises a signal */
    if (length <= shared->length)
        return PINPOOL_OK;
    if (getrlimit(RLIMIT_FSIZE, &allowed) == 0 && length > allowed.rlim_cur)
        return FAIL(PINPOOL_ERR_IO,
                    "a channel's %s count as a file, and ulimit -f allows only %s; raise that, or "
                    "make the channel smaller",
                    BYTES(length), BYTES(allowed.rlim_cur));
    if (ftruncate(shared->file, (off_t)length) != 0)
        return cannot_make_memory();
    shared->length = length;
    return PINPOOL_OK;
}

static bool punch_hole(int file, size_t offset, size_t size)
{
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    int result;
    while ((result = fallocate(file, mode, (off_t)offset, (off_t)size)) != 0 && errno == EINTR) {
    }
    return result == 0;
}

/*
 * Sealed, so that no producer can shorten it under the consumer, unless shortening it is the only
 * way to give pages back. Its offset is left where a stray write fails: a producer receives the
 * descriptor under any number, even 1.
 */
pinpool_status pp_shared_file_open(struct shared_file *shared, size_t fixed_size)
{
    *shared = (struct shared_file){.fixed_size = fixed_size};
    pp_lock_init(&shared->lock, RANK_SHARED_FILE);
    list_init(&shared->ranges);
    shared->file =
        above_standard_files(memfd_create("pinpool-channel", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    pinpool_status status = shared->file < 0 ? cannot_make_memory() : lengthen(shared, fixed_size);
    shared->lacks_holes =
        status == PINPOOL_OK && !fixed_size && !punch_hole(shared->file, 0, GRANULE_BYTES);
    int seals =
        F_SEAL_SEAL | (shared->lacks_holes ? 0 : F_SEAL_SHRINK) | (fixed_size ? F_SEAL_GROW : 0);
    if (status == PINPOOL_OK &&
        (lseek(shared->file, fixed_size ? (off_t)fixed_size : INT64_MAX, SEEK_SET) < 0 ||
         fcntl(shared->file, F_ADD_SEALS, seals) != 0))
        return cannot_make_memory();
    return status;
}

/* A range that is left is withheld, or belongs to a chunk that the driver refused to unpin. */
void pp_shared_file_close(struct shared_file *shared)
{
    for (struct list *node; (node = list_pop_front(&shared->ranges));)
        free(CONTAINER_OF(node, struct file_range, link));
    if (shared->file >= 0)
        close(shared->file);
    pp_lock_destroy(&shared->lock);
}

/* Needs the lock. */
static pinpool_status place(struct shared_file *shared, struct file_range *range)
{
    struct list *next = shared->ranges.next;
    for (; next != &shared->ranges; next = next->next) {
        const struct file_range *taken = CONTAINER_OF(next, struct file_range, link);
        if (taken->offset - range->offset >= range->size)
            break;
        range->offset = taken->offset + taken->size;
    }
    pinpool_status status = lengthen(shared, range->offset + range->size);
    if (status != PINPOOL_OK)
        return status;
    range->base = pp_shared_map(shared->file, range->offset, range->size, 0);
    if (range->base == MAP_FAILED)
        return pp_refused_mapping(range->size);
    list_push_back(next, &range->link);
    return PINPOOL_OK;
}

pinpool_status pp_shared_file_map(struct shared_file *shared, size_t size, void **base)
{
    struct file_range *range = malloc(sizeof *range);
    if (!range)
        return FAIL_NO_METADATA();
    *range = (struct file_range){.size = size, .withheld_for = NO_LIFETIME};
    lock_acquire(&shared->lock);
    pinpool_status status = place(shared, range);
    lock_release(&shared->lock);
    *base = range->base;
    if (status != PINPOOL_OK)
        free(range);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): the list has it */
}

/* Only its chunk's owner unmaps a range, so it outlasts the lock. */
static struct file_range *range_around(struct shared_file *shared, const void *address)
{
    lock_acquire(&shared->lock);
    struct file_range *range = CONTAINER_OF(shared->ranges.next, struct file_range, link);
    while (!range->base || (uintptr_t)address - (uintptr_t)range->base >= range->size)
        range = CONTAINER_OF(range->link.next, struct file_range, link);
    lock_release(&shared->lock);
    return range;
}

static void drop_pages(const struct shared_file *shared, const struct file_range *range)
{
    if (!shared->fixed_size && !shared->lacks_holes)
        (void)punch_hole(shared->file, range->offset, range->size);
}

/* Needs the lock. */
static void remove_range(struct shared_file *shared, struct file_range *range)
{
    struct list *before = range->link.prev;
    if (shared->lacks_holes && range->link.next == &shared->ranges) {
        size_t end = 0;
        if (before != &shared->ranges) {
            const struct file_range *last = CONTAINER_OF(before, struct file_range, link);
            end = last->offset + last->size;
        }
        if (ftruncate(shared->file, (off_t)end) == 0)
            shared->length = end;
    }
    list_remove(&range->link);
    free(range);
}

/* The range stays in the list until its pages are gone, or they could be its next user's. */
void pp_shared_file_unmap(struct shared_file *shared, void *base)
{
    struct file_range *range = range_around(shared, base);
    size_t size = range->size;
    bool is_withheld = pp_forks_child_shares(range->withheld_for);
    if (!is_withheld)
        drop_pages(shared, range);
    lock_acquire(&shared->lock);
    range->base = NULL;
    if (is_withheld)
        shared->withheld_count++;
    else
        remove_range(shared, range);
    lock_release(&shared->lock);
    munmap(base, size);
}

void pp_shared_file_withhold(struct shared_file *shared, void *base, struct lifetime lifetime)
{
    struct file_range *range = range_around(shared, base);
    range->withheld_for = lifetime_union(range->withheld_for, lifetime);
}

void pp_shared_file_review(struct shared_file *shared)
{
    if (shared->withheld_count == 0)
        return;
    DEFER_CANCELLATION();
    (void)pp_forks_poll();
    lock_acquire(&shared->lock);
    for (struct list *node = shared->ranges.next; node != &shared->ranges;) {
        struct file_range *range = CONTAINER_OF(node, struct file_range, link);
        node = node->next;
        if (range->base || pp_forks_child_shares(range->withheld_for))
            continue;
        drop_pages(shared, range);
        remove_range(shared, range);
        shared->withheld_count--;
    }
    lock_release(&shared->lock);
}

size_t pp_shared_file_stranded(struct shared_file *shared)
{
    if (!shared->lacks_holes)
        return 0;
    lock_acquire(&shared->lock);
    size_t stranded = shared->length;
    LIST_FOR_EACH (node, &shared->ranges)
        stranded -= CONTAINER_OF(node, struct file_range, link)->size;
    lock_release(&shared->lock);
    return stranded;
}

uint64_t pp_shared_file_offset(struct shared_file *shared, const void *address)
{
    const struct file_range *range = range_around(shared, address);
    return range->offset + (size_t)((const char *)address - range->base);
}
