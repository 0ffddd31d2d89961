/*
 * Freed blocks that a forked child may still read. They are never reused while it runs.
 *
 * Unpinning leaves a child's mapping as it is. So where nothing but such blocks is left in a chunk
 * or a granule, the pool can unpin that, and pin other memory in its place.
 *
 * There is no list: a withheld block says so in its state, and is found by a walk of the heap.
 */
#ifndef PINPOOL_BINDING_WITHHELD_H
#define PINPOOL_BINDING_WITHHELD_H

#include "arena/thread_cache.h"
#include "backing/backing.h"

struct withheld {
    struct cache_set *caches;
    struct backing *backing;
    _Atomic size_t bytes;
    atomic_bool has_grown;    /* since an allocation last looked */
    atomic_bool needs_review; /* even if no more children exit */
    struct lock lock;         /* RANK_WITHHELD: guards the count, and its holder owns the blocks */
    uint64_t exited_count;    /* at the last review */
};

void pp_withheld_init(struct withheld *withheld, struct cache_set *caches, struct backing *backing);
/* Nothing is live or pending any more. */
void pp_withheld_destroy(struct withheld *withheld);
/* Takes over an inherited block that nothing else keeps. It makes no CUDA call. */
void pp_withheld_add(struct withheld *withheld, struct block *block);
/* Gives back the blocks whose children have exited. True if there were any. */
bool pp_withheld_review(struct withheld *withheld);
/* Unpins what it can of them, which may wait for the GPU. It stops at a refusal. */
pinpool_status pp_withheld_unpin(struct withheld *withheld, bool *has_unpinned);

#endif
