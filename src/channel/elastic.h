/*
 * An elastic channel's memory: two pools on one file, which get a segment whenever they lack room.
 *
 * One is pinned, under the parent's budget. What it cannot take goes to the other, so a producer
 * never waits. Producers leave some pinned room free, and the consumer moves such blocks there.
 */
#ifndef PINPOOL_CHANNEL_ELASTIC_H
#define PINPOOL_CHANNEL_ELASTIC_H

#include "channel/segments.h"
#include "pool/pool.h"

struct tier {
    pinpool_pool *pool;
    struct demand demand;
};

struct elastic {
    struct borrower borrower;
    pinpool_pool *parent;
    struct tier pinned; /* its pool is NULL if nothing can ever be pinned */
    struct tier plain;
    struct lock growth_lock; /* RANK_SEGMENTS: held while a pool gets a segment */
    struct lock *lock;       /* the channel's: guards the demands and the refusal */
    pinpool_status refusal;  /* why it has stopped pinning, until the next trim; or OK */
    char refusal_text[256];
};

/* The caller has set parent, lock, the pools and any refusal. */
void pp_elastic_begin(struct elastic *elastic);
/* The pools, their charge to the parent, and pp_borrowers_forget are left to the caller. */
void pp_elastic_end(struct elastic *elastic);
/* Keeps the last error as the reason why nothing more is pinned. */
void pp_elastic_refuse(struct elastic *elastic, pinpool_status status);

/* These need the lock, and drop it while they pin, unpin, copy or wait. */
pinpool_status pp_elastic_alloc(struct elastic *elastic, size_t size, bool may_pin, void **ptr);
/* Replaces a block of the plain pool by a pinned copy. */
pinpool_status pp_elastic_pin(struct elastic *elastic, void **ptr, size_t size);
pinpool_status pp_elastic_trim(struct elastic *elastic, size_t keep_bytes);

#endif
