#include "arena/arena.h"

#include "arena/address_map.h"
#include "arena/withheld_units.h"
#include "base/error.h"

#include <stdlib.h>

/* Enough for a refill and a flush of a thread's cache. */
enum { EMPTY_SLOTS_KEPT = 64 };

static struct slab *slab_at(struct list *node)
{
    return CONTAINER_OF(node, struct slab, link);
}

static void init_arena(struct arena *arena)
{
    *arena = (struct arena){.metadata_bytes = sizeof *arena};
    spin_init(&arena->lock, RANK_ARENA);
    for (size_t i = 0; i < SMALL_CLASSES; i++) {
        list_init(&arena->bins[i].open);
        list_init(&arena->bins[i].full);
        list_init(&arena->bins[i].empty);
        list_init(&arena->bins[i].spare);
    }
}

static void destroy_arena(struct arena *arena)
{
    for (size_t i = 0; i < SMALL_CLASSES; i++) {
        struct bin *bin = &arena->bins[i];
        list_move_all(&bin->spare, &bin->open);
        list_move_all(&bin->spare, &bin->full);
        list_move_all(&bin->spare, &bin->empty);
        for (struct list *node; (node = list_pop_front(&bin->spare));)
            free(slab_at(node));
    }
}

/* Needs the arena's lock. Adds none if the heap has no run for a slab. */
static pinpool_status add_empty_slab(struct heap *heap, struct arena *arena,
                                     const struct shape *shape)
{
    unsigned size_class = shape->size_class;
    struct bin *bin = &arena->bins[size_class];
    if (list_is_empty(&bin->spare)) {
        struct slab *slab = pp_slab_create(arena, size_class, heap->pool);
        if (!slab)
            return FAIL_NO_METADATA();
        arena->metadata_bytes += pp_slab_descriptor_bytes(size_class);
        list_push_front(&bin->spare, &slab->link);
    }
    struct extent *extent;
    struct shape pages = shape_of_pages(pp_slab_bytes(size_class));
    pages.arrival = shape->arrival;
    pinpool_status status = pp_heap_take(heap, &pages, &extent);
    if (extent) {
        struct slab *slab = slab_at(list_pop_front(&bin->spare));
        pp_slab_place(slab, extent);
        list_push_front(&bin->empty, &slab->link);
        bin->empty_slots += slab->slot_count;
        arena->free_bytes += extent->block.capacity;
    }
    return status;
}

/* Needs the arena's lock. The oldest go first. */
static void release_empty_slabs(struct heap *heap, struct arena *arena, struct bin *bin,
                                size_t slots_kept)
{
    while (bin->empty_slots > slots_kept) {
        struct slab *slab = slab_at(bin->empty.prev);
        list_remove(&slab->link);
        bin->empty_slots -= slab->slot_count;
        arena->free_bytes -= slab->extent->block.capacity;
        pp_heap_give(heap, slab->extent);
        list_push_front(&bin->spare, &slab->link);
    }
}

/* Needs the arena's lock. */
static struct slab *first_unbarred(struct heap *heap, struct list *slabs, const struct shape *shape)
{
    LIST_FOR_EACH (node, slabs) {
        if (!pp_heap_bars_slab(heap, slab_at(node)->extent, shape))
            return slab_at(node);
    }
    return NULL;
}

/* Needs the arena's lock. */
static struct slab *find_open_slab(struct heap *heap, struct bin *bin, const struct shape *shape)
{
    struct slab *slab = first_unbarred(heap, &bin->open, shape);
    if (!slab && (slab = first_unbarred(heap, &bin->empty, shape))) {
        list_remove(&slab->link);
        list_push_front(&bin->open, &slab->link);
        bin->empty_slots -= slab->slot_count;
    }
    return slab;
}

