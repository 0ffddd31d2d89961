/*
 * A lock that costs its one owner no atomic instruction, and a visitor a system call.
 *
 * Each side raises its own flag and then reads the other's, which is only sound with a full fence
 * between the two on both sides. The visitor's membarrier(2) runs that fence on every thread of the
 * process, so the owner needs none of its own. Where the kernel refuses membarrier, the owner pays
 * for a real one. The owner never waits: it is turned away, and takes another path.
 */
#ifndef PINPOOL_BASE_BIASED_LOCK_H
#define PINPOOL_BASE_BIASED_LOCK_H

#include "base/util.h"

struct biased_lock {
    atomic_bool owner_inside;
    atomic_bool visitor_inside;
    bool owner_fences;
};

/* Prepares the process. Call it before the first pp_biased_init; it can take milliseconds once. */
void pp_biased_setup(void);
void pp_biased_init(struct biased_lock *lock);

static inline void biased_leave(struct biased_lock *lock)
{
    /* Release: a visitor that sees the flag down sees the owner's writes. */
    atomic_store_explicit(&lock->owner_inside, false, memory_order_release);
}

static inline bool biased_try_enter(struct biased_lock *lock)
{
    if (UNLIKELY(lock->owner_fences)) {
        atomic_store(&lock->owner_inside, true);
    } else {
        STORE_RELAXED(&lock->owner_inside, true);
        atomic_signal_fence(memory_order_seq_cst);
    }
    if (LIKELY(!atomic_load(&lock->visitor_inside)))
        return true;
    biased_leave(lock);
    return false;
}

/*
 * A visit has four steps, so that one barrier serves many locks: announce on each, one barrier,
 * then await and depart on each. Visitors must exclude each other. If the barrier gives false, the
 * visitor may only depart.
 */
void pp_biased_announce(struct biased_lock *lock);
bool pp_biased_barrier(void);
void pp_biased_await_owner(struct biased_lock *lock);
void pp_biased_depart(struct biased_lock *lock);

#endif
