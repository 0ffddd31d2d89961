/*
 * The arenas of one pool. Each has its own slabs and its own lock, and threads are spread over
 * them. They know nothing of CUDA: they report a miss, and their heap is given a chunk.
 */
#ifndef PINPOOL_ARENA_ARENA_H
#define PINPOOL_ARENA_ARENA_H

#include "arena/heap.h"
#include "arena/size_class.h"

struct bin {
    struct list open;  /* slabs with both free and taken slots */
    struct list full;  /* slabs with no free slot */
    struct list empty; /* a few are kept, so that a cache's refills and flushes stay off the heap */
    struct list spare; /* descriptors with no pages */
    size_t empty_slots;
};

struct arena {
    _Alignas(CACHE_LINE) struct spinlock lock; /* RANK_ARENA: guards the rest, and the slabs */
    struct bin bins[SMALL_CLASSES];
    size_t free_bytes;
    size_t metadata_bytes;
};

struct arena_set {
    struct heap heap;
    struct arena *arenas;
    unsigned count;
};

pinpool_status pp_arenas_init(struct arena_set *set, unsigned count, void *pool);
/* The heap's chunks are detached. */
void pp_arenas_destroy(struct arena_set *set);

/*
 * In these three, a miss is OK with *blocks NULL. A small take gives up to most blocks, linked
 * through next; it makes a slab if arena number home has no slot, and a borrow looks in all arenas.
 */
pinpool_status pp_arenas_take_small(struct arena_set *set, unsigned home, const struct shape *shape,
                                    unsigned most, struct block **blocks);
struct block *pp_arenas_borrow_small(struct arena_set *set, const struct shape *shape,
                                     unsigned most);
/* Whole pages, whatever the shape's class. */
pinpool_status pp_arenas_take_pages(struct arena_set *set, const struct shape *shape,
                                    struct block **blocks);

void pp_arenas_give(struct arena_set *set, struct block *block);
void pp_arenas_give_list(struct arena_set *set, struct block *blocks);
/* Returns the empty slabs to the heap. */
void pp_arenas_purge(struct arena_set *set);
/*
 * Makes one block of each slab that has only withheld slots, if it could then be unpinned. The
 * caller owns every withheld block.
 */
void pp_arenas_merge_withheld(struct arena_set *set);
struct heap_usage pp_arenas_usage(struct arena_set *set);

#endif
