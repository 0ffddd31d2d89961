/*
 * A gap is a stretch of a chunk in which nothing stays and nothing is barred. Room is a slot, or a
 * window of a gap, or else enough memory to unpin so that new memory can be pinned. What can be
 * unpinned is a whole chunk, or a range's whole granules; that is a unit.
 */
#include "arena/fit.h"

#include "arena/range.h"
#include "arena/runs.h"
#include "arena/slab.h"

struct tally {
    size_t free;
    size_t holes;
};

/* Adds up a gap's extents as it moves up through them. */
struct cursor {
    const struct extent *extent;
    struct tally below;
};

struct gap {
    struct place place;
    struct cursor low;
    struct cursor high;
};

/* A candidate for the request's own pages. */
struct window {
    struct place place;
    size_t holes;
    size_t cost; /* SIZE_MAX while there is none */
};

struct search {
    struct heap *heap;
    const struct need *need;
    uint64_t staying;
    size_t headroom;
    bool has_slot;
    struct window best; /* costs the free bytes and the headroom that it would bar */
    struct window site; /* in a range: costs what it lacks after every unit is unpinned */
    size_t unit_bytes;
    /* While units are chosen. */
    struct earmark *earmark;
    size_t wanted;
    size_t paid;
    bool takes_free_units;
};

static struct tally tally_below(struct cursor *cursor, size_t offset)
{
    for (;; cursor->extent = cursor->extent->above) {
        const struct extent *extent = cursor->extent;
        size_t length = min_size(offset, extent_end(extent)) - extent_start(extent);
        struct tally tally = {cursor->below.free + (extent->is_free ? length : 0),
                              cursor->below.holes + (extent->is_hole ? length : 0)};
        if (offset < extent_end(extent) || !extent->above)
            return tally;
        cursor->below = tally;
    }
}

/* The spans asked of one copy of a gap must ascend. */
static struct tally tally_of(struct gap *gap, struct span span)
{
    struct tally low = tally_below(&gap->low, span.start);
    struct tally high = tally_below(&gap->high, span.end);
    return (struct tally){high.free - low.free, high.holes - low.holes};
}

static bool block_stays(const struct search *search, const struct block *block)
{
    uint64_t state = block->state;
    return (state & BLOCK_BUSY) && (state & search->staying);
}

/* Also notes a slot that would serve. */
static bool stays(struct search *search, const struct extent *extent)
{
    if (extent->is_free || extent->is_hole || search->staying == ALL_BLOCKS)
        return !extent->is_free && !extent->is_hole;
    const struct slab *slab = extent->slab;
    const struct shape *shape = &search->need->shape;
    if (!slab)
        return block_stays(search, &extent->block);
    size_t staying = 0;
    for (size_t i = 0; i < slab->slot_count; i++)
        staying += block_stays(search, &slab->slots[i]);
    if (staying < slab->slot_count && slab->size_class == shape->size_class)
        search->has_slot |=
            !pp_earmarks_bar(search->heap, (struct place){extent->chunk, extent_span(extent)},
                             shape->arrival) &&
            !pp_earmarks_bar_slots(search->heap, shape);
    return staying > 0;
}

static bool is_over(const struct search *search)
{
    return search->has_slot || search->best.cost == 0;
}

static void visit_gaps(struct search *search, void (*visit)(struct search *, struct gap))
{
    LIST_FOR_EACH (node, &search->heap->chunks) {
        const struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        for (const struct extent *end = chunk->first; end && !is_over(search);
             end = end ? end->above : NULL) {
            struct cursor first = {end, {0}};
            while (end && !stays(search, end) && !is_over(search))
                end = end->above;
            struct span whole = {extent_start(first.extent), end ? extent_start(end) : chunk->size};
            FOR_EACH_OPEN_PART (part, search->heap, chunk, whole, search->need->shape.arrival) {
                (void)tally_below(&first, part.start);
                visit(search, (struct gap){{chunk, part}, first, first});
            }
        }
    }
}

static size_t aligned(const struct search *search, const struct gap *gap, size_t offset)
{
    return offset + padding_to(gap->place.chunk->base + offset, search->need->shape.alignment);
}

/* Tries the windows that begin with an extent, or those that end with one. */
static void try_windows(struct search *search, struct gap gap, bool at_ends)
{
    const struct shape *shape = &search->need->shape;
    struct span whole = gap.place.span;
    for (const struct extent *extent = gap.low.extent; extent && !is_over(search);
         extent = extent->above) {
        struct span within = span_common(extent_span(extent), whole);
        size_t start =
            at_ends ? less(within.end, shape->size + shape->alignment - 1) : within.start;
        start = aligned(search, &gap, max_size(start, whole.start));
        struct span span = {start, start + shape->size};
        if (span.end > whole.end || span_length(within) == 0)
            return;
        struct tally tally = tally_of(&gap, span);
        bool splits_hole = gap.low.extent->is_hole && start > extent_start(gap.low.extent);
        size_t cost = tally.free + tally.holes;
        if (!splits_hole && tally.holes <= search->headroom && cost < search->best.cost)
            search->best = (struct window){{gap.place.chunk, span}, tally.holes, cost};
    }
}

