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
    struct list earmarks;
    atomic_bool has_earmarks; /* also read without the lock */
};

struct heap_usage {
    size_t total_bytes;
    size_t free_bytes;
    size_t largest_free;
    size_t metadata_bytes;
};

/* The chunks that are wholly free, not reserved, and not barred to a request of that arrival. */
struct idle_chunks {
    size_t bytes;
    size_t largest;
};

void pp_heap_init(struct heap *heap, void *pool);
/* Every chunk is detached. */
void pp_heap_destroy(struct heap *heap);

/* A chunk goes prepare, attach, detach, forget. It may be attached again instead of forgotten. */
pinpool_status pp_heap_prepare_chunk(struct heap *heap, struct chunk *chunk);
void pp_heap_attach(struct heap *heap, struct chunk *chunk);
struct idle_chunks pp_heap_idle(struct heap *heap, uint64_t arrival);
/* Needs the heap's lock. It leaves the chunk's extents as they are. */
void pp_heap_detach(struct heap *heap, struct chunk *chunk);
/* Detaches idle chunks until at most keep_bytes of them are left. */
void pp_heap_detach_idle(struct heap *heap, size_t keep_bytes, uint64_t arrival,
                         struct list *detached);
/* Detaches every chunk, whatever is in it. */
void pp_heap_detach_all(struct heap *heap, struct list *detached);
void pp_heap_forget_chunk(struct heap *heap, struct chunk *chunk);

/* A miss is OK with *extent NULL. */
pinpool_status pp_heap_take(struct heap *heap, const struct shape *shape, struct extent **extent);
void pp_heap_give(struct heap *heap, struct extent *extent);

/* Whether earmarks keep a slab's slots from the shape. */
bool pp_heap_bars_slab(struct heap *heap, const struct extent *slab, const struct shape *shape);
/* How much of the headroom they leave to a request. */
size_t pp_heap_open_headroom(struct heap *heap, size_t headroom, uint64_t arrival);

struct heap_usage pp_heap_usage(struct heap *heap);
/* Shows every extent, chunk by chunk. visit runs under the heap's lock, which frees need. */
void pp_heap_visit(struct heap *heap, void (*visit)(void *context, struct extent *extent),
                   void *context);

#endif
