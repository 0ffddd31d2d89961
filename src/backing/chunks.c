/*
 * A backing of chunks, each from one pin.
 *
 * Unpinning can wait for the whole GPU, so it runs with no lock: the chunks are first detached from
 * the heap, and count as pinned until they are gone.
 */
#include "backing/backing.h"

#include "backing/chunk_policy.h"
#include "base/clock.h"
#include "base/error.h"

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
static pinpool_status pin_chunk(struct backing *backing, size_t size, size_t alignment,
                                struct list *chunks)
{
    struct source *source = &backing->source;
    struct pinned_chunk *pinned = malloc(sizeof *pinned);
    if (!pinned)
        return FAIL_NO_METADATA();
    int64_t started = pp_clock_now();
    pinpool_status status = pp_source_pin(source, size, alignment, &pinned->mapping);
    if (status == PINPOOL_OK) {
        pinned->chunk = (struct chunk){
            .base = pinned->mapping.base,
            .device_base = pinned->mapping.device_base,
            .size = pinned->mapping.size,
        };
        status = pp_heap_prepare_chunk(backing->heap, &pinned->chunk);
        if (status != PINPOOL_OK)
            (void)source->ops->unpin(source, &pinned->mapping);
    }
    if (status != PINPOOL_OK) {
        free(pinned);
        return status;
    }
    pp_backing_count_pin(backing, pinned->chunk.size, started);
    list_push_back(chunks, &pinned->chunk.link);
    return PINPOOL_OK;
}

/* Needs the growth lock. Halves *size while the driver refuses it, down to least. */
static pinpool_status pin_at_most(struct backing *backing, size_t *size, size_t least,
                                  size_t alignment, struct list *chunks)
{
    pinpool_status status = pin_chunk(backing, *size, alignment, chunks);
    while (status == PINPOOL_ERR_NO_MEMORY && *size > least) {
        *size = max_size(round_up(*size / 2, PAGE_BYTES), least);
        status = pin_chunk(backing, *size, alignment, chunks);
    }
    return status;
}

static void attach_all(struct backing *backing, struct list *chunks, bool reserved)
{
    for (struct list *node; (node = list_pop_front(chunks));) {
        struct chunk *chunk = &chunk_at(node)->chunk;
        chunk->reserved = reserved;
        pp_backing_begin_use(backing, chunk->base, chunk->size);
        pp_heap_attach(backing->heap, chunk);
    }
}

/* Leaves in chunks those that the driver refused to unpin. */
static pinpool_status unpin_all(struct backing *backing, struct list *chunks)
{
    pinpool_status result = PINPOOL_OK;
    struct list refused;
    list_init(&refused);
    for (struct list *node; (node = list_pop_front(chunks));) {
        struct pinned_chunk *pinned = chunk_at(node);
        pp_backing_end_use(backing, pinned->chunk.base, pinned->chunk.size);
        int64_t started = pp_clock_now();
        pinpool_status status = backing->source.ops->unpin(&backing->source, &pinned->mapping);
        if (status != PINPOOL_OK) {
            result = status;
            list_push_back(&refused, node);
            continue;
        }
        pp_backing_count_unpin(backing, pinned->chunk.size, started);
        if (backing->lender)
            pp_backing_disown(backing->lender, pinned->chunk.size);
        pp_heap_forget_chunk(backing->heap, &pinned->chunk);
        free(pinned);
    }
    list_move_all(chunks, &refused);
    return result;
}

pinpool_status pp_backing_unpin(struct backing *backing, struct list *chunks)
{
    pinpool_status status = unpin_all(backing, chunks);
    attach_all(backing, chunks, false);
    return status;
}

pinpool_status pp_backing_add_chunk(struct backing *backing, size_t size)
{
    struct list chunks;
    list_init(&chunks);
    backing_lock_for_growth(backing);
    pinpool_status status = pin_chunk(backing, size, PAGE_BYTES, &chunks);
    attach_all(backing, &chunks, false);
    lock_release(&backing->growth_lock);
    return status;
}

static pinpool_status chunks_release(struct backing *backing)
{
    struct list chunks;
    list_init(&chunks);
    pp_heap_detach_all(backing->heap, &chunks);
    pinpool_status status = unpin_all(backing, &chunks);
    if (status != PINPOOL_OK) /* this is the last chance */
        status = unpin_all(backing, &chunks);
    for (struct list *node; (node = list_pop_front(&chunks));)
        free(chunk_at(node));
    return status;
}

/* False if there is nothing that this request may unpin. */
static bool name_surplus(struct backing *backing, struct growth *growth)
{
    if (growth->may_unpin)
        pp_heap_detach_idle(backing->heap, 0, growth->shape.arrival, &growth->surplus);
    LIST_FOR_EACH (node, &growth->surplus)
        growth->largest_released = max_size(growth->largest_released, chunk_at(node)->chunk.size);
    return !list_is_empty(&growth->surplus);
}

