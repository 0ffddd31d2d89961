/*
 * A supply of chunks, each from one pin.
 *
 * Unpinning can wait for the whole GPU, so it runs with no lock: the chunks are first detached from
 * the heap, and count as pinned until they are gone.
 */
#include "pool/supply.h"

#include "base/clock.h"
#include "base/error.h"
#include "pool/chunk_policy.h"

#include <stdlib.h>

struct pinned_chunk {
    struct chunk chunk;
    struct mapping mapping;
};

static struct pinned_chunk *chunk_at(struct list *node)
{
    return CONTAINER_OF(node, struct pinned_chunk, chunk.link);
}

/* Needs the growth lock. Adds one chunk, prepared but not attached, to chunks. */
static pinpool_status pin_chunk(struct supply *supply, size_t size, size_t alignment,
                                struct list *chunks)
{
    struct source *source = &supply->source;
    struct pinned_chunk *pinned = malloc(sizeof *pinned);
    if (!pinned)
        return FAIL_NO_METADATA();
    int64_t started = pp_clock_now();
    pinpool_status status = source->ops->pin(source, size, alignment, &pinned->mapping);
    if (status == PINPOOL_OK) {
        pinned->chunk = (struct chunk){
            .base = pinned->mapping.base,
            .device_base = pinned->mapping.device_base,
            .size = pinned->mapping.size,
        };
        status = pp_heap_prepare_chunk(supply->heap, &pinned->chunk);
        if (status != PINPOOL_OK)
            (void)source->ops->unpin(source, &pinned->mapping);
    }
    if (status != PINPOOL_OK) {
        free(pinned);
        return status;
    }
    pp_supply_count_pin(supply, pinned->chunk.size, started);
    list_push_back(chunks, &pinned->chunk.link);
    return PINPOOL_OK;
}

/* Needs the growth lock. Halves *size while the driver refuses it, down to least. */
static pinpool_status pin_at_most(struct supply *supply, size_t *size, size_t least,
                                  size_t alignment, struct list *chunks)
{
    pinpool_status status = pin_chunk(supply, *size, alignment, chunks);
    while (status == PINPOOL_ERR_NO_MEMORY && *size > least) {
        *size = max_size(round_up(*size / 2, PAGE_BYTES), least);
        status = pin_chunk(supply, *size, alignment, chunks);
    }
    return status;
}

static void attach_all(struct supply *supply, struct list *chunks, bool reserved)
{
    for (struct list *node; (node = list_pop_front(chunks));) {
        struct chunk *chunk = &chunk_at(node)->chunk;
        chunk->reserved = reserved;
        pp_supply_begin_use(supply, chunk->base, chunk->size);
        pp_heap_attach(supply->heap, chunk);
    }
}

/* Leaves in chunks those that the driver refused to unpin. */
static pinpool_status unpin_all(struct supply *supply, struct list *chunks)
{
    pinpool_status result = PINPOOL_OK;
    struct list refused;
    list_init(&refused);
    for (struct list *node; (node = list_pop_front(chunks));) {
        struct pinned_chunk *pinned = chunk_at(node);
        pp_supply_end_use(supply, pinned->chunk.base, pinned->chunk.size);
        int64_t started = pp_clock_now();
        pinpool_status status = supply->source.ops->unpin(&supply->source, &pinned->mapping);
        if (status != PINPOOL_OK) {
            result = status;
            list_push_back(&refused, node);
            continue;
        }
        pp_supply_count_unpin(supply, pinned->chunk.size, started);
        pp_heap_forget_chunk(supply->heap, &pinned->chunk);
        free(pinned);
    }
    list_move_all(chunks, &refused);
    return result;
}

pinpool_status pp_supply_unpin(struct supply *supply, struct list *chunks)
{
    pinpool_status status = unpin_all(supply, chunks);
    attach_all(supply, chunks, false);
    return status;
}

static pinpool_status chunks_release(struct supply *supply)
{
    struct list chunks;
    list_init(&chunks);
    pp_heap_detach_all(supply->heap, &chunks);
    pinpool_status status = unpin_all(supply, &chunks);
    if (status != PINPOOL_OK) /* this is the last chance */
        status = unpin_all(supply, &chunks);
    for (struct list *node; (node = list_pop_front(&chunks));)
        free(chunk_at(node));
    return status;
}

