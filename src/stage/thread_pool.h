/*
 * Threads that help a caller with a job: numbered items of some microseconds each, claimed in
 * order. The caller works on its job too, so it gets done even if no helper comes. Helpers never
 * call CUDA.
 *
 * Nothing here takes a lock, so a helper that loses its processor keeps only the item in its hands.
 * Helpers yield between items, which is then where they mostly lose it. Otherwise the caller, once
 * it has nothing else to do, moves that helper to its own processor.
 *
 * Work earns a helper time to spin, and when that is spent it sleeps. Later helpers earn less, so
 * they drop out first, until those left are kept busy. An idle pool takes no processor time.
 */
#ifndef PINPOOL_STAGE_THREAD_POOL_H
#define PINPOOL_STAGE_THREAD_POOL_H

#include "base/clock.h"
#include "config/options.h"

#include <pthread.h>

/* How far allowed items may run ahead of the first unfinished one. */
enum { JOB_WINDOW = 1024 };

/* Reused, and freed only with its pool. Its numbers only grow, so a late helper claims nothing. */
struct job {
    struct job *next;
    struct thread_pool *pool;
    atomic_bool taken;                        /* whoever sets it owns the rest of this group */
    void (*work)(void *context, size_t item); /* read by a helper that holds an item */
    void *context;
    uint64_t first;    /* the number of this job's item 0 */
    uint64_t finished; /* every item below it has */
    int64_t last_look; /* for a late helper */
    unsigned helpers;

    _Alignas(CACHE_LINE) _Atomic uint64_t claimed;
    _Atomic uint64_t allowed;
    _Alignas(CACHE_LINE) _Atomic uint64_t done[JOB_WINDOW]; /* an item's number, plus 1 */
};

struct helper {
    _Alignas(CACHE_LINE) _Atomic(struct job *) job; /* with item, what it took last: only a hint */
    _Atomic uint64_t item;
    atomic_bool is_being_moved;
    struct thread_pool *pool;
    pthread_t thread;
};

/* Starts as {0}. */
struct thread_pool {
    _Atomic(struct job *) jobs; /* only ever added to, at the front */
    _Atomic unsigned wanted;    /* helpers, by all running jobs */
    _Atomic unsigned started;
    atomic_bool is_starting;
    atomic_bool stopping;
    _Atomic int64_t last_wake;
    _Atomic int64_t crowding_end; /* the further ahead, the more often helpers had to give way */
    _Atomic uint32_t asleep;      /* a bit for each helper, and their futex */
    struct helper helpers[MAX_STAGE_THREADS];
};

/* No job is running. */
void pp_thread_pool_destroy(struct thread_pool *pool);

/* Whether other threads have lately wanted the helpers' processors. */
bool pp_thread_pool_is_crowded(const struct thread_pool *pool);

/* Wakes so many helpers. No item is allowed yet. NULL if memory ran out. */
struct job *pp_job_begin(struct thread_pool *pool, void (*work)(void *context, size_t item),
                         void *context, unsigned helpers);
/* Lets the items below count run, as far as the window goes. */
void pp_job_allow(struct job *job, size_t count);
/* Runs an item on this thread, if there is one to claim. */
bool pp_job_work(struct job *job);
/* How many items have finished, with no gap. Their writes are visible to this thread. */
size_t pp_job_finished(struct job *job);
/* For each turn of a caller's idle loop: lends this processor to a helper that holds the job up. */
void pp_job_unblock(struct job *job, const struct backoff *idle);
/* Drops the items that nobody has claimed, and waits for the others. */
void pp_job_end(struct job *job);
/* Runs so many items, and ends the job. */
void pp_job_run(struct job *job, size_t count);

#endif
