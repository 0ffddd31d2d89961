#include "base/lock.h"

#include "base/clock.h"

void pp_lock_init(struct lock *lock, enum lock_rank rank)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
#ifdef __GLIBC__
    /* Most critical sections here are far shorter than a sleep in the kernel. */
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP);
#endif
    pthread_mutex_init(&lock->mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
    lock->rank = rank;
}

void pp_lock_destroy(struct lock *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

void pp_condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void pp_spin_wait(struct spinlock *lock)
{
    for (int spins = 0; spins < 100 && LOAD_RELAXED(&lock->held); spins++)
        relax_processor();
    for (struct backoff backoff = {0}; LOAD_RELAXED(&lock->held);)
        pp_backoff_pause(&backoff, NO_DEADLINE);
}

#ifdef PINPOOL_ASSERTIONS
static _Thread_local unsigned held_ranks;

void pp_lock_note_acquire(enum lock_rank rank)
{
    ASSERT(held_ranks >> rank == 0);
    held_ranks |= 1U << rank;
}

void pp_lock_note_release(enum lock_rank rank)
{
    held_ranks &= ~(1U << rank);
}

void pp_lock_check_before_cuda_call(void)
{
    ASSERT(held_ranks >> (RANK_DRIVER + 1) == 0);
}
#endif
