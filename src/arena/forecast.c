#include "arena/forecast.h"

#include "arena/range.h"
#include "arena/runs.h"
#include "arena/slab.h"

enum outlook { STAYS, COMES_BACK, OFFERS_SLOT };

static enum outlook outlook_of(const struct extent *extent, const struct shape *shape,
                               uint64_t staying)
{
    const struct slab *slab = extent->slab;
    if (!slab)
        return extent->block.state & staying ? STAYS : COMES_BACK;
    enum outlook outlook = COMES_BACK;
    for (size_t i = 0; i < slab->slot_count; i++) {
        if (slab->slots[i].state & staying)
            outlook = STAYS;
        else if (slab->size_class == shape->size_class)
            return OFFERS_SLOT;
    }
    return outlook;
}

struct search {
    const struct shape *shape;
    uint64_t staying;
    size_t budget;
    unsigned skip; /* places still to pass over */
    bool claiming;
};

/* What one chunk will offer. For a slot the range is empty: waiters try for slots in order. */
struct offer {
    bool fits;
    bool idle;
    size_t start;
    size_t end;
    size_t missing; /* of it: holes, which take headroom to fill */
};

static bool is_wanted(struct search *search)
{
    if (search->skip == 0)
        return true;
    search->skip--;
    return false;
}

/* The extents in a row that will come back, and how much of them is holes. */
struct window {
    const struct extent *first;
    size_t holes;
};

/* If the headroom falls short, a place that begins after the window's first hole may still do. */
static bool find_in_window(struct window *window, const struct extent *last,
                           const struct shape *shape, size_t headroom, struct offer *offer)
{
    while (window->first != last->above) {
        size_t start = extent_start(window->first);
        size_t end = start + padding_to(last->chunk->base + start, shape->alignment) + shape->size;
        if (end > extent_end(last))
            return false;
        size_t beyond = last->is_hole ? min_size(extent_end(last) - end, last->block.capacity) : 0;
        *offer = (struct offer){
            .fits = true, .start = start, .end = end, .missing = window->holes - beyond};
        if (offer->missing <= headroom)
            return true;
        while (!window->first->is_hole)
            window->first = window->first->above;
        window->holes -= window->first->block.capacity;
        window->first = window->first->above;
    }
    return false;
}

static struct offer offer_of(const struct chunk *chunk, struct search *search, size_t headroom)
{
    struct window window = {chunk->first, 0};
    for (const struct extent *extent = chunk->first; extent; extent = extent->above) {
        enum outlook outlook = outlook_of(extent, search->shape, search->staying);
        if (outlook == OFFERS_SLOT && is_wanted(search))
            return (struct offer){.fits = true};
        window.holes += extent->is_hole ? extent->block.capacity : 0;
        struct offer offer;
        if (outlook == COMES_BACK &&
            !find_in_window(&window, extent, search->shape, headroom, &offer))
            continue;
        if (outlook == COMES_BACK && is_wanted(search))
            return offer;
        window = (struct window){extent->above, 0};
    }
    return (struct offer){.idle = window.first == chunk->first && !chunk->reserved,
                          .end = chunk->size};
}

/* The stretch of a range between two extents that stay. */
struct gap {
    struct span span;
    size_t first_hole;
    size_t hole_bytes;
};

/* Moves *next past the gap that begins there, and past the extent that ends it. */
static struct gap next_gap(const struct extent **next, const struct search *search)
{
    const struct extent *extent = *next;
    struct gap gap = {{extent_start(extent), extent_start(extent)}, SIZE_MAX, 0};
    for (; extent && outlook_of(extent, search->shape, search->staying) == COMES_BACK;
         extent = extent->above) {
        gap.span.end = extent_end(extent);
        if (extent->is_hole) {
            gap.first_hole = min_size(gap.first_hole, extent_start(extent));
            gap.hole_bytes += extent->block.capacity;
        }
    }
    *next = extent ? extent->above : NULL;
    return gap;
}

/* How much of the gap's one hole the shape needs: at the gap's start, or at its end. */
static size_t missing_in(struct span gap, struct span hole, const struct shape *shape)
{
    size_t end = round_up(gap.start, shape->alignment) + shape->size;
    if (end > gap.end)
        return SIZE_MAX;
    size_t at_start = min_size(max_size(end, hole.start), hole.end) - hole.start;
    size_t start = round_down(gap.end - shape->size, PIECE_BYTES);
    if (start < hole.start || hole.end == gap.end)
        return at_start;
    return min_size(at_start, hole.end - min_size(start, hole.end));
}

