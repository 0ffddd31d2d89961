#include "arena/heap.h"

#include "arena/address_map.h"
#include "arena/size_class.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

struct descriptor_batch {
    struct descriptor_batch *next;
    struct extent extents[31];
};

/* Every static function here needs the heap's lock. */

static void put_descriptor(struct heap *heap, struct extent *extent)
{
    extent->above = heap->spare_descriptors;
    heap->spare_descriptors = extent;
}

static struct extent *get_descriptor(struct heap *heap)
{
    struct extent *extent = heap->spare_descriptors;
    heap->spare_descriptors = extent->above;
    return extent;
}

/* An aligned take can split twice. */
static pinpool_status ensure_two_descriptors(struct heap *heap)
{
    if (heap->spare_descriptors && heap->spare_descriptors->above)
        return PINPOOL_OK;
    struct descriptor_batch *batch = aligned_alloc(CACHE_LINE, sizeof *batch);
    if (!batch)
        return FAIL_NO_METADATA();
    memset(batch, 0, sizeof *batch);
    batch->next = heap->batches;
    heap->batches = batch;
    heap->metadata_bytes += sizeof *batch;
    for (size_t i = 0; i < ARRAY_LENGTH(batch->extents); i++) {
        batch->extents[i].block.pool = heap->pool;
        batch->extents[i].block.size_class = LARGE_CLASS;
        put_descriptor(heap, &batch->extents[i]);
    }
    return PINPOOL_OK;
}

static void place(struct extent *extent, struct chunk *chunk, size_t offset, size_t capacity)
{
    extent->chunk = chunk;
    extent->block.capacity = capacity;
    block_place(&extent->block, chunk->base + offset,
                chunk->device_base ? chunk->device_base + offset : NULL);
}

static void add_free(struct heap *heap, struct extent *extent)
{
    extent->is_free = true;
    heap->free_bytes += extent->block.capacity;
    pp_extent_index_insert(&heap->free_runs, extent);
}

static void remove_free(struct heap *heap, struct extent *extent)
{
    pp_extent_index_remove(&heap->free_runs, extent);
    heap->free_bytes -= extent->block.capacity;
    extent->is_free = false;
}

/* The lower part keeps its descriptor here and in a merge, so chunk->first never changes. */
static struct extent *split(struct heap *heap, struct extent *lower, size_t lower_size)
{
    struct extent *upper = get_descriptor(heap);
    size_t offset = (size_t)(block_base(&lower->block) - lower->chunk->base) + lower_size;
    place(upper, lower->chunk, offset, lower->block.capacity - lower_size);
    upper->is_free = false;
    upper->below = lower;
    upper->above = lower->above;
    if (upper->above)
        upper->above->below = upper;
    lower->above = upper;
    lower->block.capacity = lower_size;
    return upper;
}

static void merge_with_above(struct heap *heap, struct extent *lower)
{
    struct extent *upper = lower->above;
    lower->block.capacity += upper->block.capacity;
    lower->above = upper->above;
    if (lower->above)
        lower->above->below = lower;
    put_descriptor(heap, upper);
}

static struct extent *carve(struct heap *heap, struct extent *run, const struct shape *shape)
{
    remove_free(heap, run);
    size_t padding = extent_padding(run, shape);
    if (padding) {
        struct extent *skipped = run;
        run = split(heap, skipped, padding);
        add_free(heap, skipped);
    }
    size_t pages = round_up(shape->size, PAGE_BYTES);
    if (run->block.capacity > pages)
        add_free(heap, split(heap, run, pages));
    return run;
}

static bool is_idle(const struct chunk *chunk)
{
    return !chunk->reserved && chunk->first->is_free && !chunk->first->above;
}

static void detach(struct heap *heap, struct chunk *chunk, struct list *detached)
{
    heap->total_bytes -= chunk->size;
    chunk->claim_end = 0;
    list_remove(&chunk->link);
    list_push_back(detached, &chunk->link);
}

void pp_heap_init(struct heap *heap, void *pool)
{
    *heap = (struct heap){.pool = pool, .claimant = NOT_IN_LINE};
    pp_lock_init(&heap->lock, RANK_HEAP);
    list_init(&heap->chunks);
}

void pp_heap_destroy(struct heap *heap)
{
    while (heap->batches) {
        struct descriptor_batch *batch = heap->batches;
        heap->batches = batch->next;
        free(batch);
    }
    pp_lock_destroy(&heap->lock);
}

pinpool_status pp_heap_prepare_chunk(struct heap *heap, struct chunk *chunk)
{
    if (!pp_map_prepare(chunk->base, chunk->size))
        return FAIL_NO_METADATA();
    lock_acquire(&heap->lock);
    pinpool_status status = ensure_two_descriptors(heap);
    if (status == PINPOOL_OK) {
        chunk->first = get_descriptor(heap);
        chunk->first->below = NULL;
        chunk->first->above = NULL;
        place(chunk->first, chunk, 0, chunk->size);
    }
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
    add_free(heap, chunk->first);
    lock_release(&heap->lock);
}

struct idle_chunks pp_heap_idle(struct heap *heap)
{
    struct idle_chunks idle = {0};
    lock_acquire(&heap->lock);
    LIST_FOR_EACH (node, &heap->chunks) {
        struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        if (is_idle(chunk)) {
            idle.bytes += chunk->size;
            idle.largest = max_size(idle.largest, chunk->size);
        }
    }
    lock_release(&heap->lock);
    return idle;
}

void pp_heap_detach_idle(struct heap *heap, size_t keep_bytes, struct list *detached)
{
    lock_acquire(&heap->lock);
    for (struct list *node = heap->chunks.next; node != &heap->chunks;) {
        struct chunk *chunk = CONTAINER_OF(node, struct chunk, link);
        node = node->next;
        if (!is_idle(chunk))
            continue;
        if (chunk->size <= keep_bytes) {
            keep_bytes -= chunk->size;
        } else {
            remove_free(heap, chunk->first);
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
    put_descriptor(heap, chunk->first);
    lock_release(&heap->lock);
}

pinpool_status pp_heap_take(struct heap *heap, const struct shape *shape, struct extent **extent)
{
    lock_acquire(&heap->lock);
    struct extent *run = pp_extent_index_best_fit(&heap->free_runs, shape);
    pinpool_status status = run ? ensure_two_descriptors(heap) : PINPOOL_OK;
    *extent = run && status == PINPOOL_OK ? carve(heap, run, shape) : NULL;
    lock_release(&heap->lock);
    return status;
}

void pp_heap_give(struct heap *heap, struct extent *extent)
{
    lock_acquire(&heap->lock);
    STORE_RELAXED(&extent->slab, NULL);
    if (extent->above && extent->above->is_free) {
        remove_free(heap, extent->above);
        merge_with_above(heap, extent);
    }
    if (extent->below && extent->below->is_free) {
        extent = extent->below;
        remove_free(heap, extent);
        merge_with_above(heap, extent);
    }
    add_free(heap, extent);
    lock_release(&heap->lock);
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
