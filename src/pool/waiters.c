#include "pool/waiters.h"

#include "base/clock.h"

static struct waiter *waiter_at(struct list *node)
{
    return CONTAINER_OF(node, struct waiter, link);
}

/* The three wake functions need the lock. */
static void wake(struct waiter *waiter)
{
    waiter->woken = true;
    pthread_cond_signal(&waiter->wakeup);
}

static void wake_first(struct waiters *waiters)
{
    if (!list_is_empty(&waiters->line))
        wake(waiter_at(waiters->line.next));
}

static void wake_impatient_followers(struct waiters *waiters)
{
    LIST_FOR_EACH (node, &waiters->line) {
        if (node != waiters->line.next && !waiter_at(node)->patient)
            wake(waiter_at(node));
    }
}

void pp_waiters_init(struct waiters *waiters)
{
    *waiters = (struct waiters){0};
    pp_lock_init(&waiters->lock, RANK_WAITERS);
    list_init(&waiters->line);
}

void pp_waiters_destroy(struct waiters *waiters)
{
    pp_lock_destroy(&waiters->lock);
}

void pp_waiters_notify(struct waiters *waiters)
{
    lock_acquire(&waiters->lock);
    wake_first(waiters);
    lock_release(&waiters->lock);
}

void pp_waiters_cancel(struct waiters *waiters)
{
    lock_acquire(&waiters->lock);
    waiters->cancellations++;
    LIST_FOR_EACH (node, &waiters->line)
        wake(waiter_at(node));
    lock_release(&waiters->lock);
}

size_t pp_waiters_usage(struct waiters *waiters, uint64_t *total)
{
    lock_acquire(&waiters->lock);
    size_t count = waiters->count;
    *total = waiters->total;
    lock_release(&waiters->lock);
    return count;
}

void pp_waiter_join(struct waiters *waiters, struct waiter *waiter)
{
    pp_condition_init(&waiter->wakeup);
    lock_acquire(&waiters->lock);
    if (!waiter->patient)
        wake_first(waiters);
    waiter->since = ++waiters->clock;
    list_push_back(&waiters->line, &waiter->link);
    waiters->count++;
    waiters->total++;
    lock_release(&waiters->lock);
}

enum turn pp_waiter_begin_turn(struct waiters *waiters, struct waiter *waiter)
{
    enum turn turn = TURN_NONE;
    lock_acquire(&waiters->lock);
    waiter->woken = false;
    if (waiter->cancellations != waiters->cancellations)
        turn = TURN_CANCELLED;
    else if (waiters->line.next == &waiter->link)
        turn = TURN_FIRST;
    else if (!waiter->patient && waiters->first_miss > waiter->since)
        turn = TURN_LEFTOVERS;
    if (turn != TURN_NONE)
        waiter->since = ++waiters->clock;
    lock_release(&waiters->lock);
    return turn;
}

void pp_waiter_rest(struct waiters *waiters, struct waiter *waiter, enum turn turn, int64_t until)
{
    struct timespec time = pp_clock_timespec(until);
    lock_acquire(&waiters->lock);
    /* If memory came back during its attempt, the first has not had its chance at that yet. */
    if (turn == TURN_FIRST && !waiter->woken) {
        waiters->first_miss = waiter->since;
        wake_impatient_followers(waiters);
    }
    if (!waiter->woken && until > 0)
        (void)pthread_cond_timedwait(&waiter->wakeup, &waiters->lock.mutex, &time);
    lock_release(&waiters->lock);
}

void pp_waiter_leave(struct waiters *waiters, struct waiter *waiter)
{
    lock_acquire(&waiters->lock);
    list_remove(&waiter->link);
    waiters->count--;
    waiters->first_miss = 0;
    wake_first(waiters);
    lock_release(&waiters->lock);
    pthread_cond_destroy(&waiter->wakeup);
}
