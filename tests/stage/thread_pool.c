/* Jobs and their helpers, with no copy. */
#include "stage/thread_pool.h"

#include "stage/support.h"

#include <sched.h>
#include <stdlib.h>

enum { ITEMS = 3 * JOB_WINDOW };

static struct thread_pool threads;
static unsigned runs[ITEMS];
static _Thread_local bool is_caller;
static atomic_bool helper_has_item;
static atomic_bool helper_may_go;

static void destroy_threads(void *unused)
{
    (void)unused;
    pp_thread_pool_destroy(&threads);
}

static struct job *begin(void (*work)(void *, size_t), unsigned helpers)
{
    if (!is_caller)
        defer(destroy_threads, NULL);
    is_caller = true;
    struct job *job = pp_job_begin(&threads, work, NULL, helpers);
    REQUIRE(job != NULL);
    return job;
}

static void count_run(void *unused, size_t item)
{
    (void)unused;
    if (item >= ITEMS)
        abort(); /* it is an ended job's */
    runs[item]++;
}

TEST(every_item_runs_once_in_each_job)
{
    for (unsigned round = 1; round <= 200; round++) {
        pp_job_run(begin(count_run, round % 5), ITEMS);
        for (size_t i = 0; i < ITEMS; i++)
            REQUIRE(runs[i] == round);
    }
}

TEST(no_item_runs_before_it_is_allowed_or_after_the_end)
{
    struct job *job = begin(count_run, 3);
    pp_job_allow(job, 5);
    while (pp_job_finished(job) < 5)
        (void)pp_job_work(job);
    sleep_ms(20);
    ck_assert(!pp_job_work(job) && runs[5] == 0);
    pp_job_end(job);
    job = begin(count_run, 0);
    pp_job_allow(job, 9);
    pp_job_end(job);
    job = begin(count_run, 3);
    sleep_ms(20);
    ck_assert(!pp_job_work(job));
    pp_job_end(job);
    ck_assert(runs[4] == 1 && runs[8] == 0);
}

static void stall_the_first_helper(void *unused, size_t item)
{
    if (!is_caller && !atomic_exchange(&helper_has_item, true))
        while (!helper_may_go)
            sleep_ms(1);
    count_run(unused, item);
}

static struct job *begin_with_a_stalled_helper(void)
{
    struct job *job = begin(stall_the_first_helper, 1);
    while (!helper_has_item)
        pp_job_allow(job, 2);
    return job;
}

TEST(a_stalled_helper_keeps_only_its_item_and_the_window_holds)
{
    struct job *job = begin_with_a_stalled_helper();
    pp_job_allow(job, ITEMS);
    while (pp_job_work(job)) {
    }
    ck_assert(pp_job_finished(job) == 0 && runs[JOB_WINDOW - 1] == 1 && runs[JOB_WINDOW] == 0);
    helper_may_go = true;
    pp_job_run(job, ITEMS);
    ck_assert(runs[0] == 1 && runs[ITEMS - 1] == 1);
}

static void *release_later(void *unused)
{
    sleep_ms(50);
    helper_may_go = true;
    return unused;
}

TEST(a_job_ends_only_after_its_stalled_helper)
{
    struct job *job = begin_with_a_stalled_helper();
    pthread_t releaser = start_thread(release_later, NULL);
    pp_job_end(job);
    ck_assert_uint_eq(runs[0], 1);
    join_thread(releaser);
}

static int moves;

int __real_pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus);
int __wrap_pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus);

int __wrap_pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus)
{
    if (helper_has_item && CPU_COUNT(cpus) == 1) {
        moves++;
        helper_may_go = true;
    }
    return __real_pthread_setaffinity_np(thread, size, cpus);
}

TEST_WITH(TWO_CPUS, a_helper_that_holds_a_job_up_gets_the_callers_processor_and_keeps_its_affinity)
{
    pp_job_run(begin_with_a_stalled_helper(), 2);
    cpu_set_t mine, its;
    REQUIRE(sched_getaffinity(0, sizeof mine, &mine) == 0 &&
            pthread_getaffinity_np(threads.helpers[0].thread, sizeof its, &its) == 0);
    ck_assert(moves > 0 && CPU_EQUAL(&mine, &its));
}

static atomic_bool yields_are_long;

int __real_sched_yield(void);
int __wrap_sched_yield(void);

int __wrap_sched_yield(void)
{
    if (yields_are_long && !is_caller)
        sleep_ms(1);
    return __real_sched_yield();
}

TEST(helpers_that_keep_giving_way_show_a_crowded_host_until_they_stop)
{
    ck_assert(!pp_thread_pool_is_crowded(&threads));
    yields_are_long = true;
    for (int round = 0; !pp_thread_pool_is_crowded(&threads); round++, sleep_ms(1)) {
        REQUIRE(round < 5000);
        pp_job_run(begin(count_run, 3), 1);
    }
    for (int waited = 0; pp_thread_pool_is_crowded(&threads); waited++, sleep_ms(1))
        REQUIRE(waited < 5000);
}

TEST(idle_helpers_sleep_and_wake_for_the_next_job)
{
    pp_job_run(begin(count_run, 3), ITEMS);
    for (int waited = 0; threads.asleep != 7; waited++, sleep_ms(1))
        REQUIRE(waited < 10000);
    struct job *job = begin_with_a_stalled_helper();
    helper_may_go = true;
    pp_job_end(job);
}
