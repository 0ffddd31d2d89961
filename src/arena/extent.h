/* Chunks, the runs of pages that they are cut into, and the index of the free runs. */
#ifndef PINPOOL_ARENA_EXTENT_H
#define PINPOOL_ARENA_EXTENT_H

#include "arena/block.h"
#include "arena/size_class.h"
#include "base/list.h"

struct slab;

/* One pin's worth of memory, or a range. It starts on a page; it may end within one. */
struct chunk {
    struct list link;
    char *base;
    char *device_base;
    size_t size;
    bool reserved;
    struct extent *first;
    uint8_t *ages; /* of a range's pieces; otherwise NULL */
    /* The waiter that a part is kept for, and its offsets. Written under the heap's lock. */
    _Atomic uint64_t claimant;
    _Atomic size_t claim_start;
    _Atomic size_t claim_end;
};

/* The heap's lock guards everything but block.state and slab. */
struct extent {
    struct block block; /* its place and capacity; also the block itself, for a large one */
    struct chunk *chunk;
    struct extent *below; /* neighbours in the chunk */
    struct extent *above;
    struct extent *smaller; /* children in the index */
    struct extent *larger;
    _Atomic(struct slab *) slab;
    bool is_free;
    bool is_hole;
};

static inline struct extent *extent_of(struct block *block)
{
    return CONTAINER_OF(block, struct extent, block);
}

/* How much of the extent's start the shape must leave alone. An arena's reading may be stale. */
static inline size_t extent_claimed_bytes(const struct extent *extent, const struct shape *shape)
{
    const struct chunk *chunk = extent->chunk;
    size_t offset = (size_t)(block_base(&extent->block) - chunk->base);
    size_t claim_end = LOAD_RELAXED(&chunk->claim_end);
    if (LIKELY(claim_end <= offset) || shape->arrival <= LOAD_RELAXED(&chunk->claimant) ||
        LOAD_RELAXED(&chunk->claim_start) >= offset + extent->block.capacity)
        return 0;
    return claim_end - offset;
}

/* Where in the extent the shape would start. That may be past its end. */
static inline size_t extent_padding(const struct extent *extent, const struct shape *shape)
{
    uintptr_t base = (uintptr_t)block_base(&extent->block);
    return round_up(base + extent_claimed_bytes(extent, shape), shape->alignment) - base;
}

/*
 * Free extents, ordered by capacity and then address; neither may change while one is in here.
 * Each power of two has a treap of its own, so many small holes do not slow a large request.
 */
struct extent_index {
    uint64_t occupied; /* a bit for each tree that is not empty */
    struct extent *trees[64];
};

void pp_extent_index_insert(struct extent_index *index, struct extent *extent);
void pp_extent_index_remove(struct extent_index *index, struct extent *extent);
/* The smallest extent that fits, and the lowest of those. */
struct extent *pp_extent_index_best_fit(const struct extent_index *index,
                                        const struct shape *shape);
/* In order, from the smallest of at least that capacity, which is above 0. NULL at the end. */
struct extent *pp_extent_index_first(const struct extent_index *index, size_t least);
struct extent *pp_extent_index_next(const struct extent_index *index, const struct extent *extent);
size_t pp_extent_index_largest(const struct extent_index *index);

#endif
