/*
 * A pool's pages: best fit, split and coalesced, never across two chunks.
 *
 * The arenas share one heap. Pinned memory is scarce and slow to get, so a run that is free should
 * serve any thread; the arenas and the thread caches keep the heap's lock off the common paths.
 */
#ifndef PINPOOL_ARENA_HEAP_H
#define PINPOOL_ARENA_HEAP_H

#include "arena/extent.h"
#include "base/lock.h"

#include <pinpool.h>

struct range;

struct heap {
    struct lock lock; /* RANK_HEAP: guards the rest, and the chunks and extents */
    struct list chunks;
    struct range *range; /* if that is the one chunk */
    struct extent_index free_runs;
    size_t total_bytes;
    size_t free_bytes;
    struct extent *spare_descriptors; /* linked through above */
    struct descriptor_batch *batches;
    size_t metadata_bytes;
    void *pool;
    /* These two are also read without the lock. */
    _Atomic uint64_t claimant; /* its arrival, or NOT_IN_LINE */
    _Atomic size_t claimed_headroom;
};

struct heap_usage {
    size_t total_bytes;
    size_t free_bytes;
    size_t largest_free;
    size_t metadata_bytes;
};

/* The chunks that are wholly free and not reserved. */
struct idle_chunks {
    size_t bytes;
    size_t largest;
};

static inline bool heap_claim_binds(const struct heap *heap, const struct shape *shape)
{
    return heap->claimant < shape->arrival;
}

void pp_heap_init(struct heap *heap, void *pool);
/* Every chunk is detached. */
void pp_heap_destroy(struct heap *heap);

/* A chunk goes prepare, attach, detach, forget. It may be attached again instead of forgotten. */
pinpool_status pp_heap_prepare_chunk(struct heap *heap, struct chunk *chunk);
void pp_heap_attach(struct heap *heap, struct chunk *chunk);
struct idle_chunks pp_heap_idle(struct heap *heap);
/* Detaches idle chunks until at most keep_bytes of them are left. */
void pp_heap_detach_idle(struct heap *heap, size_t keep_bytes, struct list *detached);
/* Detaches every chunk, whatever is in it. */
void pp_heap_detach_all(struct heap *heap, struct list *detached);
void pp_heap_forget_chunk(struct heap *heap, struct chunk *chunk);

/* A miss is OK with *extent NULL. */
pinpool_status pp_heap_take(struct heap *heap, const struct shape *shape, struct extent **extent);
void pp_heap_give(struct heap *heap, struct extent *extent);

struct heap_usage pp_heap_usage(struct heap *heap);
/* Shows every extent, chunk by chunk. visit runs under the heap's lock, which frees need. */
void pp_heap_visit(struct heap *heap, void (*visit)(void *context, const struct extent *extent),
                   void *context);

#endif
