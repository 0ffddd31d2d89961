#include "stage/thread_pool.h"

#include "base/thread.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* How long a helper may spin: after waking, which itself takes about that, and at the most. */
#define FIRST_SPIN (30 * MICROSECOND)
#define MAX_SPIN (300 * MICROSECOND)
/* Shorter than any scheduler's time slice. */
#define YIELD_PERIOD (400 * MICROSECOND)
/* Helpers that have dropped out are tried again after this. Waking them costs the caller. */
#define WAKE_PERIOD MILLISECOND
/* A yield that takes this long has given the processor to another thread's work. */
#define LONG_YIELD (500 * MICROSECOND)
/* Crowding takes five long yields in a row to pass the threshold, and then lasts until it falls. */
#define CROWDING_STEP (5 * MILLISECOND)
#define CROWDING_THRESHOLD (100 * MILLISECOND)
#define MAX_CROWDING (400 * MILLISECOND)
/* Several items take this long. */
#define LATE (50 * MICROSECOND)

static bool run_item(struct job *job, struct helper *helper)
{
    uint64_t item = job->claimed;
    do {
        if (item >= job->allowed)
            return false;
    } while (!atomic_compare_exchange_weak(&job->claimed, &item, item + 1));
    if (helper) {
        STORE_RELAXED(&helper->item, item);
        STORE_RELAXED(&helper->job, job);
    }
    job->work(job->context, (size_t)(item - job->first));
    job->done[item % JOB_WINDOW] = item + 1;
    return true;
}

/* It looks first at the job after its last, so that every caller gets help. */
static bool run_any_item(struct helper *helper)
{
    struct thread_pool *pool = helper->pool;
    if (helper - pool->helpers >= pool->wanted)
        return false;
    struct job *last = LOAD_RELAXED(&helper->job);
    struct job *first = last && last->next ? last->next : pool->jobs;
    struct job *job = first;
    while (!run_item(job, helper)) {
        job = job->next ? job->next : pool->jobs;
        if (job == first)
            return false;
    }
    return true;
}

/* It may miss work that comes just now, which costs only speed. */
static void sleep_until_woken(struct helper *helper)
{
    struct thread_pool *pool = helper->pool;
    uint32_t bit = 1U << (helper - pool->helpers);
    pool->asleep |= bit;
    for (uint32_t seen; ((seen = pool->asleep) & bit) && !pool->stopping;)
        syscall(SYS_futex, &pool->asleep, FUTEX_WAIT_BITSET_PRIVATE, seen, NULL, NULL, bit);
}

