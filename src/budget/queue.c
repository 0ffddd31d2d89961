#include "budget/queue.h"

#include "budget/take.h"

/* Every static function here needs the queue's lock. */

static struct request *request_at(struct list *node)
{
    return CONTAINER_OF(node, struct request, waiter.link);
}

static void wake(struct waiter *waiter)
{
    waiter->is_woken = true;
    pthread_cond_signal(&waiter->wakeup);
}

static void wake_first(struct wait_queue *queue)
{
    LIST_FOR_EACH (node, &queue->waiters) {
        if (request_at(node)->waiter.verdict == NO_ROOM_YET) {
            wake(&request_at(node)->waiter);
            return;
        }
    }
}

/* It stays in the list until its own thread leaves, which keeps the pool from being destroyed. */
static void settle(struct request *request, pinpool_status verdict)
{
    request->waiter.verdict = verdict;
    pp_plan_drop(&request->waiter.plan, request->budget->backing->heap);
    wake(&request->waiter);
}

/* Whether unpinning withheld blocks would make room, once what lies beside them is back. */
static bool can_replace_withheld(const struct request *request, struct need need)
{
    const struct budget *budget = request->budget;
    if (budget->withheld.bytes == 0 || !request_may_unpin_withheld(request))
        return false;
    uint64_t staying = BLOCK_HELD | (request_waits_for_frees(request) ? 0 : BLOCK_LIVE);
    need.headroom_only = true;
    need.shape.arrival = BEFORE_TAKEN;
    return pp_fit_find(budget->backing->heap, &need, staying & ~BLOCK_HELD_BY_CHILD, NULL) &&
           !pp_fit_find(budget->backing->heap, &need, staying, NULL);
}

/* In this order: an unpin in between takes the first hope away, and gives the plan its headroom. */
static bool has_hope(struct request *request, const struct need *need, int64_t now)
{
    struct waiter *waiter = &request->waiter;
    bool can_replace = can_replace_withheld(request, *need);
    return pp_plan_review(&waiter->plan, request->budget->backing->heap, need, waiter->standing,
                          now) ||
           can_replace;
}

static bool review(struct request *request, struct standing standing, int64_t now)
{
    struct waiter *waiter = &request->waiter;
    if (now < waiter->next_review && standing.is_first == waiter->standing.is_first &&
        standing.may_take == waiter->standing.may_take)
        return true;
    if (standing.is_first && !waiter->standing.is_first)
        wake(waiter);
    waiter->standing = standing;
    waiter->next_review = now + REVIEW_PERIOD;
    struct need need = request_need(request);
    /* A block that became withheld during the first look was missed by both of its questions. */
    for (int looks = 0; looks < 2; looks++) {
        if (has_hope(request, &need, now))
            return true;
    }
    return false;
}

/*
 * Only its own thread takes a slice, which would look pending although no stream has it yet. And a
 * waiter in the middle of its step may be growing into its earmark, so others do not review it.
 */
static pinpool_status judge(struct request *request, struct standing standing, bool is_own,
                            int64_t now)
{
    const struct waiter *waiter = &request->waiter;
    if (waiter->has_waited && request->cancellations != request->budget->queue.cancellations)
        return PINPOOL_ERR_CANCELLED;
    bool takes = standing.may_take && (is_own || request->kind != REQUEST_SLICE);
    pinpool_status verdict = takes ? pp_take_anywhere(request) : NO_ROOM_YET;
    if (verdict != NO_ROOM_YET || (waiter->last_seen == NO_DEADLINE && !is_own))
        return verdict;
    if (standing.is_absent && now >= request->deadline)
        return PINPOOL_ERR_TIMEOUT;
    bool may_overdraw = backing_may_overdraw(request->budget->backing) && !waiter->host_is_full;
    return review(request, standing, now) || may_overdraw ? NO_ROOM_YET : PINPOOL_ERR_BUDGET;
}

