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

/* What one chunk will offer. For a slot the range is empty: the first waiter gets the next one. */
struct offer {
    bool fits;
    bool idle;
    size_t start;
    size_t end;
};

static struct offer offer_of(const struct chunk *chunk, const struct shape *shape, uint64_t staying)
{
    size_t start = 0;
    size_t end = 0;
    for (const struct extent *extent = chunk->first; extent; extent = extent->above) {
        enum outlook outlook = outlook_of(extent, shape, staying);
        if (outlook == OFFERS_SLOT)
            return (struct offer){.fits = true};
        end += extent->block.capacity;
        if (outlook == STAYS)
            start = end;
        size_t needed = start + padding_to(chunk->base + start, shape->alignment) + shape->size;
        if (needed <= end)
            return (struct offer){.fits = true, .start = start, .end = needed};
    }
    return (struct offer){.idle = start == 0 && !chunk->reserved, .end = end};
}

/* The three functions below need the heap's lock. */

static void drop_claim(struct heap *heap)
{
    LIST_FOR_EACH (node, &heap->chunks)
        STORE_RELAXED(&CONTAINER_OF(node, struct chunk, link)->claim_end, 0);
    heap->has_claim = false;
}

static void claim(struct heap *heap, struct chunk *chunk, const struct offer *offer)
{
    if (offer->fits) /* then no idle chunk is needed */
        drop_claim(heap);
    STORE_RELAXED(&chunk->claim_start, offer->start);
    STORE_RELAXED(&chunk->claim_end, offer->end);
    heap->has_claim = true;
}

static bool find_room(struct heap *heap, const struct shape *shape, uint64_t staying, size_t budget,
                      bool claiming)
{
    size_t pinnable = budget - heap->total_bytes;
    bool room = pinnable >= shape->size;
    for (struct list *node = heap->chunks.next; node != &heap->chunks && !room; node = node->next) {
        struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        struct offer offer = offer_of(chunk, shape, staying);
        pinnable += offer.idle ? chunk->size : 0;
        room = offer.fits || pinnable >= shape->size;
        if (claiming && (offer.fits || offer.idle))
            claim(heap, chunk, &offer);
    }
    return room;
}

bool pp_forecast_room(struct heap *heap, const struct shape *shape, uint64_t staying, size_t budget)
{
    lock_acquire(&heap->lock);
    bool room = find_room(heap, shape, staying, budget, false);
    lock_release(&heap->lock);
    return room;
}

void pp_forecast_claim(struct heap *heap, const struct shape *shape, size_t budget)
{
    lock_acquire(&heap->lock);
    drop_claim(heap);
    if (!find_room(heap, shape, BLOCK_LIVE | BLOCK_HELD, budget, true))
        drop_claim(heap);
    lock_release(&heap->lock);
}

void pp_forecast_drop_claim(struct heap *heap)
{
    lock_acquire(&heap->lock);
    drop_claim(heap);
    lock_release(&heap->lock);
}