/* Needs the arena's lock. */
static struct block *take_slots(struct heap *heap, struct arena *arena, const struct shape *shape,
                                unsigned most)
{
    struct bin *bin = &arena->bins[shape->size_class];
    size_t size = size_of_class(shape->size_class);
    struct block *blocks = NULL;
    struct block **tail = &blocks;
    for (struct slab *slab; most > 0 && (slab = find_open_slab(heap, bin, shape));) {
        for (; most > 0 && slab->free_slots; most--) {
            struct block *block = &slab->slots[__builtin_ctzll(slab->free_slots)];
            slab->free_slots &= slab->free_slots - 1;
            arena->free_bytes -= size;
            *tail = block;
            tail = &block->next;
        }
        if (!slab->free_slots) {
            list_remove(&slab->link);
            list_push_front(&bin->full, &slab->link);
        }
    }
    *tail = NULL;
    return blocks;
}

/* Needs the arena's lock. */
static void give_slot(struct heap *heap, struct block *block)
{
    struct slab *slab = slab_of(block);
    struct bin *bin = &slab->arena->bins[slab->size_class];
    ASSERT(!(slab->free_slots >> block->slot & 1));
    if (!slab->free_slots) {
        list_remove(&slab->link);
        list_push_back(&bin->open, &slab->link);
    }
    slab->free_slots |= (uint64_t)1 << block->slot;
    slab->arena->free_bytes += block->capacity;
    if (slab->free_slots == slab_all_slots(slab)) {
        list_remove(&slab->link);
        list_push_front(&bin->empty, &slab->link);
        bin->empty_slots += slab->slot_count;
        release_empty_slabs(heap, slab->arena, bin, EMPTY_SLOTS_KEPT);
    }
}

pinpool_status pp_arenas_init(struct arena_set *set, unsigned count, void *pool)
{
    set->arenas = aligned_alloc(CACHE_LINE, count * sizeof *set->arenas);
    if (!set->arenas)
        return FAIL_NO_METADATA();
    set->count = count;
    for (unsigned i = 0; i < count; i++)
        init_arena(&set->arenas[i]);
    pp_heap_init(&set->heap, pool);
    return PINPOOL_OK;
}

void pp_arenas_destroy(struct arena_set *set)
{
    pp_heap_destroy(&set->heap);
    for (unsigned i = 0; i < set->count; i++)
        destroy_arena(&set->arenas[i]);
    free(set->arenas);
}

pinpool_status pp_arenas_take_small(struct arena_set *set, unsigned home, const struct shape *shape,
                                    unsigned most, struct block **blocks)
{
    struct arena *arena = &set->arenas[home];
    pinpool_status status = PINPOOL_OK;
    spin_acquire(&arena->lock);
    *blocks = take_slots(&set->heap, arena, shape, most);
    if (!*blocks && arena->bins[shape->size_class].empty_slots == 0) {
        status = add_empty_slab(&set->heap, arena, shape);
        *blocks = take_slots(&set->heap, arena, shape, most);
    }
    spin_release(&arena->lock);
    return status;
}

struct block *pp_arenas_borrow_small(struct arena_set *set, const struct shape *shape,
                                     unsigned most)
{
    struct block *blocks = NULL;
    for (struct arena *arena = set->arenas; arena < set->arenas + set->count && !blocks; arena++) {
        spin_acquire(&arena->lock);
        blocks = take_slots(&set->heap, arena, shape, most);
        spin_release(&arena->lock);
    }
    return blocks;
}

pinpool_status pp_arenas_take_pages(struct arena_set *set, const struct shape *shape,
                                    struct block **blocks)
{
    struct extent *extent;
    pinpool_status status = pp_heap_take(&set->heap, shape, &extent);
    *blocks = NULL;
    if (extent) {
        extent->block.next = NULL;
        pp_map_set_block(block_base(&extent->block), extent->block.capacity, &extent->block);
        *blocks = &extent->block;
    }
    return status;
}

void pp_arenas_give(struct arena_set *set, struct block *block)
{
    block->next = NULL;
    pp_arenas_give_list(set, block);
}

