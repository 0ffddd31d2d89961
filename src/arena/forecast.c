#include "arena/forecast.h"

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
};

static bool is_wanted(struct search *search)
{
    if (search->skip == 0)
        return true;
    search->skip--;
    return false;
}

static struct offer offer_of(const struct chunk *chunk, struct search *search)
{
    const struct shape *shape = search->shape;
    size_t start = 0;
    size_t end = 0;
    for (const struct extent *extent = chunk->first; extent; extent = extent->above) {
        enum outlook outlook = outlook_of(extent, shape, search->staying);
        end += extent->block.capacity;
        if (outlook == OFFERS_SLOT && is_wanted(search))
            return (struct offer){.fits = true};
        if (outlook != COMES_BACK)
            start = end;
        size_t needed = start + padding_to(chunk->base + start, shape->alignment) + shape->size;
        if (needed <= end && is_wanted(search))
            return (struct offer){.fits = true, .start = start, .end = needed};
        if (needed <= end)
            start = end;
    }
    return (struct offer){.idle = start == 0 && !chunk->reserved, .end = end};
}

/* The three functions below need the heap's lock. */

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
static bool find_room(struct heap *heap, struct search search)
{
    size_t headroom = search.budget - heap->total_bytes;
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
        struct offer offer = offer_of(chunk, &search);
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
