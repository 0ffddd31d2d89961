#include "arena/withheld_units.h"

#include "arena/earmark.h"
#include "arena/range.h"
#include "arena/runs.h"
#include "arena/slab.h"

/* Every static function here needs the heap's lock. */

/* Gives the last of the free or withheld extents that follow one another from first on, or NULL. */
static struct extent *last_unused(struct extent *first)
{
    struct extent *last = NULL;
    for (; first && (first->is_free || block_is_withheld(&first->block)); first = first->above)
        last = first;
    return last;
}

/* The part of those extents that can be unpinned. A range's last granule may be short. */
static struct span unpinnable_part(const struct heap *heap, const struct extent *first,
                                   const struct extent *last)
{
    if (!heap->range)
        return first->below || last->above || first->chunk->reserved
                   ? NO_SPAN
                   : (struct span){0, first->chunk->size};
    size_t start = max_size(round_up(extent_start(first), GRANULE_BYTES), heap->range->kept);
    bool ends_at_hole = last->above && last->above->is_hole;
    size_t end = ends_at_hole ? extent_end(last) : round_down(extent_end(last), GRANULE_BYTES);
    return (struct span){start, max_size(start, end)};
}

/* From the lowest withheld byte in the part to the highest. Empty if it has none. */
static struct span withheld_in(const struct extent *extent, struct span part)
{
    struct span found = NO_SPAN;
    for (; extent && extent_start(extent) < part.end; extent = extent->above) {
        struct span common = span_common(extent_span(extent), part);
        if (!extent->is_free && span_length(common) > 0)
            found = (struct span){span_length(found) ? found.start : common.start, common.end};
    }
    return found;
}

static void withhold_whole(struct extent *extent, struct lifetime lifetime, uint64_t uses)
{
    extent->block.lifetime = lifetime;
    block_begin(&extent->block, extent->block.capacity, BLOCK_HELD_BY_CHILD + uses);
}

/* Makes sure that an extent ends at the offset. Gives the next one, if there is any. */
static struct extent *split_at(struct heap *heap, struct extent *extent, size_t offset,
                               size_t *added_bytes)
{
    while (extent && extent_end(extent) <= offset)
        extent = extent->above;
    if (!extent || extent_start(extent) == offset)
        return extent;
    size_t lower_size = offset - extent_start(extent);
    if (extent->is_free) {
        pp_runs_remove_free(heap, extent);
        pp_runs_add_free(heap, pp_runs_split(heap, extent, lower_size));
        pp_runs_add_free(heap, extent);
    } else {
        *added_bytes += extent->block.capacity - block_size(&extent->block);
        withhold_whole(pp_runs_split(heap, extent, lower_size), extent->block.lifetime, 0);
        withhold_whole(extent, extent->block.lifetime, 0);
    }
    return extent->above;
}

static struct extent *join(struct heap *heap, struct extent *first, struct span span,
                           size_t *added_bytes)
{
    struct extent *joined = split_at(heap, first, span.start, added_bytes);
    const struct extent *beyond = split_at(heap, joined, span.end, added_bytes);
    struct lifetime lifetime = NO_LIFETIME;
    for (struct extent *part = joined; part != beyond; part = part->above) {
        if (part->is_free) {
            pp_runs_remove_free(heap, part);
        } else {
            lifetime = lifetime_union(lifetime, part->block.lifetime);
            *added_bytes -= block_size(&part->block);
            part->block.state &= ~BLOCK_BUSY;
        }
    }
    while (joined->above != beyond)
        pp_runs_merge_with_above(heap, joined);
    withhold_whole(joined, lifetime, 1);
    *added_bytes += joined->block.capacity;
    return joined;
}

static struct extent *take_from(struct heap *heap, struct chunk *chunk, size_t *added_bytes)
{
    for (struct extent *first = chunk->first, *last; first; first = (last ? last : first)->above) {
        if (!(last = last_unused(first)))
            continue;
        struct span part = unpinnable_part(heap, first, last);
        struct span found = withheld_in(first, part);
        if (span_length(found) == 0)
            continue;
        if (!heap->range) {
            pp_heap_detach(heap, chunk);
            return join(heap, first, part, added_bytes);
        }
        if (pp_runs_prepare(heap) != PINPOOL_OK)
            return NULL;
        part = span_common(part, (struct span){round_down(found.start, GRANULE_BYTES),
                                               round_up(found.end, GRANULE_BYTES)});
        pp_earmarks_note_unpin(heap, (struct place){chunk, part});
        return join(heap, first, part, added_bytes);
    }
    return NULL;
}

static bool is_in_use(const struct extent *extent)
{
    const struct slab *slab = extent->slab;
    uint64_t state = extent->block.state;
    for (size_t i = 0; slab && i < slab->slot_count; i++)
        state |= slab->slots[i].state;
    return state & BLOCK_BUSY & ~BLOCK_HELD_BY_CHILD;
}

static bool is_unused(const struct extent *extent, struct span unit)
{
    while (extent_start(extent) > unit.start)
        extent = extent->below;
    for (; extent && extent_start(extent) < unit.end; extent = extent->above) {
        if (is_in_use(extent))
            return false;
    }
    return true;
}

bool pp_heap_is_in_unused_unit(const struct heap *heap, const struct extent *extent)
{
    if (!heap->range)
        return !extent->chunk->reserved &&
               is_unused(extent->chunk->first, (struct span){0, SIZE_MAX});
    for (size_t at = round_down(extent_start(extent), GRANULE_BYTES); at < extent_end(extent);
         at += GRANULE_BYTES) {
        if (at >= heap->range->kept && is_unused(extent, (struct span){at, at + GRANULE_BYTES}))
            return true;
    }
    return false;
}

struct extent *pp_heap_take_withheld(struct heap *heap, size_t *added_bytes)
{
    struct extent *taken = NULL;
    lock_acquire(&heap->lock);
    LIST_FOR_EACH (node, &heap->chunks) {
        if ((taken = take_from(heap, CONTAINER_OF(node, struct chunk, link), added_bytes)))
            break;
    }
    lock_release(&heap->lock);
    return taken;
}