pinpool_status pp_queue_serve(struct request *own, int64_t now)
{
    struct wait_queue *queue = &own->budget->queue;
    lock_acquire(&queue->lock);
    own->waiter.last_seen = NO_DEADLINE;
    pp_caches_gather(own->budget->caches);
    bool is_first = true;
    bool has_turn = true;
    LIST_FOR_EACH (node, &queue->waiters) {
        struct request *request = request_at(node);
        struct waiter *waiter = &request->waiter;
        if (waiter->verdict != NO_ROOM_YET)
            continue;
        struct standing standing = {
            .waits_for_frees = request_waits_for_frees(request),
            .is_first = is_first,
            .may_take = has_turn || !request_waits_for_frees(request),
            .is_absent = now - 2 * REVIEW_PERIOD > waiter->last_seen,
        };
        pinpool_status verdict = judge(request, standing, request == own, now);
        if (verdict != NO_ROOM_YET) {
            settle(request, verdict);
            continue;
        }
        is_first = false;
        has_turn &= standing.is_absent && waiter->plan.firm.is_taken;
    }
    own->waiter.is_woken = false;
    own->standing = own->waiter.standing;
    pinpool_status verdict = own->waiter.verdict;
    lock_release(&queue->lock);
    return pp_request_explain(own, verdict);
}

pinpool_status pp_queue_end_step(struct request *request, int64_t now)
{
    struct wait_queue *queue = &request->budget->queue;
    struct waiter *waiter = &request->waiter;
    lock_acquire(&queue->lock);
    waiter->last_seen = now;
    if (waiter->verdict == NO_ROOM_YET && now >= request->deadline)
        settle(request, PINPOOL_ERR_TIMEOUT);
    pinpool_status verdict = waiter->verdict;
    if (verdict == NO_ROOM_YET && !waiter->has_waited) {
        waiter->has_waited = true;
        queue->total_waits++;
    }
    lock_release(&queue->lock);
    return pp_request_explain(request, verdict);
}

void pp_queue_note_full_host(struct request *request)
{
    lock_acquire(&request->budget->queue.lock);
    request->waiter.host_is_full = true;
    request->waiter.next_review = 0;
    lock_release(&request->budget->queue.lock);
}

void pp_queue_init(struct wait_queue *queue)
{
    *queue = (struct wait_queue){.last_arrival = AFTER_TAKEN};
    pp_lock_init(&queue->lock, RANK_QUEUE);
    list_init(&queue->waiters);
}

void pp_queue_destroy(struct wait_queue *queue)
{
    pp_lock_destroy(&queue->lock);
}

void pp_queue_notify(struct wait_queue *queue)
{
    lock_acquire(&queue->lock);
    wake_first(queue);
    lock_release(&queue->lock);
}

void pp_queue_cancel(struct wait_queue *queue)
{
    lock_acquire(&queue->lock);
    queue->cancellations++;
    LIST_FOR_EACH (node, &queue->waiters)
        wake(&request_at(node)->waiter);
    lock_release(&queue->lock);
}

struct queue_usage pp_queue_usage(struct wait_queue *queue)
{
    lock_acquire(&queue->lock);
    struct queue_usage usage = {.length = queue->length, .total_waits = queue->total_waits};
    LIST_FOR_EACH (node, &queue->waiters)
        usage.waiting += request_at(node)->waiter.has_waited;
    lock_release(&queue->lock);
    return usage;
}

void pp_queue_join(struct request *request, struct request *outer)
{
    struct wait_queue *queue = &request->budget->queue;
    request->is_queued = true;
    request->cache = NULL;
    request->waiter = (struct waiter){
        .verdict = NO_ROOM_YET, .plan.since = request->started, .last_seen = request->started};
    pp_condition_init(&request->waiter.wakeup);
    lock_acquire(&queue->lock);
    request->shape.arrival = outer ? outer->shape.arrival : ++queue->last_arrival;
    list_push_back(outer ? &outer->waiter.link : &queue->waiters, &request->waiter.link);
    queue->length++;
    lock_release(&queue->lock);
}

bool pp_queue_is_due(struct request *request, int64_t now)
{
    lock_acquire(&request->budget->queue.lock);
    bool is_due = request->waiter.is_woken || now >= request->waiter.last_seen + REVIEW_PERIOD;
    lock_release(&request->budget->queue.lock);
    return is_due || now >= request->deadline;
}

void pp_queue_rest(struct request *request, int64_t until)
{
    struct lock *lock = &request->budget->queue.lock;
    struct timespec time = pp_clock_timespec(until);
    lock_acquire(lock);
    if (!request->waiter.is_woken && until > 0)
        (void)pthread_cond_timedwait(&request->waiter.wakeup, &lock->mutex, &time);
    lock_release(lock);
}

void pp_queue_leave(struct request *request)
{
    struct wait_queue *queue = &request->budget->queue;
    lock_acquire(&queue->lock);
    pp_plan_drop(&request->waiter.plan, request->budget->backing->heap);
    list_remove(&request->waiter.link);
    queue->length--;
    wake_first(queue);
    lock_release(&queue->lock);
    pthread_cond_destroy(&request->waiter.wakeup);
}
