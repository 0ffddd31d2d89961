/* Chunks, the runs of pages that they are cut into, and the index of the free runs. */
#ifndef PINPOOL_ARENA_EXTENT_H
#define PINPOOL_ARENA_EXTENT_H

#include "arena/block.h"
#include "base/list.h"

struct slab;

/* One pin's worth of memory. It starts on a page; under an odd budget it may end within one. */
struct chunk {
    struct list link;
    char *base;
    char *device_base;
    size_t size;
    bool reserved;
    struct extent *first;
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
};

static inline struct extent *extent_of(struct block *block)
{
    return CONTAINER_OF(block, struct extent, block);
}

static inline bool run_fits(const char *base, size_t capacity, size_t size, size_t alignment)
{
    size_t padding = padding_to(base, alignment);
    return padding <= capacity && size <= capacity - padding;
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
struct extent *pp_extent_index_best_fit(const struct extent_index *index, size_t size,
                                        size_t alignment);
size_t pp_extent_index_largest(const struct extent_index *index);

#endif
