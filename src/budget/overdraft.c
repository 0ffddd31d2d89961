#include "budget/overdraft.h"

#include "base/background.h"
#include "base/clock.h"
#include "base/thread.h"
#include "binding/watched.h"
#include "budget/miss.h"

enum { TICK_MS = 250 };
/* So much goes at a time, so that the process can exit in between. */
#define STEP_BYTES GIB
#define FIRST_LINGER SECOND
#define LONGEST_LINGER (64 * SECOND)

size_t pp_overdraft_limit(const struct overdraft *overdraft, size_t resident,
                          struct available *available)
{
    const struct backing *backing = overdraft->budget->backing;
    *available = pp_available_memory(overdraft->host->root);
    size_t spare = less(available->bytes, overdraft->host->margin) + resident;
    if (backing->source.ops->maps_granules)
        spare = round_down(spare, GRANULE_BYTES);
    return max_size(backing->max_pinned, min_size(backing->pinned_bytes + spare, backing->ceiling));
}

static size_t idle_bytes(const struct backing *backing)
{
    if (!backing->source.ops->maps_granules)
        return pp_heap_idle(backing->heap, LAST_ARRIVAL).bytes;
    return pp_heap_usage(backing->heap).total_bytes ? pp_range_idle_bytes(backing->heap, ANY_IDLE)
                                                    : 0;
}

static bool host_is_short(const struct host_facts *host)
{
    return pp_available_memory(host->root).bytes < 2 * host->margin;
}

static bool unpin_would_stall(const struct backing *backing, bool uses_in_flight)
{
    return backing->source.ops->unpin_waits_for_gpu &&
           (uses_in_flight || (pp_watched_exist() && pp_watched_are_busy()));
}

/* What fails is tried again at a later tick. */
static void repay(struct budget *budget)
{
    struct backing *backing = budget->backing;
    for (size_t before = SIZE_MAX, excess; (excess = backing_overdraft(backing)) > 0 &&
                                           excess < before && !pp_background_is_exiting();
         before = excess)
        (void)backing->ops->trim(backing, less(idle_bytes(backing), min_size(excess, STEP_BYTES)));
    pp_queue_notify(&budget->queue);
}

/* An unpin beside a busy GPU stalls the program's CUDA calls, so only a shortage is worth that. */
static void tick(struct overdraft *overdraft, int64_t now)
{
    struct budget *budget = overdraft->budget;
    struct backing *backing = budget->backing;
    if (pp_source_is_lost(&backing->source))
        return;
    bool uses_in_flight = pp_tracker_poll(budget->tracker);
    pp_budget_review_withheld(budget);
    pp_caches_gather(budget->caches);
    bool has_idle = idle_bytes(backing) > 0;
    bool may_have_idle = has_idle || budget->borrowers.count > 0;
    overdraft->idle_since = may_have_idle ? earlier(overdraft->idle_since, now) : NO_DEADLINE;
    lock_acquire(&overdraft->lock);
    bool is_due = now - overdraft->linger >= overdraft->idle_since;
    lock_release(&overdraft->lock);
    if (!is_due)
        return;
    overdraft->idle_since = NO_DEADLINE;
    bool is_short = host_is_short(overdraft->host);
    if (!is_short && (!has_idle || unpin_would_stall(backing, uses_in_flight)))
        return;
    lock_acquire(&overdraft->lock);
    overdraft->released_at = now;
    lock_release(&overdraft->lock);
    if (is_short)
        pp_borrowers_trim(&budget->borrowers, 0);
    repay(budget);
}

static bool await_tick(struct overdraft *overdraft)
{
    lock_acquire(&overdraft->lock);
    while (!overdraft->stopping && backing_overdraft(overdraft->budget->backing) == 0) {
        overdraft->idle_since = NO_DEADLINE;
        pthread_cond_wait(&overdraft->wakeup, &overdraft->lock.mutex);
    }
    struct timespec until = pp_clock_timespec(pp_clock_deadline(TICK_MS));
    while (!overdraft->stopping &&
           pthread_cond_timedwait(&overdraft->wakeup, &overdraft->lock.mutex, &until) == 0) {
    }
    bool goes_on = !overdraft->stopping;
    lock_release(&overdraft->lock);
    return goes_on;
}

static void *run(void *overdraft)
{
    while (await_tick(overdraft) && pp_background_enter()) {
        tick(overdraft, pp_clock_now());
        pp_background_leave();
    }
    return NULL;
}

void pp_overdraft_init(struct overdraft *overdraft, struct budget *budget,
                       const struct host_facts *host)
{
    *overdraft = (struct overdraft){
        .budget = budget,
        .host = host,
        .idle_since = NO_DEADLINE,
        .linger = FIRST_LINGER,
    };
    pp_lock_init(&overdraft->lock, RANK_DECAY);
    pp_condition_init(&overdraft->wakeup);
}

void pp_overdraft_destroy(struct overdraft *overdraft)
{
    lock_acquire(&overdraft->lock);
    overdraft->stopping = true;
    pthread_cond_signal(&overdraft->wakeup);
    lock_release(&overdraft->lock);
    if (overdraft->started)
        pthread_join(overdraft->thread, NULL);
    pthread_cond_destroy(&overdraft->wakeup);
    pp_lock_destroy(&overdraft->lock);
}

/* A program that overdraws at each step would otherwise pin the same memory again and again. */
void pp_overdraft_watch(struct overdraft *overdraft, int64_t now)
{
    pp_background_prepare();
    lock_acquire(&overdraft->lock);
    if (overdraft->released_at && now - overdraft->released_at < LONGEST_LINGER)
        overdraft->linger = earlier(4 * overdraft->linger, LONGEST_LINGER);
    else if (overdraft->released_at)
        overdraft->linger = FIRST_LINGER;
    overdraft->released_at = 0;
    if (!overdraft->started)
        overdraft->started = pp_thread_start(&overdraft->thread, "pinpool-repay", run, overdraft);
    pthread_cond_signal(&overdraft->wakeup);
    lock_release(&overdraft->lock);
}
