/*
 * Memory that is pinned past the rank's share, under the default budget.
 *
 * The queue knows only the share. A request that pending blocks cannot serve then grows the pool
 * once, up to what the host has to spare. A thread gives that back when it has lain idle.
 */
#ifndef PINPOOL_BUDGET_OVERDRAFT_H
#define PINPOOL_BUDGET_OVERDRAFT_H

#include "base/available.h"
#include "base/host.h"
#include "base/lock.h"

struct budget;

struct overdraft {
    struct budget *budget;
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

void pp_overdraft_init(struct overdraft *overdraft, struct budget *budget,
                       const struct host_facts *host);
/* The thread is gone afterwards. */
void pp_overdraft_destroy(struct overdraft *overdraft);

/* What pinned_bytes may rise to, by the *available that it reads. resident bytes need no room. */
size_t pp_overdraft_limit(const struct overdraft *overdraft, size_t resident,
                          struct available *available);
/* After a pin past the share: starts the thread, or wakes it. A failed start is retried. */
void pp_overdraft_watch(struct overdraft *overdraft, int64_t now);

#endif