static bool should_shrink_first(const struct supply *supply, const struct shape *shape,
                                const struct growth *growth, size_t idle)
{
    if (supply_headroom(supply) < shape->size)
        return supply_headroom(supply) + idle >= shape->size;
    return supply->shrink_before_growth && idle > MAX_IDLE_BEFORE_GROWTH &&
           !(growth->uses_in_flight && supply->source.ops->unpin_waits_for_gpu);
}

/* False if there is nothing that this request may unpin. */
static bool name_surplus(struct supply *supply, struct growth *growth)
{
    if (growth->may_unpin)
        pp_heap_detach_idle(supply->heap, 0, &growth->surplus);
    LIST_FOR_EACH (node, &growth->surplus)
        growth->largest_released = max_size(growth->largest_released, chunk_at(node)->chunk.size);
    return !list_is_empty(&growth->surplus);
}

static pinpool_status chunks_grow(struct supply *supply, const struct shape *shape,
                                  struct growth *growth)
{
    struct idle_chunks idle = pp_heap_idle(supply->heap);
    if (should_shrink_first(supply, shape, growth, idle.bytes) && name_surplus(supply, growth))
        return PINPOOL_OK;
    size_t room = supply_headroom(supply);
    if (heap_claim_binds(supply->heap, shape))
        room -= min_size(room, supply->heap->claimed_headroom);
    if (growth->overtaking)
        room = min_size(room, round_up(shape->size, GRANULE_BYTES));
    if (room < shape->size)
        return PINPOOL_OK;
    struct chunk_history history = {
        .pinned = supply->pinned_bytes - min_size(supply->adopted_bytes, supply->pinned_bytes),
        .released = growth->largest_released,
        .stranded = idle.bytes > MAX_IDLE_BEFORE_GROWTH ? min_size(idle.largest, shape->size) : 0,
    };
    size_t size = min_size(pp_chunk_size_for(shape->size, history), room);
    struct list chunks;
    list_init(&chunks);
    pinpool_status status =
        pin_at_most(supply, &size, round_up(shape->size, PAGE_BYTES), shape->alignment, &chunks);
    attach_all(supply, &chunks, false);
    growth->pinned = status == PINPOOL_OK;
    return status == PINPOOL_ERR_NO_MEMORY && name_surplus(supply, growth) ? PINPOOL_OK : status;
}

static pinpool_status chunks_trim(struct supply *supply, size_t keep_bytes)
{
    struct list idle;
    list_init(&idle);
    pp_heap_detach_idle(supply->heap, keep_bytes, &idle);
    return pp_supply_unpin(supply, &idle);
}

/* Needs the growth lock. On failure, pieces has what must be rolled back. */
static pinpool_status pin_reserve(struct supply *supply, size_t bytes, struct list *pieces)
{
    size_t missing = bytes - min_size(bytes, supply->reserved_bytes);
    if (missing > supply_headroom(supply))
        return pp_supply_refuse_reserve(supply, missing);
    size_t piece = missing;
    for (size_t left = missing; left > 0; left -= chunk_at(pieces->prev)->chunk.size) {
        piece = min_size(piece, left);
        pinpool_status status = pin_at_most(supply, &piece, GRANULE_BYTES, PAGE_BYTES, pieces);
        if (status != PINPOOL_OK)
            return status;
    }
    attach_all(supply, pieces, true);
    supply->reserved_bytes += missing;
    return PINPOOL_OK;
}

static pinpool_status try_reserve(struct supply *supply, size_t bytes)
{
    struct list pieces;
    list_init(&pieces);
    lock_acquire(&supply->growth_lock);
    pinpool_status status = pin_reserve(supply, bytes, &pieces);
    lock_release(&supply->growth_lock);
    (void)pp_supply_unpin(supply, &pieces);
    return status;
}

static pinpool_status chunks_reserve(struct supply *supply, size_t bytes)
{
    pinpool_status status = try_reserve(supply, bytes);
    bool refused = status == PINPOOL_ERR_NO_MEMORY && pp_heap_idle(supply->heap).bytes > 0;
    if (status != PINPOOL_ERR_BUDGET && !refused)
        return status;
    status = chunks_trim(supply, 0);
    /* Chunks that another thread is unpinning are about to make room too. */
    for (struct backoff backoff = {0};
         supply->pinned_bytes > pp_heap_usage(supply->heap).total_bytes + supply->adopted_bytes;)
        pp_backoff_pause(&backoff, NO_DEADLINE);
    return status == PINPOOL_OK ? try_reserve(supply, bytes) : status;
}

const struct supply_ops pp_chunk_supply = {chunks_grow, chunks_trim, chunks_reserve,
                                           chunks_release};