/* Neighbours in the list that belong to one arena share one hold of its lock. */
void pp_arenas_give_list(struct arena_set *set, struct block *blocks)
{
    struct arena *locked = NULL;
    while (blocks) {
        struct block *block = blocks;
        blocks = block->next;
        ASSERT(!(block->state & BLOCK_BUSY));
        struct arena *arena = block->size_class == LARGE_CLASS ? NULL : slab_of(block)->arena;
        if (locked && locked != arena)
            spin_release(&locked->lock);
        if (arena && locked != arena)
            spin_acquire(&arena->lock);
        locked = arena;
        if (arena)
            give_slot(&set->heap, block);
        else
            pp_heap_give(&set->heap, extent_of(block));
    }
    if (locked)
        spin_release(&locked->lock);
}

void pp_arenas_purge(struct arena_set *set)
{
    for (struct arena *arena = set->arenas; arena < set->arenas + set->count; arena++) {
        spin_acquire(&arena->lock);
        for (size_t i = 0; i < SMALL_CLASSES; i++)
            release_empty_slabs(&set->heap, arena, &arena->bins[i], 0);
        spin_release(&arena->lock);
    }
}

/* Needs the arena's lock. *unused is the last chunk that was found so, which saves a walk. */
static void merge_if_withheld(struct heap *heap, struct slab *slab, const struct chunk **unused)
{
    struct lifetime lifetime = NO_LIFETIME;
    size_t size = 0;
    for (size_t i = 0; i < slab->slot_count; i++) {
        if (slab->free_slots >> i & 1)
            continue;
        if (!block_is_withheld(&slab->slots[i]))
            return;
        lifetime = lifetime_union(lifetime, slab->slots[i].lifetime);
        size += block_size(&slab->slots[i]);
    }
    lock_acquire(&heap->lock);
    if (slab->extent->chunk == *unused || pp_heap_is_in_unused_unit(heap, slab->extent)) {
        *unused = heap->range ? NULL : slab->extent->chunk;
        slab->arena->free_bytes -=
            (size_t)__builtin_popcountll(slab->free_slots) * size_of_class(slab->size_class);
        list_remove(&slab->link);
        list_push_front(&slab->arena->bins[slab->size_class].spare, &slab->link);
        for (size_t i = 0; i < slab->slot_count; i++)
            slab->slots[i].state &= ~BLOCK_BUSY;
        STORE_RELAXED(&slab->extent->slab, NULL);
        slab->extent->block.lifetime = lifetime;
        block_begin(&slab->extent->block, size, BLOCK_HELD_BY_CHILD);
    }
    lock_release(&heap->lock);
}

static void merge_each_withheld(struct heap *heap, struct list *slabs)
{
    const struct chunk *unused = NULL;
    for (struct list *node = slabs->next; node != slabs;) {
        struct slab *slab = slab_at(node);
        node = node->next;
        merge_if_withheld(heap, slab, &unused);
    }
}

void pp_arenas_merge_withheld(struct arena_set *set)
{
    for (struct arena *arena = set->arenas; arena < set->arenas + set->count; arena++) {
        spin_acquire(&arena->lock);
        for (size_t i = 0; i < SMALL_CLASSES; i++) {
            merge_each_withheld(&set->heap, &arena->bins[i].open);
            merge_each_withheld(&set->heap, &arena->bins[i].full);
        }
        spin_release(&arena->lock);
    }
}

struct heap_usage pp_arenas_usage(struct arena_set *set)
{
    struct heap_usage usage = pp_heap_usage(&set->heap);
    for (struct arena *arena = set->arenas; arena < set->arenas + set->count; arena++) {
        spin_acquire(&arena->lock);
        usage.free_bytes += arena->free_bytes;
        usage.metadata_bytes += arena->metadata_bytes;
        spin_release(&arena->lock);
    }
    return usage;
}
