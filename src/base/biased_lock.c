#include "base/biased_lock.h"

#include "base/clock.h"

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool have_membarrier;

static bool run_membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

static void register_membarrier(void)
{
    have_membarrier = run_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) &&
                      run_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

void pp_biased_setup(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_membarrier);
}

void pp_biased_init(struct biased_lock *lock)
{
    atomic_init(&lock->owner_inside, false);
    atomic_init(&lock->visitor_inside, false);
    lock->owner_fences = !have_membarrier;
}

void pp_biased_announce(struct biased_lock *lock)
{
    atomic_store(&lock->visitor_inside, true);
}

bool pp_biased_barrier(void)
{
    return !have_membarrier || run_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

void pp_biased_await_owner(struct biased_lock *lock)
{
    struct backoff backoff = {0};
    while (atomic_load(&lock->owner_inside))
        pp_backoff_pause(&backoff, NO_DEADLINE);
}

void pp_biased_depart(struct biased_lock *lock)
{
    atomic_store(&lock->visitor_inside, false);
}