/* Whether the headroom covers the size. If not, but idle chunks would, names those. */
static bool can_pin(struct backing *backing, struct growth *growth, size_t size)
{
    size_t headroom = backing_headroom(backing, growth);
    if (headroom < size &&
        headroom + pp_heap_idle(backing->heap, growth->shape.arrival).bytes >= size)
        (void)name_surplus(backing, growth);
    return headroom >= size;
}

static pinpool_status chunks_make_headroom(struct backing *backing, struct growth *growth)
{
    (void)can_pin(backing, growth, growth->shape.size);
    return PINPOOL_OK;
}

static bool should_shrink_first(const struct backing *backing, const struct growth *growth,
                                size_t idle)
{
    return backing->shrink_before_growth && idle > MAX_IDLE_BEFORE_GROWTH &&
           !(growth->gpu_may_be_busy && backing->source.ops->unpin_waits_for_gpu);
}

static struct chunk_history note_growth(struct backing *backing, const struct growth *growth,
                                        struct idle_chunks idle)
{
    struct heap_usage usage = pp_heap_usage(backing->heap);
    size_t in_use = usage.total_bytes - usage.free_bytes;
    size_t peak = min_size(backing->peak_in_use, usage.total_bytes); /* an unpin forgets it */
    backing->peak_in_use = max_size(peak, in_use);
    return (struct chunk_history){
        .pinned = less(backing->pinned_bytes, backing->adopted_bytes),
        .released = growth->largest_released,
        .stranded =
            idle.bytes > MAX_IDLE_BEFORE_GROWTH ? min_size(idle.largest, growth->shape.size) : 0,
        .leftover = less(usage.free_bytes, idle.bytes),
        .is_at_peak = in_use > 0 && in_use >= peak,
    };
}

static pinpool_status chunks_grow(struct backing *backing, struct growth *growth)
{
    const struct shape *shape = &growth->shape;
    if (backing->source.shared_file) /* a channel's, which gives it its chunks */
        return PINPOOL_OK;
    struct idle_chunks idle = pp_heap_idle(backing->heap, shape->arrival);
    if (!can_pin(backing, growth, shape->size) ||
        (should_shrink_first(backing, growth, idle.bytes) && name_surplus(backing, growth)))
        return PINPOOL_OK;
    struct chunk_history history = note_growth(backing, growth, idle);
    size_t size = growth->is_exact
                      ? round_up(shape->size, GRANULE_BYTES)
                      : pp_chunk_size_for(round_up(shape->size, shape->alignment), history);
    /* A new earmark may just have lowered the headroom, and its waiter will notice. */
    size = min_size(size, max_size(backing_headroom(backing, growth), shape->size));
    struct list chunks;
    list_init(&chunks);
    pinpool_status status =
        pin_at_most(backing, &size, round_up(shape->size, PAGE_BYTES), shape->alignment, &chunks);
    growth->pinned = status == PINPOOL_OK;
    if (growth->pinned)
        pp_earmark_extend(backing->heap, growth->earmark, shape->arrival,
                          (struct place){&chunk_at(chunks.next)->chunk, {0, size}});
    attach_all(backing, &chunks, false);
    return status == PINPOOL_ERR_NO_MEMORY && name_surplus(backing, growth) ? PINPOOL_OK : status;
}

static pinpool_status chunks_trim(struct backing *backing, size_t keep_bytes)
{
    struct list idle;
    list_init(&idle);
    pp_heap_detach_idle(backing->heap, keep_bytes, LAST_ARRIVAL, &idle);
    return pp_backing_unpin(backing, &idle);
}

static pinpool_status chunks_unpin_withheld(struct backing *backing, struct extent *unit)
{
    if (backing->source.shared_file)
        pp_shared_file_withhold(backing->source.shared_file, unit->chunk->base,
                                unit->block.lifetime);
    struct list chunks;
    list_init(&chunks);
    list_push_back(&chunks, &unit->chunk->link);
    return pp_backing_unpin(backing, &chunks);
}

/* If the driver refuses, what was pinned goes back, and idle chunks go before a second try. */
static pinpool_status chunks_reserve(struct backing *backing, struct growth *growth)
{
    size_t missing = pp_backing_reserve_lacks(backing, growth->shape.size);
    if (!can_pin(backing, growth, missing))
        return PINPOOL_OK;
    struct list chunks;
    list_init(&chunks);
    size_t size = missing;
    for (size_t left = missing; left > 0; left -= chunk_at(chunks.prev)->chunk.size) {
        size = min_size(size, left);
        pinpool_status status = pin_at_most(backing, &size, GRANULE_BYTES, PAGE_BYTES, &chunks);
        if (status != PINPOOL_OK) {
            bool tries_again = status == PINPOOL_ERR_NO_MEMORY && name_surplus(backing, growth);
            list_move_all(&growth->surplus, &chunks);
            return tries_again ? PINPOOL_OK : status;
        }
    }
    attach_all(backing, &chunks, true);
    backing->reserved_bytes += missing;
    growth->pinned = true;
    return PINPOOL_OK;
}

const struct backing_ops pp_chunk_backing = {chunks_grow,           chunks_reserve,
                                             chunks_make_headroom,  chunks_trim,
                                             chunks_unpin_withheld, chunks_release};
