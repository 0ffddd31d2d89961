/* A run of pages cut into blocks of one size class. */
#ifndef PINPOOL_ARENA_SLAB_H
#define PINPOOL_ARENA_SLAB_H

#include "arena/block.h"
#include "base/list.h"

struct arena;
struct extent;

/* A descriptor keeps its arena and its class for the pool's life. */
struct slab {
    _Atomic(char *) base;
    uint32_t reciprocal; /* 2^32 over the block size, rounded up */
    uint16_t slot_count;
    uint16_t size_class;
    struct arena *arena;
    /* The arena's lock guards these; they have a line to themselves, as lookups read the above. */
    _Alignas(CACHE_LINE) struct list link;
    uint64_t free_slots;
    struct extent *extent;
    struct block slots[];
};

/* A whole number of pages, with no tail. */
size_t pp_slab_bytes(unsigned size_class);
size_t pp_slab_descriptor_bytes(unsigned size_class);
/* Release it with free(). NULL if memory ran out. */
struct slab *pp_slab_create(struct arena *arena, unsigned size_class, void *pool);
/* Lays the slots over extent, all free, and enters them in the address map. */
void pp_slab_place(struct slab *slab, struct extent *extent);

static inline uint64_t slab_all_slots(const struct slab *slab)
{
    return UINT64_MAX >> (64 - slab->slot_count);
}

static inline struct slab *slab_of(struct block *block)
{
    return CONTAINER_OF(block - block->slot, struct slab, slots);
}

/* The slot that address would be in. The slab may have moved, so the caller checks the result. */
static inline struct block *slab_slot_at(struct slab *slab, const void *address)
{
    uint64_t offset = (uint32_t)((uintptr_t)address - (uintptr_t)LOAD_RELAXED(&slab->base));
    uint64_t slot = (offset * slab->reciprocal) >> 32;
    return slot < slab->slot_count ? &slab->slots[slot] : NULL;
}

#endif
