#include "pool/pool.h"

#include "base/clock.h"
#include "base/thread.h"
#include "pool/background.h"

void pp_decay_tick(pinpool_pool *pool)
{
    pp_tracker_poll(&pool->tracker);
    pp_pool_gather(pool);
    pp_range_age(&pool->arenas.heap);
    pinpool_status status = PINPOOL_OK; /* what fails is tried again at the next tick */
    for (size_t wanted = SIZE_MAX;
         wanted > 0 && status == PINPOOL_OK && !pp_background_is_exiting();)
        status = pp_supply_unmap_batch(&pool->supply, &wanted, TICKS_PER_DECAY + 1);
}

/* Makes no CUDA call. The barrier is the fence that a free lacks between its count and the flag. */
static bool has_work(pinpool_pool *pool)
{
    (void)pp_biased_barrier();
    if (pp_pool_pending_bytes(pool) > 0)
        return true;
    pp_pool_gather(pool);
    return pp_range_idle_bytes(&pool->arenas.heap, NO_SPAN) > 0;
}

/*
 * The flag goes up before the look for work, so a free is either seen, or sees the flag. Only one
 * that is halfway into its cache can be missed, and its block then waits for the next free.
 */
static bool await_tick(pinpool_pool *pool)
{
    struct decay *decay = &pool->decay;
    decay->asleep = true;
    if (!pp_background_is_exiting() && has_work(pool))
        decay->asleep = false;
    lock_acquire(&decay->lock);
    while (decay->asleep && !decay->stopping)
        pthread_cond_wait(&decay->wakeup, &decay->lock.mutex);
    int64_t tick_ms = (pool->settings.decay + TICKS_PER_DECAY - 1) / TICKS_PER_DECAY;
    struct timespec until = pp_clock_timespec(pp_clock_deadline(tick_ms > 0 ? tick_ms : 1));
    while (!decay->stopping &&
           pthread_cond_timedwait(&decay->wakeup, &decay->lock.mutex, &until) == 0) {
    }
    bool goes_on = !decay->stopping;
    lock_release(&decay->lock);
    return goes_on;
}

static void *run(void *pool)
{
    while (await_tick(pool)) {
        if (pp_background_enter()) {
            pp_decay_tick(pool);
            pp_background_leave();
        }
    }
    return NULL;
}

void pp_decay_init(struct decay *decay)
{
    *decay = (struct decay){0};
    pp_lock_init(&decay->lock, RANK_DECAY);
    pp_condition_init(&decay->wakeup);
}

void pp_decay_destroy(struct decay *decay)
{
    lock_acquire(&decay->lock);
    decay->stopping = true;
    pthread_cond_signal(&decay->wakeup);
    lock_release(&decay->lock);
    if (decay->started)
        pthread_join(decay->thread, NULL);
    decay->asleep = false; /* so that nobody takes the lock again */
    pthread_cond_destroy(&decay->wakeup);
    pp_lock_destroy(&decay->lock);
}

void pp_decay_watch(pinpool_pool *pool)
{
    struct decay *decay = &pool->decay;
    if (!pool->supply.source.ops->maps_pieces || pool->settings.decay == DECAY_OFF ||
        pool->supply.pinned_bytes <=
            round_up(pool->supply.reserved_bytes, PIECE_BYTES) + pool->supply.adopted_bytes)
        return;
    pp_background_prepare();
    lock_acquire(&decay->lock);
    if (!decay->started)
        decay->started = pp_thread_start(&decay->thread, "pinpool-decay", run, pool);
    lock_release(&decay->lock);
    pp_decay_wake(decay);
}

void pp_decay_wake(struct decay *decay)
{
    lock_acquire(&decay->lock);
    if (atomic_exchange(&decay->asleep, false))
        pthread_cond_signal(&decay->wakeup);
    lock_release(&decay->lock);
}
