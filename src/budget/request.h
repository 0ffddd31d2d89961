/* A request for room: a block that missed the thread's cache, a reserve, or memory pinned
 * elsewhere. */
#ifndef PINPOOL_BUDGET_REQUEST_H
#define PINPOOL_BUDGET_REQUEST_H

#include "backing/decay.h"
#include "base/clock.h"
#include "base/error.h"
#include "binding/withheld.h"
#include "budget/borrowers.h"
#include "budget/overdraft.h"
#include "budget/policy.h"
#include "debug/debug.h"

/* Within this layer: the request has neither been served nor refused. It sets no message. */
#define NO_ROOM_YET PINPOOL_ERR_BUSY

struct wait_queue {
    _Atomic size_t length; /* every free reads this */
    _Atomic uint64_t cancellations;
    _Alignas(CACHE_LINE) struct lock lock; /* RANK_QUEUE: guards the rest, and each waiter */
    struct list waiters;
    uint64_t last_arrival;
    uint64_t total_waits;
};

/* The parts of one pool that a request draws on. */
struct budget {
    struct cache_set *caches;
    struct backing *backing;
    struct tracker *tracker;
    struct decay *decay;
    struct debug *debug; /* NULL unless that mode is on */
    struct wait_queue queue;
    struct borrowers borrowers;
    struct withheld withheld;
    struct overdraft overdraft;
};

/* A request's part in the queue. Any thread may serve it, review it, or settle it. */
struct waiter {
    struct list link;
    pthread_cond_t wakeup;
    pinpool_status verdict;
    struct plan plan;
    struct standing standing; /* at its last review */
    int64_t next_review;
    int64_t last_seen; /* NO_DEADLINE while its thread is in a step */
    bool is_woken;
    bool has_waited;
    bool host_is_full; /* until then, a budget that may be overdrawn refuses nothing */
};

enum request_kind {
    REQUEST_BLOCK,
    REQUEST_SLICE, /* a block that begins as pending, since it comes back by itself */
    REQUEST_RESERVE,
    REQUEST_CHANNEL,
    REQUEST_REGISTRATION,
};

/* The caller sets the first group, and zeroes the rest. */
struct request {
    struct budget *budget;
    enum request_kind kind;
    struct shape shape;
    int64_t timeout_ms;
    size_t resident; /* of a registration's bytes, those that the host holds already */

    struct block *block;        /* the result, for the first two kinds */
    struct thread_cache *cache; /* NULL in the queue, where other threads serve it */
    struct debug_record *debug_record;
    int64_t started;
    int64_t deadline;
    uint64_t cancellations; /* when it began */
    bool uses_in_flight;    /* at its last poll */
    bool is_queued;
    bool overdraws;         /* in this step */
    int64_t next_overdraft; /* after the host had no room */
    struct turn turn;
    struct available available; /* at its last overdraft */
    struct standing standing;   /* its own thread's copy of the waiter's */
    struct waiter waiter;
};

static inline bool request_is_for_block(const struct request *request)
{
    return request->kind == REQUEST_BLOCK || request->kind == REQUEST_SLICE;
}

static inline bool request_waits_for_frees(const struct request *request)
{
    return request->timeout_ms != PINPOOL_WAIT_DEFAULT;
}

static inline bool request_may_unpin(const struct request *request)
{
    return request->timeout_ms != 0 || !request->budget->backing->source.ops->unpin_waits_for_gpu;
}

/* A channel's pools have no use for headroom: they never grow by themselves. */
static inline bool request_may_unpin_withheld(const struct request *request)
{
    return request_may_unpin(request) && !request->budget->backing->source.shared_file;
}

static inline struct need request_need(const struct request *request)
{
    struct backing *backing = request->budget->backing;
    struct need need = {request->shape, .headroom_only = !request_is_for_block(request),
                        .budget = backing_own_budget(backing),
                        .cannot_grow = backing_overdraft(backing) > 0};
    if (request->kind == REQUEST_RESERVE) {
        need.spared = request->shape.size;
        need.shape.size = pp_backing_reserve_lacks(backing, request->shape.size);
    }
    return need;
}

/* Sets the message for a verdict of the queue's, and gives the verdict. */
pinpool_status pp_request_explain(const struct request *request, pinpool_status verdict);

#endif
