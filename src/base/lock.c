#include "base/lock.h"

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