static void wake(struct thread_pool *pool, uint32_t bits)
{
    pool->asleep &= ~bits;
    syscall(SYS_futex, &pool->asleep, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

/* The first helper is the last to drop out, so if it sleeps there was no work at all. */
static void wake_wanted(struct thread_pool *pool)
{
    uint32_t bits = pool->asleep & ((1U << min_size(pool->wanted, MAX_STAGE_THREADS - 1)) - 1);
    int64_t now = bits ? pp_clock_now() : 0;
    if ((bits & 1) || (bits && now - LOAD_RELAXED(&pool->last_wake) >= WAKE_PERIOD)) {
        STORE_RELAXED(&pool->last_wake, now);
        wake(pool, bits);
    }
}

/* Helpers touch the program's memory, whose faults the program may handle. */
static void take_fault_signals(void)
{
    sigset_t faults;
    sigemptyset(&faults);
    sigaddset(&faults, SIGSEGV);
    sigaddset(&faults, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &faults, NULL);
}

/* Racing helpers may lose a step. */
static void note_crowding(struct thread_pool *pool, int64_t now)
{
    int64_t left = LOAD_RELAXED(&pool->crowding_end) - now;
    STORE_RELAXED(&pool->crowding_end,
                  now + earlier(2 * (left > 0 ? left : 0) + CROWDING_STEP, MAX_CROWDING));
}

bool pp_thread_pool_is_crowded(const struct thread_pool *pool)
{
    return LOAD_RELAXED(&pool->crowding_end) - pp_clock_now() > CROWDING_THRESHOLD;
}

/* Gives the time afterwards. */
static int64_t yield_processor(struct thread_pool *pool)
{
    int64_t before = pp_clock_now();
    sched_yield();
    int64_t now = pp_clock_now();
    if (now - before >= LONG_YIELD)
        note_crowding(pool, now);
    return now;
}

static void *help(void *argument)
{
    struct helper *helper = argument;
    take_fault_signals();
    int64_t rank = helper - helper->pool->helpers + 1;
    int64_t spin = FIRST_SPIN;
    for (int64_t then = pp_clock_now(), yielded = then; !helper->pool->stopping;) {
        bool has_worked = run_any_item(helper);
        if (!has_worked && spin <= 0) {
            sleep_until_woken(helper);
            spin = FIRST_SPIN;
            then = yielded = pp_clock_now();
            continue;
        }
        bool yields = !has_worked || then - yielded >= YIELD_PERIOD;
        int64_t now = yields ? yield_processor(helper->pool) : pp_clock_now();
        spin = earlier(spin + (has_worked ? 2 * (now - then) / rank : then - now), MAX_SPIN);
        then = now;
        yielded = yields ? now : yielded;
    }
    return NULL;
}

/* A caller that finds another doing this goes on with the helpers that there are. */
static void start_helpers(struct thread_pool *pool, unsigned count)
{
    if (pool->started >= count || atomic_exchange(&pool->is_starting, true))
        return;
    for (; pool->started < count; pool->started++) {
        struct helper *helper = &pool->helpers[pool->started];
        helper->pool = pool;
        if (!pp_thread_start(&helper->thread, "pinpool-copy", help, helper))
            break;
    }
    pool->is_starting = false;
}

void pp_thread_pool_destroy(struct thread_pool *pool)
{
    pool->stopping = true;
    wake(pool, UINT32_MAX);
    for (unsigned i = 0; i < pool->started; i++)
        pthread_join(pool->helpers[i].thread, NULL);
    for (struct job *next = pool->jobs; next;) {
        struct job *job = next;
        next = job->next;
        free(job);
    }
}

static struct job *take_job(struct thread_pool *pool)
{
    for (struct job *job = pool->jobs; job; job = job->next) {
        if (!atomic_exchange(&job->taken, true))
            return job;
    }
    struct job *job = aligned_alloc(CACHE_LINE, sizeof *job);
    if (!job)
        return NULL;
    *job = (struct job){.next = pool->jobs, .pool = pool, .taken = true};
    while (!atomic_compare_exchange_weak(&pool->jobs, &job->next, job)) {
    }
    return job;
}

struct job *pp_job_begin(struct thread_pool *pool, void (*work)(void *context, size_t item),
                         void *context, unsigned helpers)
{
    struct job *job = take_job(pool);
    if (!job)
        return NULL;
    job->work = work;
    job->context = context;
    job->first = job->finished = job->allowed;
    job->helpers = helpers;
    pool->wanted += helpers;
    start_helpers(pool, helpers);
    if (helpers > 0)
        wake_wanted(pool);
    return job;
}

void pp_job_allow(struct job *job, size_t count)
{
    uint64_t allowed = job->first + min_size(count, job->finished - job->first + JOB_WINDOW);
    if (allowed > job->allowed)
        job->allowed = allowed;
    if (job->helpers > 0 && job->claimed + 1 < allowed)
        wake_wanted(job->pool);
}

bool pp_job_work(struct job *job)
{
    return run_item(job, NULL);
}

size_t pp_job_finished(struct job *job)
{
    while (job->done[job->finished % JOB_WINDOW] == job->finished + 1)
        job->finished++;
    return (size_t)(job->finished - job->first);
}

static int64_t processor_time(pthread_t thread)
{
    clockid_t clock;
    struct timespec time = {0};
    if (pthread_getcpuclockid(thread, &clock) == 0)
        clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static bool is_running(pthread_t thread)
{
    int64_t before = processor_time(thread);
    return processor_time(thread) != before;
}

/* Narrowing a thread's affinity moves it, and widening that again leaves it where it is. */
static bool move_here(struct helper *helper)
{
    cpu_set_t its;
    cpu_set_t here;
    size_t cpu = (size_t)sched_getcpu();
    if (cpu >= CPU_SETSIZE || atomic_exchange(&helper->is_being_moved, true))
        return false;
    CPU_ZERO(&here);
    CPU_SET(cpu, &here);
    bool moves = pthread_getaffinity_np(helper->thread, sizeof its, &its) == 0 &&
                 CPU_ISSET(cpu, &its) &&
                 pthread_setaffinity_np(helper->thread, sizeof here, &here) == 0;
    if (moves)
        (void)pthread_setaffinity_np(helper->thread, sizeof its, &its);
    helper->is_being_moved = false;
    return moves;
}

/* A sleep hands the processor over for certain, which a yield does not. */
void pp_job_unblock(struct job *job, const struct backoff *idle)
{
    struct thread_pool *pool = job->pool;
    int64_t now = pp_clock_now();
    if (now - idle->started < LATE || now - job->last_look < LATE)
        return;
    job->last_look = now;
    (void)pp_job_finished(job);
    for (struct helper *helper = pool->helpers; helper < pool->helpers + pool->started; helper++) {
        if (LOAD_RELAXED(&helper->job) == job && LOAD_RELAXED(&helper->item) == job->finished &&
            !is_running(helper->thread) && move_here(helper))
            pp_clock_sleep_until(now + LATE);
    }
}

void pp_job_end(struct job *job)
{
    uint64_t claimed = atomic_exchange(&job->claimed, job->allowed);
    for (struct backoff idle = {0}; job->first + pp_job_finished(job) < claimed;) {
        pp_backoff_spin(&idle, NO_DEADLINE);
        pp_job_unblock(job, &idle);
    }
    job->pool->wanted -= job->helpers;
    job->taken = false;
}

void pp_job_run(struct job *job, size_t count)
{
    for (struct backoff idle = {0}; pp_job_finished(job) < count;) {
        pp_job_allow(job, count);
        if (pp_job_work(job)) {
            idle.started = 0;
            continue;
        }
        pp_backoff_spin(&idle, NO_DEADLINE);
        pp_job_unblock(job, &idle);
    }
    pp_job_end(job);
}
