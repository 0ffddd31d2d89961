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

/* A thread takes locks in this order, and holds at most one of each rank. */
enum lock_rank {
    /* These may be held across a CUDA call. No cache hit and no free takes one. */
    RANK_LIFECYCLE,
    RANK_CHANNEL,
    RANK_SEGMENTS,
    RANK_BORROWERS,
    RANK_GROWTH,
    RANK_POLL,
    RANK_RECORD,
    RANK_DRIVER,
    /* These are never held across a CUDA call. */
    RANK_GRAPHS,
    RANK_TIMELINES,
    RANK_USES,
    RANK_EVENTS,
    RANK_WITHHELD,
    RANK_QUEUE,
    RANK_DEBUG,
    RANK_CACHES,
    RANK_ARENA,
    RANK_HEAP,
    RANK_DECAY,
    RANK_TRACE,
    RANK_MAP,
    RANK_THREAD_POOL,
    RANK_TRANSFER,
    RANK_DEFERRED,
    RANK_SHARED_FILE,
    RANK_EXCLUDED,
    RANK_FORKS,
    RANK_REGISTRATIONS,
    RANK_REGISTRY,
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
