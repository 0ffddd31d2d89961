#include "arena/heap.h"

#include "arena/address_map.h"
#include "arena/earmark.h"
#include "arena/runs.h"
#include "base/error.h"

#include <string.h>

/* Every static function here needs the heap's lock. */

/* The smallest free run that fits, and the lowest of those. The block begins *padding into it. */
static struct extent *best_fit(const struct heap *heap, const struct shape *shape, size_t *padding)
{
    FOR_EACH_EXTENT (run, &heap->free_runs, shape->size) {
        if (shape->largest_chunk && run->chunk->size > shape->largest_chunk)
            continue;
        FOR_EACH_OPEN_PART (part, heap, run->chunk, extent_span(run), shape->arrival) {
            size_t start = part.start + padding_to(run->chunk->base + part.start, shape->alignment);
            *padding = start - extent_start(run);
            if (start + shape->size <= part.end)
                return run;
        }
    }
    return NULL;
}

static struct extent *carve(struct heap *heap, struct extent *run, size_t padding, size_t size)
{
    pp_runs_remove_free(heap, run);
    if (padding) {
        struct extent *skipped = run;
        run = pp_runs_split(heap, skipped, padding);
        pp_runs_add_free(heap, skipped);
    }
    size_t pages = round_up(size, PAGE_BYTES);
    if (run->block.capacity > pages)
        pp_runs_add_free(heap, pp_runs_split(heap, run, pages));
    return run;
}

static void note_use(const struct extent *extent)
{
    size_t first = extent_start(extent) / GRANULE_BYTES;
    memset(&extent->chunk->ages[first], 0, (extent_end(extent) - 1) / GRANULE_BYTES - first + 1);
}

static bool is_idle(const struct heap *heap, const struct chunk *chunk, uint64_t arrival)
{
    return !chunk->reserved && chunk->first->is_free && !chunk->first->above &&
           !pp_earmarks_bar(heap, (struct place){chunk, {0, chunk->size}}, arrival);
}

void pp_heap_detach(struct heap *heap, struct chunk *chunk)
{
    heap->total_bytes -= chunk->size;
    pp_earmarks_note_unpin(heap, (struct place){chunk, {0, chunk->size}});
    list_remove(&chunk->link);
}

static void detach(struct heap *heap, struct chunk *chunk, struct list *detached)
{
    pp_heap_detach(heap, chunk);
    list_push_back(detached, &chunk->link);
}

void pp_heap_init(struct heap *heap, void *pool)
{
    *heap = (struct heap){.pool = pool};
    pp_lock_init(&heap->lock, RANK_HEAP);
    list_init(&heap->chunks);
    list_init(&heap->earmarks);
}

void pp_heap_destroy(struct heap *heap)
{
    pp_runs_free_descriptors(heap);
    pp_lock_destroy(&heap->lock);
}

pinpool_status pp_heap_prepare_chunk(struct heap *heap, struct chunk *chunk)
{
    if (!pp_map_prepare(chunk->base, chunk->size))
        return FAIL_NO_METADATA();
    lock_acquire(&heap->lock);
    pinpool_status status = pp_runs_prepare(heap);
    if (status == PINPOOL_OK)
        pp_runs_cover(heap, chunk);
    lock_release(&heap->lock);
    return status;
}

/* The list is kept largest first, which is the order in which idle chunks are worth keeping. */
void pp_heap_attach(struct heap *heap, struct chunk *chunk)
{
    lock_acquire(&heap->lock);
    struct list *before = heap->chunks.prev;
    while (before != &heap->chunks && CONTAINER_OF(before, struct chunk, link)->size < chunk->size)
        before = before->prev;
    list_push_front(before, &chunk->link);
    heap->total_bytes += chunk->size;
    if (!(chunk->first->block.state & BLOCK_HELD_BY_CHILD))
        pp_runs_add_free(heap, chunk->first);
    lock_release(&heap->lock);
}

struct idle_chunks pp_heap_idle(struct heap *heap, uint64_t arrival)
{
    struct idle_chunks idle = {0};
    lock_acquire(&heap->lock);
    LIST_FOR_EACH (node, &heap->chunks) {
        struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        if (is_idle(heap, chunk, arrival)) {
            idle.bytes += chunk->size;
            idle.largest = max_size(idle.largest, chunk->size);
        }
    }
    lock_release(&heap->lock);
    return idle;
}

