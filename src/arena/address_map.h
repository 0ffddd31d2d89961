/*
 * Takes any address to its block, with no lock. One map serves every pool.
 *
 * A leaf covers 4 GiB, with an entry for each page and one for each 2 MiB granule. A block that
 * covers a whole granule sets only that entry, so marking a gigabyte costs a few hundred stores.
 * Leaves are address space until they are written, and stay until pinpool_shutdown.
 *
 * A free leaves its entries as they are. An entry is therefore only a candidate, which the lookup
 * checks against the block's own state and bounds. Entries are cleared when their chunk goes.
 */
#ifndef PINPOOL_ARENA_ADDRESS_MAP_H
#define PINPOOL_ARENA_ADDRESS_MAP_H

#include "arena/slab.h"

#define MAP_ADDRESS_BITS 48
#define MAP_LEAF_SHIFT 32
#define MAP_LEAVES ((size_t)1 << (MAP_ADDRESS_BITS - MAP_LEAF_SHIFT))
#define MAP_SLAB_TAG 1

/* A block's address, or one byte past a slab's. */
typedef _Atomic(char *) map_entry;

struct map_leaf {
    map_entry granules[(size_t)1 << (MAP_LEAF_SHIFT - GRANULE_SHIFT)];
    map_entry pages[(size_t)1 << (MAP_LEAF_SHIFT - PAGE_SHIFT)];
};

extern _Atomic(struct map_leaf *) pp_map_root[MAP_LEAVES] __attribute__((visibility("hidden")));

/* Makes the leaves that a chunk needs, so that marking its blocks cannot fail. */
bool pp_map_prepare(const char *base, size_t size);
/* The caller owns the range, which starts on a page. */
void pp_map_set_block(const char *base, size_t size, struct block *block);
void pp_map_set_slab(const char *base, size_t size, struct slab *slab);
void pp_map_clear(const char *base, size_t size);
/* No pool exists, and no lookup is running. */
void pp_map_release(void);

/* The most memory that the entries for so many pinned bytes take. */
static inline size_t map_bytes_for(size_t pinned_bytes)
{
    return pinned_bytes / PAGE_BYTES * sizeof(map_entry);
}

static ALWAYS_INLINE struct block *map_candidate(const void *address)
{
    uintptr_t bits = (uintptr_t)address;
    if (UNLIKELY(bits >> MAP_ADDRESS_BITS))
        return NULL;
    struct map_leaf *leaf = pp_map_root[bits >> MAP_LEAF_SHIFT];
    if (UNLIKELY(!leaf))
        return NULL;
    char *entry = leaf->granules[(uint32_t)bits >> GRANULE_SHIFT];
    if (!entry)
        entry = leaf->pages[(uint32_t)bits >> PAGE_SHIFT];
    if ((uintptr_t)entry & MAP_SLAB_TAG)
        return slab_slot_at((struct slab *)(void *)(entry - MAP_SLAB_TAG), address);
    return (struct block *)(void *)entry;
}

/* A live block as one lookup saw it. The fields are true if block_still_live says so afterwards. */
struct sighting {
    struct block *block;
    uint64_t state;
    char *base;
    size_t size;
};

static ALWAYS_INLINE bool map_find_live(const void *address, struct sighting *seen)
{
    seen->block = map_candidate(address);
    if (UNLIKELY(!seen->block))
        return false;
    seen->state = seen->block->state;
    seen->base = block_base(seen->block);
    seen->size = block_size(seen->block);
    return (seen->state & BLOCK_LIVE) && (uintptr_t)address - (uintptr_t)seen->base < seen->size;
}

#endif
