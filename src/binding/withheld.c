#include "binding/withheld.h"

#include "arena/slab.h"
#include "arena/withheld_units.h"

static void count(struct withheld *withheld, size_t added_bytes)
{
    withheld->bytes += added_bytes;
    caches_count(withheld->caches, NULL, COUNT_HELD_BYTES, added_bytes);
}

void pp_withheld_init(struct withheld *withheld, struct cache_set *caches, struct backing *backing)
{
    *withheld = (struct withheld){.caches = caches, .backing = backing};
    pp_lock_init(&withheld->lock, RANK_WITHHELD);
}

/* One that a failure holds was never withheld, and still has its lifetime. */
static void keep_pages(void *shared, struct extent *extent)
{
    struct slab *slab = extent->slab;
    for (size_t i = 0; i < (slab ? slab->slot_count : 1U); i++) {
        const struct block *block = slab ? &slab->slots[i] : &extent->block;
        if (block->state & (BLOCK_HELD_BY_CHILD | BLOCK_INHERITED))
            pp_shared_file_withhold(shared, extent->chunk->base, block->lifetime);
    }
}

/* A channel would otherwise clear the pages that it unpins. */
void pp_withheld_destroy(struct withheld *withheld)
{
    struct backing *backing = withheld->backing;
    if (backing->source.shared_file)
        pp_heap_visit(backing->heap, keep_pages, backing->source.shared_file);
    pp_lock_destroy(&withheld->lock);
}

/* It asks about the child last, since a review that saw it exit may have passed this block. */
void pp_withheld_add(struct withheld *withheld, struct block *block)
{
    struct lifetime lifetime = block->lifetime;
    count(withheld, block_size(block));
    block_begin(block, block_size(block), BLOCK_HELD_BY_CHILD);
    withheld->has_grown = true;
    if (!pp_forks_child_shares(lifetime))
        withheld->needs_review = true;
}

static void take_if_unshared(struct block **taken, struct block *block)
{
    if (block_is_withheld(block) && !pp_forks_child_shares(block->lifetime)) {
        block->state &= ~BLOCK_BUSY;
        block->next = *taken;
        *taken = block;
    }
}

static void take_unshared(void *taken, struct extent *extent)
{
    struct slab *slab = extent->slab;
    take_if_unshared(taken, &extent->block);
    for (size_t i = 0; slab && i < slab->slot_count; i++)
        take_if_unshared(taken, &slab->slots[i]);
}

bool pp_withheld_review(struct withheld *withheld)
{
    if (withheld->backing->source.shared_file)
        pp_shared_file_review(withheld->backing->source.shared_file);
    if (withheld->bytes == 0)
        return false;
    struct block *taken = NULL;
    lock_acquire(&withheld->lock);
    uint64_t exited_count = pp_forks_poll();
    if (atomic_exchange(&withheld->needs_review, false) || exited_count != withheld->exited_count)
        pp_heap_visit(withheld->backing->heap, take_unshared, &taken);
    withheld->exited_count = exited_count;
    size_t bytes = 0;
    for (const struct block *block = taken; block; block = block->next)
        bytes += block_size(block);
    pp_arenas_give_list(withheld->caches->arenas, taken);
    count(withheld, -bytes);
    lock_release(&withheld->lock);
    return bytes > 0;
}

/* False if there is none left, or the driver has refused one. */
static bool unpin_one_unit(struct withheld *withheld, pinpool_status *status)
{
    struct backing *backing = withheld->backing;
    size_t added_bytes = 0;
    lock_acquire(&withheld->lock);
    struct extent *unit = pp_heap_take_withheld(backing->heap, &added_bytes);
    count(withheld, added_bytes);
    lock_release(&withheld->lock);
    if (!unit)
        return false;
    size_t size = block_size(&unit->block);
    *status = backing->ops->unpin_withheld(backing, unit);
    if (*status == PINPOOL_OK) {
        count(withheld, -size);
        return true;
    }
    unit->block.state--; /* it stays withheld */
    withheld->needs_review = true;
    return false;
}

pinpool_status pp_withheld_unpin(struct withheld *withheld, bool *has_unpinned)
{
    pinpool_status status = PINPOOL_OK;
    if (withheld->bytes == 0)
        return status;
    pp_caches_gather(withheld->caches);
    lock_acquire(&withheld->lock);
    pp_arenas_merge_withheld(withheld->caches->arenas);
    lock_release(&withheld->lock);
    bool is_range = withheld->backing->source.ops->maps_granules;
    if (is_range)
        backing_lock_for_growth(withheld->backing);
    while (unpin_one_unit(withheld, &status))
        *has_unpinned = true;
    if (is_range)
        lock_release(&withheld->backing->growth_lock);
    return status;
}