void pp_heap_detach_idle(struct heap *heap, size_t keep_bytes, uint64_t arrival,
                         struct list *detached)
{
    lock_acquire(&heap->lock);
    for (struct list *node = heap->chunks.next; node != &heap->chunks;) {
        struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        node = node->next;
        if (!is_idle(heap, chunk, arrival))
            continue;
        if (chunk->size <= keep_bytes) {
            keep_bytes -= chunk->size;
        } else {
            pp_runs_remove_free(heap, chunk->first);
            detach(heap, chunk, detached);
        }
    }
    lock_release(&heap->lock);
}

void pp_heap_detach_all(struct heap *heap, struct list *detached)
{
    lock_acquire(&heap->lock);
    while (!list_is_empty(&heap->chunks))
        detach(heap, CONTAINER_OF(heap->chunks.next, struct chunk, link), detached);
    heap->free_runs = (struct extent_index){0};
    heap->free_bytes = 0;
    lock_release(&heap->lock);
}

void pp_heap_forget_chunk(struct heap *heap, struct chunk *chunk)
{
    lock_acquire(&heap->lock);
    chunk->first->block.state &= ~BLOCK_BUSY; /* it may have been withheld */
    pp_runs_forget(heap, chunk->first);
    lock_release(&heap->lock);
}

pinpool_status pp_heap_take(struct heap *heap, const struct shape *shape, struct extent **extent)
{
    lock_acquire(&heap->lock);
    size_t padding = 0;
    struct extent *run = best_fit(heap, shape, &padding);
    pinpool_status status = run ? pp_runs_prepare(heap) : PINPOOL_OK;
    *extent = run && status == PINPOOL_OK ? carve(heap, run, padding, shape->size) : NULL;
    lock_release(&heap->lock);
    return status;
}

void pp_heap_give(struct heap *heap, struct extent *extent)
{
    lock_acquire(&heap->lock);
    STORE_RELAXED(&extent->slab, NULL);
    if (extent->chunk->ages)
        note_use(extent);
    if (extent->above && extent->above->is_free) {
        pp_runs_remove_free(heap, extent->above);
        pp_runs_merge_with_above(heap, extent);
    }
    if (extent->below && extent->below->is_free) {
        extent = extent->below;
        pp_runs_remove_free(heap, extent);
        pp_runs_merge_with_above(heap, extent);
    }
    pp_runs_add_free(heap, extent);
    lock_release(&heap->lock);
}

/* A slot that slips into a new earmark is found there at the waiter's next review. */
bool pp_heap_bars_slab(struct heap *heap, const struct extent *slab, const struct shape *shape)
{
    if (LIKELY(!LOAD_RELAXED(&heap->has_earmarks)))
        return false;
    lock_acquire(&heap->lock);
    bool bars =
        pp_earmarks_bar_slots(heap, shape) ||
        pp_earmarks_bar(heap, (struct place){slab->chunk, extent_span(slab)}, shape->arrival);
    lock_release(&heap->lock);
    return bars;
}

size_t pp_heap_open_headroom(struct heap *heap, size_t headroom, uint64_t arrival)
{
    lock_acquire(&heap->lock);
    headroom = pp_earmarks_leave(heap, headroom, arrival);
    lock_release(&heap->lock);
    return headroom;
}

struct heap_usage pp_heap_usage(struct heap *heap)
{
    lock_acquire(&heap->lock);
    struct heap_usage usage = {
        .total_bytes = heap->total_bytes,
        .free_bytes = heap->free_bytes,
        .largest_free = pp_extent_index_largest(&heap->free_runs),
        .metadata_bytes = heap->metadata_bytes + map_bytes_for(heap->total_bytes),
    };
    lock_release(&heap->lock);
    return usage;
}

void pp_heap_visit(struct heap *heap, void (*visit)(void *context, struct extent *extent),
                   void *context)
{
    lock_acquire(&heap->lock);
    LIST_FOR_EACH (node, &heap->chunks) {
        const struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        for (struct extent *extent = chunk->first; extent; extent = extent->above)
            visit(context, extent);
    }
    lock_release(&heap->lock);
}
