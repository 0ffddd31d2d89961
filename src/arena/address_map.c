#include "arena/address_map.h"

#include <sys/mman.h>

_Atomic(struct map_leaf *) pp_map_root[MAP_LEAVES];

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
    return true;
}

/* Skipping a needless store keeps an untouched page of the leaf out of memory. */
static void set_entry(map_entry *entry, char *value)
{
    /* Release: a lookup that finds the entry finds its descriptor initialized. */
    if (LOAD_RELAXED(entry) != value)
        atomic_store_explicit(entry, value, memory_order_release);
}

static void set_range(const char *base, size_t size, char *value)
{
    uintptr_t end = (uintptr_t)base + size;
    for (uintptr_t at = (uintptr_t)base; at < end;) {
        struct map_leaf *leaf = pp_map_root[at >> MAP_LEAF_SHIFT];
        uintptr_t stop = min_size(round_up(at + 1, GRANULE_BYTES), end);
        bool whole = value && stop - at == GRANULE_BYTES;
        /* If this range has only a part of the granule, no live block has all of it. */
        set_entry(&leaf->granules[(uint32_t)at >> GRANULE_SHIFT], whole ? value : NULL);
        for (; !whole && at < stop; at += PAGE_BYTES)
            set_entry(&leaf->pages[(uint32_t)at >> PAGE_SHIFT], value);
        at = stop;
    }
}

void pp_map_set_block(const char *base, size_t size, struct block *block)
{
    set_range(base, size, (char *)block);
}

void pp_map_set_slab(const char *base, size_t size, struct slab *slab)
{
    set_range(base, size, (char *)slab + MAP_SLAB_TAG);
}

void pp_map_clear(const char *base, size_t size)
{
    set_range(base, size, NULL);
}

void pp_map_release(void)
{
    for (size_t index = 0; index < MAP_LEAVES; index++) {
        if (LOAD_RELAXED(&pp_map_root[index]))
            munmap(atomic_exchange(&pp_map_root[index], NULL), sizeof(struct map_leaf));
    }
}
