/*
 * Takes any address to its block, with no lock. One map serves every pool.
 *
 * A leaf covers 4 GiB in three tiers, with an entry for each page, each 64 KiB and each 2 MiB. A
 * block marks its first page, so that a free reads one entry, and the rest of itself in the
 * coarsest tiers that fit, so that marking costs under 100 stores and one more for each 2 MiB.
 * Leaves are address space until they are written, and stay until pinpool_shutdown.
 *
 * A free leaves its entries as they are. An entry is therefore only a candidate, which the lookup
 * checks against the block's own state and bounds. Entries are cleared when their chunk goes.
 */
#ifndef PINPOOL_ARENA_ADDRESS_MAP_H
#define PINPOOL_ARENA_ADDRESS_MAP_H

#include "arena/registry.h"
#include "arena/slab.h"

#define MAP_ADDRESS_BITS 48
#define MAP_LEAF_SHIFT 32
#define MAP_LEAVES ((size_t)1 << (MAP_ADDRESS_BITS - MAP_LEAF_SHIFT))
#define MAP_SPAN_SHIFT 16
#define MAP_SLAB_TAG 1

/* A block's address, or one byte past a slab's. */
typedef _Atomic(char *) map_entry;

#define MAP_ENTRIES(shift) ((size_t)1 << (MAP_LEAF_SHIFT - (shift)))

struct map_leaf {
    map_entry pages[MAP_ENTRIES(PAGE_SHIFT)];
    map_entry spans[MAP_ENTRIES(MAP_SPAN_SHIFT)];
    map_entry granules[MAP_ENTRIES(GRANULE_SHIFT)];
};

extern _Atomic(struct map_leaf *) pp_map_root[MAP_LEAVES] __attribute__((visibility("hidden")));

/*
 * Makes the leaves that a chunk needs, so that marking its blocks cannot fail. A pool that lost its
 * memory to a reset may still have entries there, which this clears.
 */
bool pp_map_prepare(const char *base, size_t size);
/* The caller owns the range, which starts on a page. */
void pp_map_set_block(const char *base, size_t size, struct block *block);
void pp_map_set_slab(const char *base, size_t size, struct slab *slab);
/* Clears the entries of one pool's blocks, or of any pool's if that is NULL. */
void pp_map_clear(const char *base, size_t size, const void *pool);
void pp_map_enter_child(void);
/* No pool exists, and no lookup is running. */
void pp_map_release(void);

/* The most memory that the entries for so many pinned bytes take. */
static inline size_t map_bytes_for(size_t pinned_bytes)
{
    return pinned_bytes / (((size_t)1 << MAP_LEAF_SHIFT) / sizeof(struct map_leaf));
}

static ALWAYS_INLINE struct map_leaf *map_leaf_of(const void *address)
{
    uintptr_t index = (uintptr_t)address >> MAP_LEAF_SHIFT;
    return LIKELY(index < MAP_LEAVES) ? pp_map_root[index] : NULL;
}

static ALWAYS_INLINE bool map_try_entry(char *entry, const void *address, struct lookup *seen)
{
    if ((uintptr_t)entry & MAP_SLAB_TAG)
        seen->block = slab_slot_at((struct slab *)(void *)(entry - MAP_SLAB_TAG), address);
    else
        seen->block = (struct block *)(void *)entry;
    if (UNLIKELY(!seen->block))
        return false;
    seen->state = seen->block->state;
    seen->base = block_base(seen->block);
    seen->size = block_size(seen->block);
    return (seen->state & BLOCK_LIVE) && (uintptr_t)address - (uintptr_t)seen->base < seen->size;
}

/* The live block that starts at address. */
static ALWAYS_INLINE bool map_find_base(const void *address, struct lookup *seen)
{
    struct map_leaf *leaf = map_leaf_of(address);
    uint32_t offset = (uint32_t)(uintptr_t)address;
    return leaf && map_try_entry(leaf->pages[offset >> PAGE_SHIFT], address, seen) &&
           seen->base == address;
}

/*
 * A stale entry's descriptor may be moving, and an old size with a new base can seem to cover the
 * address. Believing that would hide the true block, which a coarser tier names.
 */
static inline bool map_try_tier(char *entry, const void *address, struct lookup *seen)
{
    return map_try_entry(entry, address, seen) && block_still_live(seen->state, seen->block->state);
}

/* The registration that address is in, or the live block. Only a pageable block can have both. */
static inline bool map_find_live(const void *address, struct lookup *seen)
{
    struct map_leaf *leaf = map_leaf_of(address);
    uint32_t offset = (uint32_t)(uintptr_t)address;
    bool is_in_block =
        leaf && (map_try_tier(leaf->pages[offset >> PAGE_SHIFT], address, seen) ||
                 map_try_tier(leaf->spans[offset >> MAP_SPAN_SHIFT], address, seen) ||
                 map_try_tier(leaf->granules[offset >> GRANULE_SHIFT], address, seen));
    if (LIKELY(pp_registry_count == 0) || (is_in_block && block_device_base(seen->block)))
        return is_in_block;
    struct lookup registered; /* a copy, or the caller's struct would leave its registers */
    if (!pp_registry_find_live(address, &registered))
        return is_in_block;
    *seen = registered;
    return true;
}

#endif
