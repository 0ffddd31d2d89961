/*
 * Ranked locks. With assertions on, the order is checked at every acquisition.
 *
 * A lock is a mutex, for sections that may take long. A spinlock is for those of well under a
 * microsecond: its release is a plain store, which halves the cost of a pair. A thread that cannot
 * get one soon yields and then sleeps, so a holder that was preempted gets to run.
 */
#ifndef PINPOOL_BASE_LOCK_H
#define PINPOOL_BASE_LOCK_H

#include "base/util.h"

#include <pthread.h>

/*
 * A thread takes locks in this order, and holds at most one of each rank.
 *
 * A cache hit takes none. A free takes only QUEUE, DEBUG, CACHES, ARENA, HEAP and DECAY, and for an
 * inherited block FORKS; a graph's destructor also GRAPHS. The fork handlers take EXCLUDED, FORKS,
 * REGISTRY and the lock on the list of channel sockets. While any memory is registered, looking up
 * an address inside a block takes REGISTRY. A chunk is unpinned outside GROWTH, because that waits
 * for host functions, which may free.
 */
enum lock_rank {
    /* These may be held across a CUDA call. No cache hit and no free takes one. */
    RANK_LIFECYCLE, /* making the default pool */
    RANK_CHANNEL,   /* one channel's producers and tokens */
    RANK_SEGMENTS,  /* adding a segment to an elastic channel */
    RANK_BORROWERS, /* the list of a pool's elastic channels */
    RANK_GROWTH,    /* pinning, and unmapping granules */
    RANK_POLL,      /* querying events, and dropping timelines */
    RANK_RECORD,    /* the order of one stream's events */
    RANK_DRIVER,    /* looking up the entry points */
    /* These are never held across a CUDA call. */
    RANK_GRAPHS,        /* every pool's uses under capture */
    RANK_TIMELINES,     /* the table of streams */
    RANK_USES,          /* one stream's list */
    RANK_EVENTS,        /* the spare events */
    RANK_WITHHELD,      /* the blocks that are kept for forked children */
    RANK_QUEUE,         /* the wait queue, and each waiter */
    RANK_DEBUG,         /* the quarantine */
    RANK_CACHES,        /* the list of thread caches */
    RANK_ARENA,         /* one arena's slabs */
    RANK_HEAP,          /* chunks, extents and earmarks */
    RANK_DECAY,         /* the sleep of the decay thread, or of the overdraft's */
    RANK_TRACE,         /* what the trace has yet to write; never held across a write */
    RANK_MAP,           /* clearing a chunk's addresses */
    RANK_TRANSFER,      /* a transfer's failure */
    RANK_DEFERRED,      /* the streams named for lazy blocks */
    RANK_SHARED_FILE,   /* the mapped ranges of a channel's file */
    RANK_EXCLUDED,      /* the mappings that children do not get */
    RANK_FORKS,         /* the children that are alive */
    RANK_REGISTRATIONS, /* one pool's memory that is pinned in place */
    RANK_REGISTRY,      /* every pool's ranges of such memory */
};

struct lock {
    pthread_mutex_t mutex;
    enum lock_rank rank;
};

struct spinlock {
    atomic_bool held;
    enum lock_rank rank;
};

#define LOCK_INITIALIZER(rank)                                                                     \
    {                                                                                              \
        PTHREAD_MUTEX_INITIALIZER, rank                                                            \
    }

#ifdef PINPOOL_ASSERTIONS
void pp_lock_note_acquire(enum lock_rank rank);
void pp_lock_note_release(enum lock_rank rank);
void pp_lock_check_before_cuda_call(void);
#else
#define pp_lock_note_acquire(rank) ((void)0)
#define pp_lock_note_release(rank) ((void)0)
#define pp_lock_check_before_cuda_call() ((void)0)
#endif

void pp_lock_init(struct lock *lock, enum lock_rank rank);
void pp_lock_destroy(struct lock *lock);
/* Its timeouts are on the monotonic clock. */
void pp_condition_init(pthread_cond_t *condition);

static inline void lock_acquire(struct lock *lock)
{
    pp_lock_note_acquire(lock->rank);
    pthread_mutex_lock(&lock->mutex);
}

static inline bool lock_try_acquire(struct lock *lock)
{
    if (pthread_mutex_trylock(&lock->mutex) != 0)
        return false;
    pp_lock_note_acquire(lock->rank);
    return true;
}

static inline void lock_release(struct lock *lock)
{
    pp_lock_note_release(lock->rank);
    pthread_mutex_unlock(&lock->mutex);
}

void pp_spin_wait(struct spinlock *lock);

static inline void spin_init(struct spinlock *lock, enum lock_rank rank)
{
    atomic_init(&lock->held, false);
    lock->rank = rank;
}

static inline void spin_acquire(struct spinlock *lock)
{
    pp_lock_note_acquire(lock->rank);
    while (UNLIKELY(atomic_exchange(&lock->held, true)))
        pp_spin_wait(lock);
}

static inline void spin_release(struct spinlock *lock)
{
    pp_lock_note_release(lock->rank);
    /* Release: the next holder sees this one's writes. */
    atomic_store_explicit(&lock->held, false, memory_order_release);
}

#endif
