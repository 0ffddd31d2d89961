/*
 * The thread that gives idle pieces back, on the vmm source.
 *
 * It works in ticks of a quarter of the decay time. Each tick retires completed uses, empties the
 * caches, makes the idle pieces older, and unmaps those that have been idle for four whole ticks.
 * With nothing pending and nothing idle it sleeps. Frees then take the slow way, and one wakes it.
 */
#ifndef PINPOOL_POOL_DECAY_H
#define PINPOOL_POOL_DECAY_H

#include "base/lock.h"

#include <pinpool.h>

enum { TICKS_PER_DECAY = 4 };

struct decay {
    atomic_bool asleep; /* every free reads this */
    struct lock lock;   /* RANK_DECAY: guards the rest */
    pthread_cond_t wakeup;
    bool started;
    bool stopping;
    pthread_t thread;
};

void pp_decay_init(struct decay *decay);
/* The thread is gone afterwards. */
void pp_decay_destroy(struct decay *decay);

/* After growth: starts the thread if the pool needs one, or wakes it. A failed start is retried. */
void pp_decay_watch(pinpool_pool *pool);
void pp_decay_wake(struct decay *decay);
/* One tick's work, for a pool that has mapped something. */
void pp_decay_tick(pinpool_pool *pool);

#endif
