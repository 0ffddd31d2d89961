/*
 * Each child inherits a writable mapping of an empty file of its own. Linux refuses to seal a file
 * against writing while such a mapping exists, so a seal that succeeds says that the child is gone.
 * Unlike a descriptor, a mapping is nothing that a program closes wholesale.
 */
#include "base/forks.h"

#include "base/cancel.h"
#include "base/descriptor.h"
#include "base/lock.h"

#include <sys/mman.h>

/* A fixed table, because a fork handler may not be able to call malloc. */
enum { MAX_CHILDREN = 1024 };

/* Odd during a fork, when nobody can tell whether the child has a block. */
static _Atomic uint32_t epoch;
static atomic_bool is_followed;

static struct lock lock = LOCK_INITIALIZER(RANK_FORKS); /* guards the rest, and spans a fork */
static struct child {
    int file; /* with -1, the child counts as running for good */
    uint32_t first_epoch;
    uint32_t last_epoch;
} children[MAX_CHILDREN]; /* the last entry takes all that do not fit */
static size_t count;
static uint64_t exited_count;
static void *mapping = MAP_FAILED; /* for the child that is being forked */

static void close_if_open(int *file)
{
    if (*file >= 0)
        close(*file);
    *file = -1;
}

static void end_epoch(void)
{
    epoch = (epoch + 1) % (1U << EPOCH_BITS);
}

static bool is_unmapped(int file)
{
    return file >= 0 && fcntl(file, F_ADD_SEALS, F_SEAL_WRITE) == 0;
}

static void forget_exited_children(void)
{
    for (size_t i = count; i-- > 0;) {
        if (is_unmapped(children[i].file)) {
            close(children[i].file);
            children[i] = children[--count];
            exited_count++;
        }
    }
}

static void add_child(void)
{
    if (count == MAX_CHILDREN) {
        close_if_open(&children[count - 1].file);
        children[count - 1].last_epoch = epoch;
        return;
    }
    int file = above_standard_files(memfd_create("pinpool-child", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (file >= 0)
        mapping = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    /* A kernel that only imitates Linux might allow the seal even now. */
    if (mapping == MAP_FAILED || is_unmapped(file))
        close_if_open(&file);
    children[count++] = (struct child){file, epoch, epoch};
}

/* The handlers bypass the check of ranks, since other modules' hold their own locks meanwhile. */
static void before_fork(void)
{
    DEFER_CANCELLATION();
    pthread_mutex_lock(&lock.mutex);
    end_epoch();
    forget_exited_children();
    if (is_followed)
        add_child();
}

static void resume_parent(void)
{
    if (mapping != MAP_FAILED)
        munmap(mapping, 1);
    mapping = MAP_FAILED;
    end_epoch();
    pthread_mutex_unlock(&lock.mutex);
}

static void enter_child(void)
{
    DEFER_CANCELLATION();
    while (count > 0)
        close_if_open(&children[--count].file);
    mapping = MAP_FAILED;
    is_followed = false;
    end_epoch();
    pthread_mutex_unlock(&lock.mutex);
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(before_fork, resume_parent, enter_child);
}

uint32_t pp_forks_epoch(void)
{
    if (UNLIKELY(!is_followed)) {
        lock_acquire(&lock); /* so that a fork that has missed the flag is over */
        is_followed = true;
        lock_release(&lock);
    }
    return epoch;
}

uint64_t pp_forks_poll(void)
{
    DEFER_CANCELLATION();
    lock_acquire(&lock);
    forget_exited_children();
    uint64_t result = exited_count;
    lock_release(&lock);
    return result;
}

bool pp_forks_child_shares(struct lifetime lifetime)
{
    if (lifetime.born == lifetime.freed && lifetime.freed % 2 == 0)
        return false;
    bool shares = false;
    lock_acquire(&lock);
    for (const struct child *child = children; child < children + count && !shares; child++)
        shares = lifetime.born <= child->last_epoch && child->first_epoch <= lifetime.freed;
    lock_release(&lock);
    return shares;
}
