/*
 * Memory that is pinned past the rank's share, under the default budget.
 *
 * The queue knows only the share. A request that pending blocks cannot serve then grows the pool
 * once, up to what the host has to spare. A thread gives that back when it has lain idle.
 */
#ifndef PINPOOL_BUDGET_OVERDRAFT_H
#define PINPOOL_BUDGET_OVERDRAFT_H

#include "arena/thread_cache.h"
#include "backing/backing.h"
#include "base/available.h"
#include "stream/tracker.h"

struct overdraft {
    struct backing *backing;
    struct cache_set *caches;
    struct tracker *tracker;
    const struct host_facts *host;
    int64_t idle_since; /* NO_DEADLINE while none of it is idle; only the thread uses this */
    struct lock lock;   /* RANK_DECAY: guards the rest */
    int64_t linger;     /* how long it may lie idle */
    int64_t released_at;
    pthread_cond_t wakeup;
    bool started;
    bool stopping;
    pthread_t thread;
};

void pp_overdraft_init(struct overdraft *overdraft, struct backing *backing,
                       struct cache_set *caches, struct tracker *tracker,
                       const struct host_facts *host);
/* The thread is gone afterwards. */
void pp_overdraft_destroy(struct overdraft *overdraft);

/* What pinned_bytes may rise to now. resident bytes of the request need no new room. */
size_t pp_overdraft_limit(const struct overdraft *overdraft, struct available available,
                          size_t resident);
/* After a pin past the share: starts the thread, or wakes it. A failed start is retried. */
void pp_overdraft_watch(struct overdraft *overdraft, int64_t now);
/* One look by the thread. */
void pp_overdraft_tick(struct overdraft *overdraft, int64_t now);

#endif
