/*
 * Threads that help with transfers. A caller always works on its own job too, so a job gets done
 * even if every helper is busy, or none could be started.
 */
#ifndef PINPOOL_STAGE_CREW_H
#define PINPOOL_STAGE_CREW_H

#include "base/list.h"
#include "base/lock.h"
#include "pool/options.h"

struct crew {
    struct lock lock; /* RANK_CREW: guards the rest, and the jobs */
    pthread_cond_t job_posted;
    pthread_cond_t helper_left;
    struct list jobs; /* with a seat still free */
    pthread_t threads[MAX_STAGE_THREADS];
    unsigned thread_count;
    bool stopping;
};

/* The caller sets the first three. */
struct job {
    void (*work)(void *context, unsigned seat);
    void *context;
    unsigned seats;
    unsigned seats_taken;
    _Atomic unsigned helpers_inside;
    struct list link;
};

void pp_crew_init(struct crew *crew);
/* No job is running. */
void pp_crew_destroy(struct crew *crew);
/* Runs seat 0 here, and others on the helpers that come meanwhile. Returns when all have left. */
void pp_crew_run(struct crew *crew, struct job *job);

#endif
