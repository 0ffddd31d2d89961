#include "budget/overdraft.h"

#include "base/background.h"
#include "base/clock.h"
#include "base/thread.h"
#include "binding/watched.h"

enum { TICK_MS = 250 };
#define FIRST_LINGER SECOND
#define LONGEST_LINGER (64 * SECOND)

size_t pp_overdraft_limit(const struct overdraft *overdraft, struct available available,
                          size_t resident)
{
    const struct backing *backing = overdraft->backing;
    size_t spare = less(available.bytes, overdraft->host->margin) + resident;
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

/* An unpin beside a busy GPU stalls the program's CUDA calls, so only a shortage is worth it. */
static bool may_unpin_now(const struct overdraft *overdraft, bool uses_in_flight)
{
    const struct host_facts *host = overdraft->host;
    bool stalls = overdraft->backing->source.ops->unpin_waits_for_gpu &&
                  (uses_in_flight || (pp_watched_exist() && pp_watched_are_busy()));
    return !stalls || pp_available_memory(host->root).bytes < 2 * host->margin;
}

void pp_overdraft_tick(struct overdraft *overdraft, int64_t now)
{
    struct backing *backing = overdraft->backing;
    if (pp_source_is_lost(&backing->source))
        return;
    bool uses_in_flight = pp_tracker_poll(overdraft->tracker);
    pp_caches_gather(overdraft->caches);
    size_t idle = idle_bytes(backing);
    size_t excess = backing_overdraft(backing);
    overdraft->idle_since = idle && excess ? earlier(overdraft->idle_since, now) : NO_DEADLINE;
    lock_acquire(&overdraft->lock);
    bool is_due = now - overdraft->linger >= overdraft->idle_since;
    lock_release(&overdraft->lock);
    if (!is_due || !may_unpin_now(overdraft, uses_in_flight))
        return;
    overdraft->idle_since = NO_DEADLINE;
    lock_acquire(&overdraft->lock);
    overdraft->released_at = now;
    lock_release(&overdraft->lock);
    (void)backing->ops->trim(backing, less(idle, excess)); /* what fails is tried again */
}

static bool await_tick(struct overdraft *overdraft)
{
    lock_acquire(&overdraft->lock);
    while (!overdraft->stopping && backing_overdraft(overdraft->backing) == 0) {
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
        pp_overdraft_tick(overdraft, pp_clock_now());
        pp_background_leave();
    }
    return NULL;
}

void pp_overdraft_init(struct overdraft *overdraft, struct backing *backing,
                       struct cache_set *caches, struct tracker *tracker,
                       const struct host_facts *host)
{
    *overdraft = (struct overdraft){
        .backing = backing,
        .caches = caches,
        .tracker = tracker,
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