/* Unmapping every idle piece leaves of a gap only its two ends, and one hole between them. */
static bool fits_after_unmapping(const struct range *range, const struct search *search,
                                 size_t headroom)
{
    size_t least_missing = SIZE_MAX;
    for (const struct extent *next = range->chunk.first; next;) {
        struct gap gap = next_gap(&next, search);
        size_t hole_start = max_size(round_up(gap.span.start, PIECE_BYTES), range->kept);
        hole_start = min_size(hole_start, min_size(gap.first_hole, gap.span.end));
        size_t hole_end = max_size(round_down(gap.span.end, PIECE_BYTES), hole_start);
        headroom += hole_end - hole_start - min_size(gap.hole_bytes, hole_end - hole_start);
        least_missing =
            min_size(least_missing,
                     missing_in(gap.span, (struct span){hole_start, hole_end}, search->shape));
    }
    return least_missing <= headroom;
}

/* The five functions below need the heap's lock. */

static void drop_claim(struct heap *heap)
{
    LIST_FOR_EACH (node, &heap->chunks)
        STORE_RELAXED(&CONTAINER_OF(node, struct chunk, link)->claim_end, 0);
    heap->claimed_headroom = 0;
    heap->claimant = NOT_IN_LINE;
}

static void claim(struct heap *heap, struct chunk *chunk, const struct offer *offer,
                  uint64_t arrival)
{
    if (offer->fits) /* then no idle chunk is needed */
        drop_claim(heap);
    STORE_RELAXED(&chunk->claimant, arrival);
    STORE_RELAXED(&chunk->claim_start, offer->start);
    STORE_RELAXED(&chunk->claim_end, offer->end);
}

/* A place is a slot, a run, or enough idle chunks to be replaced by one, with the headroom. */
static bool find_room_in_chunks(struct heap *heap, struct search search)
{
    size_t headroom = search.budget - min_size(heap->total_bytes, search.budget);
    size_t size = search.shape->size;
    size_t idle = 0;
    for (struct list *node = heap->chunks.next;; node = node->next) {
        if (headroom + idle >= size) {
            if (is_wanted(&search))
                break;
            idle = 0;
            drop_claim(heap);
        }
        if (node == &heap->chunks)
            return false;
        struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        struct offer offer = offer_of(chunk, &search, 0);
        if (search.claiming && (offer.fits || offer.idle))
            claim(heap, chunk, &offer, search.shape->arrival);
        if (offer.fits)
            return true;
        idle += offer.idle ? chunk->size : 0;
    }
    if (search.claiming)
        heap->claimed_headroom = size - min_size(idle, size);
    return true;
}

/* A place is a slot, or a run whose holes the headroom covers. The last is the whole range. */
static bool find_room_in_range(struct heap *heap, struct search search)
{
    struct chunk *chunk = &heap->range->chunk;
    size_t headroom = search.budget - min_size(heap->total_bytes, search.budget);
    struct offer offer = offer_of(chunk, &search, headroom);
    if (!offer.fits && fits_after_unmapping(heap->range, &search, headroom) && is_wanted(&search))
        offer = (struct offer){.fits = true, .end = chunk->size, .missing = headroom};
    if (offer.fits && search.claiming) {
        claim(heap, chunk, &offer, search.shape->arrival);
        heap->claimed_headroom = round_up(offer.missing, PIECE_BYTES);
    }
    return offer.fits;
}

static bool find_room(struct heap *heap, struct search search)
{
    return heap->range ? find_room_in_range(heap, search) : find_room_in_chunks(heap, search);
}

bool pp_forecast_room(struct heap *heap, const struct shape *shape, uint64_t staying, size_t budget)
{
    lock_acquire(&heap->lock);
    bool room = find_room(heap, (struct search){shape, staying, budget, 0, false});
    lock_release(&heap->lock);
    return room;
}

bool pp_forecast_claim(struct heap *heap, const struct shape *shape, uint64_t staying,
                       size_t budget, unsigned skip)
{
    bool claimed = false;
    lock_acquire(&heap->lock);
    if (!heap_claim_binds(heap, shape)) {
        drop_claim(heap);
        claimed = find_room(heap, (struct search){shape, staying, budget, skip, true});
        if (claimed)
            heap->claimant = shape->arrival;
        else
            drop_claim(heap);
    }
    lock_release(&heap->lock);
    return claimed;
}

void pp_forecast_drop_claim(struct heap *heap, const struct shape *shape)
{
    lock_acquire(&heap->lock);
    if (heap->claimant == shape->arrival)
        drop_claim(heap);
    lock_release(&heap->lock);
}
