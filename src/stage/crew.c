#include "stage/crew.h"

#include "base/clock.h"
#include "base/thread.h"

#include <sched.h>

/* A helper that is still inside is on its last slice, and sleeping would take about as long. */
#define SPIN_TIME (300 * MICROSECOND)

static void *serve(void *argument)
{
    struct crew *crew = argument;
    lock_acquire(&crew->lock);
    while (!crew->stopping) {
        if (list_is_empty(&crew->jobs)) {
            pthread_cond_wait(&crew->job_posted, &crew->lock.mutex);
            continue;
        }
        struct job *job = CONTAINER_OF(list_pop_front(&crew->jobs), struct job, link);
        unsigned seat = job->seats_taken++;
        job->helpers_inside++;
        if (job->seats_taken < job->seats) { /* to the back, so that jobs share the helpers */
            list_push_back(&crew->jobs, &job->link);
        }
        lock_release(&crew->lock);
        job->work(job->context, seat);
        lock_acquire(&crew->lock);
        if (--job->helpers_inside == 0) /* the job may be gone from here on */
            pthread_cond_broadcast(&crew->helper_left);
    }
    lock_release(&crew->lock);
    return NULL;
}

void pp_crew_init(struct crew *crew)
{
    *crew = (struct crew){0};
    pp_lock_init(&crew->lock, RANK_CREW);
    pp_condition_init(&crew->job_posted);
    pp_condition_init(&crew->helper_left);
    list_init(&crew->jobs);
}

void pp_crew_destroy(struct crew *crew)
{
    lock_acquire(&crew->lock);
    crew->stopping = true;
    pthread_cond_broadcast(&crew->job_posted);
    lock_release(&crew->lock);
    while (crew->thread_count > 0)
        pthread_join(crew->threads[--crew->thread_count], NULL);
    pthread_cond_destroy(&crew->job_posted);
    pthread_cond_destroy(&crew->helper_left);
    pp_lock_destroy(&crew->lock);
}

static void post(struct crew *crew, struct job *job)
{
    lock_acquire(&crew->lock);
    while (crew->thread_count + 1 < job->seats &&
           pp_thread_start(&crew->threads[crew->thread_count], "pinpool-copy", serve, crew))
        crew->thread_count++;
    list_push_back(&crew->jobs, &job->link);
    lock_release(&crew->lock);
    for (unsigned seat = 1; seat < job->seats; seat++)
        pthread_cond_signal(&crew->job_posted);
}

static void await_helpers(struct crew *crew, struct job *job)
{
    lock_acquire(&crew->lock);
    if (job->seats_taken < job->seats)
        list_remove(&job->link);
    lock_release(&crew->lock);
    for (int64_t until = pp_clock_now() + SPIN_TIME;
         job->helpers_inside > 0 && pp_clock_now() < until;)
        sched_yield();
    lock_acquire(&crew->lock);
    while (job->helpers_inside > 0)
        pthread_cond_wait(&crew->helper_left, &crew->lock.mutex);
    lock_release(&crew->lock);
}

void pp_crew_run(struct crew *crew, struct job *job)
{
    job->seats_taken = 1;
    job->helpers_inside = 0;
    if (job->seats > 1)
        post(crew, job);
    job->work(job->context, 0);
    if (job->seats > 1)
        await_helpers(crew, job);
}
