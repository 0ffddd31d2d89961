#include "arena/runs.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

struct descriptor_batch {
    struct descriptor_batch *next;
    struct extent extents[31];
};

void pp_runs_forget(struct heap *heap, struct extent *extent)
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

pinpool_status pp_runs_prepare(struct heap *heap)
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
        pp_runs_forget(heap, &batch->extents[i]);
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

void pp_runs_add_free(struct heap *heap, struct extent *extent)
{
    extent->is_free = true;
    heap->free_bytes += extent->block.capacity;
    pp_extent_index_insert(&heap->free_runs, extent);
}

void pp_runs_remove_free(struct heap *heap, struct extent *extent)
{
    pp_extent_index_remove(&heap->free_runs, extent);
    heap->free_bytes -= extent->block.capacity;
    extent->is_free = false;
}

/* The lower part keeps its descriptor here and in a merge, so chunk->first never changes. */
struct extent *pp_runs_split(struct heap *heap, struct extent *lower, size_t lower_size)
{
    struct extent *upper = get_descriptor(heap);
    place(upper, lower->chunk, extent_start(lower) + lower_size,
          lower->block.capacity - lower_size);
    upper->is_free = false;
    upper->below = lower;
    upper->above = lower->above;
    if (upper->above)
        upper->above->below = upper;
    lower->above = upper;
    lower->block.capacity = lower_size;
    return upper;
}

void pp_runs_merge_with_above(struct heap *heap, struct extent *lower)
{
    struct extent *upper = lower->above;
    lower->block.capacity += upper->block.capacity;
    lower->above = upper->above;
    if (lower->above)
        lower->above->below = lower;
    pp_runs_forget(heap, upper);
}

void pp_runs_cover(struct heap *heap, struct chunk *chunk)
{
    chunk->first = get_descriptor(heap);
    chunk->first->below = NULL;
    chunk->first->above = NULL;
    place(chunk->first, chunk, 0, chunk->size);
}

void pp_runs_free_descriptors(struct heap *heap)
{
    while (heap->batches) {
        struct descriptor_batch *batch = heap->batches;
        heap->batches = batch->next;
        free(batch);
    }
}
