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

static bool chunk_will_fit(const struct chunk *chunk, const struct shape *shape, uint64_t staying,
                           bool *will_be_idle)
{
    const char *run = chunk->base;
    for (const struct extent *extent = chunk->first; extent; extent = extent->above) {
        const char *end = block_base(&extent->block) + extent->block.capacity;
        enum outlook outlook = outlook_of(extent, shape, staying);
        if (outlook == STAYS)
            run = end;
        if (outlook == OFFERS_SLOT ||
            run_fits(run, (size_t)(end - run), shape->size, shape->alignment))
            return true;
    }
    *will_be_idle = run == chunk->base && !chunk->reserved;
    return false;
}

bool pp_forecast_room(struct heap *heap, const struct shape *shape, uint64_t staying, size_t budget)
{
    lock_acquire(&heap->lock);
    size_t pinnable = budget - heap->total_bytes;
    bool room = pinnable >= shape->size;
    for (struct list *node = heap->chunks.next; node != &heap->chunks && !room; node = node->next) {
        const struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        bool will_be_idle = false;
        room = chunk_will_fit(chunk, shape, staying, &will_be_idle);
        if (will_be_idle) {
            pinnable += chunk->size;
            room = pinnable >= shape->size;
        }
    }
    lock_release(&heap->lock);
    return room;
}