static struct span units_in(const struct search *search, struct place gap)
{
    const struct range *range = search->heap->range;
    if (!range)
        return span_length(gap.span) == gap.chunk->size && !gap.chunk->reserved ? gap.span
                                                                                : NO_SPAN;
    size_t start = max_size(max_size(gap.span.start, range->kept), search->need->spared);
    start = round_up(start, GRANULE_BYTES);
    return (struct span){start, max_size(start, round_down(gap.span.end, GRANULE_BYTES))};
}

/* Unpinning its units leaves of a gap only its two ends, so the best site touches one of them. */
static void try_site(struct search *search, struct gap gap, struct span units, size_t start)
{
    struct span span = {start, start + search->need->shape.size};
    if (start < gap.place.span.start || span.end > gap.place.span.end)
        return;
    struct span common = span_common(span, units);
    size_t holes = tally_of(&(struct gap){gap.place, gap.low, gap.low}, span).holes;
    size_t cost = holes;
    if (span_length(common) > 0)
        cost += span_length(common) - tally_of(&gap, common).holes;
    span.end = min_size(round_up(span.end, GRANULE_BYTES), gap.place.span.end);
    if (cost < search->site.cost)
        search->site = (struct window){{gap.place.chunk, span}, holes, cost};
}

static void survey(struct search *search, struct gap gap)
{
    const struct need *need = search->need;
    struct span whole = gap.place.span;
    struct span units = units_in(search, gap.place);
    if (!need->headroom_only && span_length(whole) >= need->shape.size) {
        try_windows(search, gap, false);
        try_windows(search, gap, true);
        if (search->heap->range && search->best.cost == SIZE_MAX) {
            size_t start = aligned(search, &gap, whole.start);
            bool splits_hole = gap.low.extent->is_hole && start > extent_start(gap.low.extent);
            try_site(search, gap, units, splits_hole ? round_up(start, GRANULE_BYTES) : start);
            try_site(search, gap, units, round_down(whole.end - need->shape.size, GRANULE_BYTES));
        }
    }
    if (span_length(units) > 0 && !is_over(search))
        search->unit_bytes += span_length(units) - tally_of(&gap, units).holes;
}

static void earmark_units(struct search *search, struct gap gap)
{
    struct span units = units_in(search, gap.place);
    size_t size = search->heap->range ? GRANULE_BYTES : gap.place.chunk->size;
    for (size_t at = units.start; at < units.end && search->paid < search->wanted; at += size) {
        struct span unit = {at, at + size};
        struct tally tally = tally_of(&gap, unit);
        size_t pinned = size - tally.holes;
        if (pinned == 0) {
            at = extent_end(gap.low.extent) - size;
        } else if ((2 * tally.free > pinned) == search->takes_free_units &&
                   span_length(span_common(unit, search->site.place.span)) == 0) {
            pp_earmark_add(search->earmark, (struct place){gap.place.chunk, unit});
            search->paid += pinned;
        }
    }
}

/* Units that are mostly in use pay first, then the headroom, and then the other units. */
static void earmark_growth(struct search *search)
{
    if (search->site.place.chunk)
        pp_earmark_add(search->earmark, search->site.place);
    search->wanted = search->site.holes;
    visit_gaps(search, earmark_units);
    search->wanted = less(search->site.holes, search->headroom);
    search->takes_free_units = true;
    visit_gaps(search, earmark_units);
    search->earmark->headroom = min_size(less(search->site.holes, search->paid), search->headroom);
}

static void keep_room(struct search *search)
{
    pp_earmark_reset(search->heap, search->earmark, search->need->shape.arrival);
    if (search->has_slot) {
        search->earmark->size_class = search->need->shape.size_class;
    } else if (search->best.cost != SIZE_MAX) {
        pp_earmark_add(search->earmark, search->best.place);
        search->earmark->headroom = search->best.holes;
    } else {
        earmark_growth(search);
    }
}

bool pp_fit_find(struct heap *heap, const struct need *need, uint64_t staying,
                 struct earmark *earmark)
{
    struct search search = {heap, need, staying, .best.cost = SIZE_MAX, .earmark = earmark};
    lock_acquire(&heap->lock);
    search.headroom =
        pp_earmarks_leave(heap, less(need->budget, heap->total_bytes), need->shape.arrival);
    search.site.holes = need->shape.size;
    search.site.cost = heap->range && !need->headroom_only ? SIZE_MAX : need->shape.size;
    visit_gaps(&search, survey);
    bool fits = search.has_slot || search.best.cost != SIZE_MAX ||
                (!need->cannot_grow && search.site.cost <= search.headroom + search.unit_bytes);
    if (fits && earmark)
        keep_room(&search);
    lock_release(&heap->lock);
    return fits;
}

void pp_fit_mark_overdue(struct heap *heap)
{
    lock_acquire(&heap->lock);
    LIST_FOR_EACH (node, &heap->chunks) {
        for (struct extent *at = CONTAINER_OF(node, struct chunk, link)->first; at;
             at = at->above) {
            struct slab *slab = at->slab;
            block_mark_overdue(&at->block);
            for (size_t i = 0; slab && i < slab->slot_count; i++)
                block_mark_overdue(&slab->slots[i]);
        }
    }
    lock_release(&heap->lock);
}
