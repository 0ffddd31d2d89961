#include "arena/address_map.h"

#include "base/lock.h"

#include <sys/mman.h>

_Atomic(struct map_leaf *) pp_map_root[MAP_LEAVES];

/* A pool clears its entries before it frees their descriptors, so a holder may read those. */
static struct lock clear_lock = LOCK_INITIALIZER(RANK_MAP);

static bool ensure_leaf(size_t index)
{
    if (pp_map_root[index])
        return true;
    struct map_leaf *leaf = mmap(NULL, sizeof *leaf, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (leaf == MAP_FAILED)
        return false;
    /* One huge page would make 2 MiB resident for a single entry. */
    (void)madvise(leaf, sizeof *leaf, MADV_NOHUGEPAGE);
    struct map_leaf *none = NULL;
    if (!atomic_compare_exchange_strong(&pp_map_root[index], &none, leaf))
        munmap(leaf, sizeof *leaf);
    return true;
}

bool pp_map_prepare(const char *base, size_t size)
{
    size_t last = ((uintptr_t)base + size - 1) >> MAP_LEAF_SHIFT;
    if (last >= MAP_LEAVES)
        return false;
    for (size_t index = (uintptr_t)base >> MAP_LEAF_SHIFT; index <= last; index++) {
        if (!ensure_leaf(index))
            return false;
    }
    pp_map_clear(base, size, NULL);
    return true;
}

static map_entry *tier_of(struct map_leaf *leaf, unsigned shift)
{
    if (shift == PAGE_SHIFT)
        return leaf->pages;
    return shift == MAP_SPAN_SHIFT ? leaf->spans : leaf->granules;
}

/* Sets the entries of one tier from start, which is on its boundary, to end. */
static ALWAYS_INLINE void set_entries(uintptr_t start, uintptr_t end, unsigned shift, void *value)
{
    while (start < end) {
        uintptr_t stop = min_size(round_up(start + 1, (size_t)1 << MAP_LEAF_SHIFT), end);
        map_entry *tier = tier_of(pp_map_root[start >> MAP_LEAF_SHIFT], shift);
        map_entry *last = &tier[(uint32_t)(stop - 1) >> shift];
        /* Release: a lookup that finds the entry finds its descriptor initialized. */
        for (map_entry *entry = &tier[(uint32_t)start >> shift]; entry <= last; entry++)
            atomic_store_explicit(entry, value, memory_order_release);
        start = stop;
    }
}

/* Sets the two ends of the range that the coarser tier cannot cover, and cuts them off. */
static ALWAYS_INLINE void set_ends(uintptr_t *start, uintptr_t *end, unsigned shift,
                                   unsigned coarser, void *value)
{
    uintptr_t inner_start = min_size(round_up(*start, (size_t)1 << coarser), *end);
    uintptr_t inner_end = max_size(*end >> coarser << coarser, inner_start);
    set_entries(*start, inner_start, shift, value);
    set_entries(inner_end, *end, shift, value);
    *start = inner_start;
    *end = inner_end;
}

void pp_map_set_block(const char *base, size_t size, struct block *block)
{
    uintptr_t start = (uintptr_t)base;
    uintptr_t end = start + size;
    set_entries(start, start + 1, PAGE_SHIFT, block);
    set_ends(&start, &end, PAGE_SHIFT, MAP_SPAN_SHIFT, block);
    set_ends(&start, &end, MAP_SPAN_SHIFT, GRANULE_SHIFT, block);
    set_entries(start, end, GRANULE_SHIFT, block);
}

void pp_map_set_slab(const char *base, size_t size, struct slab *slab)
{
    set_entries((uintptr_t)base, (uintptr_t)base + size, PAGE_SHIFT, (char *)slab + MAP_SLAB_TAG);
}

static const void *pool_of(char *entry)
{
    if ((uintptr_t)entry & MAP_SLAB_TAG)
        return ((struct slab *)(void *)(entry - MAP_SLAB_TAG))->slots[0].pool;
    return ((struct block *)(void *)entry)->pool;
}

/* Needs the lock. Not clearing what is clear keeps an untouched page of the leaf out of memory. */
static void clear_tier(uintptr_t start, uintptr_t end, unsigned shift, const void *pool)
{
    for (uintptr_t at = round_up(start, (size_t)1 << shift); at < end; at += (size_t)1 << shift) {
        map_entry *entry =
            &tier_of(pp_map_root[at >> MAP_LEAF_SHIFT], shift)[(uint32_t)at >> shift];
        char *value = *entry;
        if (value && (!pool || pool_of(value) == pool))
            atomic_compare_exchange_strong(entry, &value, NULL);
    }
}

/* A coarse entry is only ever set by a block that covers it, so a shared one is not the range's. */
void pp_map_clear(const char *base, size_t size, const void *pool)
{
    static const unsigned shifts[] = {PAGE_SHIFT, MAP_SPAN_SHIFT, GRANULE_SHIFT};
    lock_acquire(&clear_lock);
    for (size_t i = 0; i < ARRAY_LENGTH(shifts); i++)
        clear_tier((uintptr_t)base, (uintptr_t)base + size, shifts[i], pool);
    lock_release(&clear_lock);
}

void pp_map_enter_child(void)
{
    pp_lock_init(&clear_lock, RANK_MAP);
}

void pp_map_release(void)
{
    for (size_t index = 0; index < MAP_LEAVES; index++) {
        if (LOAD_RELAXED(&pp_map_root[index]))
            munmap(atomic_exchange(&pp_map_root[index], NULL), sizeof(struct map_leaf));
    }
}
