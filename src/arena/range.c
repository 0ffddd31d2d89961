#include "arena/range.h"

#include "arena/runs.h"
#include "base/error.h"

#include <stdlib.h>

/* Every static function here needs the heap's lock. */

#define FOR_EACH_EXTENT(name, index, least)                                                        \
    for (struct extent * (name) = pp_extent_index_first(index, least); (name);                     \
         (name) = pp_extent_index_next(index, name))

static size_t overlap(const struct extent *extent, struct span span)
{
    size_t start = max_size(extent_start(extent), span.start);
    return max_size(min_size(extent_end(extent), span.end), start) - start;
}

static void add_hole(struct heap *heap, struct extent *extent)
{
    extent->is_hole = true;
    pp_extent_index_insert(&heap->range->holes, extent);
}

static void remove_hole(struct heap *heap, struct extent *extent)
{
    pp_extent_index_remove(&heap->range->holes, extent);
    extent->is_hole = false;
}

/* The extent is in no index. What lies outside the span goes to put_back. */
static struct extent *cut_out(struct heap *heap, struct extent *extent, struct span span,
                              void (*put_back)(struct heap *, struct extent *))
{
    if (span.start > extent_start(extent)) {
        struct extent *lower = extent;
        extent = pp_runs_split(heap, lower, span.start - extent_start(lower));
        put_back(heap, lower);
    }
    if (span.end < extent_end(extent))
        put_back(heap, pp_runs_split(heap, extent, span.end - span.start));
    return extent;
}

/* The pieces wholly in a free run. A run that ends at a hole may end with the short one. */
static struct span idle_part(const struct heap *heap, const struct extent *run)
{
    size_t start = max_size(round_up(extent_start(run), PIECE_BYTES), heap->range->kept);
    size_t end = extent_end(run);
    if (!run->above || !run->above->is_hole)
        end = round_down(end, PIECE_BYTES);
    return (struct span){start, max_size(start, end)};
}

static struct span below_spared(struct span idle, struct span spared)
{
    idle.end = max_size(min_size(idle.end, round_down(spared.start, PIECE_BYTES)), idle.start);
    return idle;
}

static struct span above_spared(struct span idle, struct span spared)
{
    idle.start = min_size(max_size(idle.start, round_up(spared.end, PIECE_BYTES)), idle.end);
    return idle;
}

static size_t length_of(struct span span)
{
    return span.end - span.start;
}

static size_t smallest_piece(const struct heap *heap)
{
    size_t short_piece = heap->total_bytes % PIECE_BYTES;
    return short_piece ? short_piece : PIECE_BYTES;
}

/* The highest pieces in a row that are old enough. */
static struct span old_part(const struct heap *heap, struct span idle, size_t most, unsigned age)
{
    const uint8_t *ages = heap->range->chunk.ages;
    while (idle.end > idle.start && ages[(idle.end - 1) / PIECE_BYTES] < age)
        idle.end = round_down(idle.end - 1, PIECE_BYTES);
    size_t start = idle.end;
    while (start > idle.start && idle.end - start < most && ages[(start - 1) / PIECE_BYTES] >= age)
        start = round_down(start - 1, PIECE_BYTES);
    return (struct span){start, idle.end};
}

/* The site that starts in this hole, or in the free run below. A claim bars all before its end. */
static bool site_at(const struct heap *heap, const struct extent *hole, const struct shape *shape,
                    struct site *site)
{
    size_t start = extent_start(hole->below && hole->below->is_free ? hole->below : hole);
    if (heap_claim_binds(heap, shape))
        start = max_size(start, hole->chunk->claim_end);
    start = round_up(start, shape->alignment);
    *site = (struct site){{round_down(start, PIECE_BYTES), start + shape->size}, 0};
    for (const struct extent *extent = hole; start < extent_end(hole); extent = extent->above) {
        if (!extent || !(extent->is_free || extent->is_hole))
            return false;
        site->missing += extent->is_hole ? overlap(extent, site->span) : 0;
        if (extent_end(extent) >= site->span.end)
            return true;
    }
    return false;
}

/* The site that ends with the free run above this hole, and begins on one of the hole's pieces. */
static bool site_before(const struct heap *heap, const struct extent *hole,
                        const struct shape *shape, struct site *site)
{
    if (!hole->above || !hole->above->is_free || extent_end(hole->above) < shape->size)
        return false;
    size_t start = round_down(extent_end(hole->above) - shape->size, PIECE_BYTES);
    *site = (struct site){{start, extent_end(hole->above)}, extent_end(hole) - start};
    return start >= extent_start(hole) && start < extent_end(hole) &&
           !(heap_claim_binds(heap, shape) && start < hole->chunk->claim_end);
}

pinpool_status pp_range_open(struct heap *heap, struct range *range, char *base, size_t size)
{
    *range = (struct range){.chunk = {.base = base, .device_base = base, .size = size}};
    range->chunk.ages = calloc(size / PIECE_BYTES, sizeof *range->chunk.ages);
    if (!range->chunk.ages)
        return FAIL_NO_METADATA();
    lock_acquire(&heap->lock);
    pinpool_status status = pp_runs_prepare(heap);
    if (status == PINPOOL_OK) {
        heap->range = range;
        pp_runs_cover(heap, &range->chunk);
        add_hole(heap, range->chunk.first);
        list_push_back(&heap->chunks, &range->chunk.link);
    }
    lock_release(&heap->lock);
    if (status != PINPOOL_OK)
        free(range->chunk.ages);
    return status;
}

void pp_range_close(struct heap *heap)
{
    free(heap->range->chunk.ages);
    list_init(&heap->chunks);
    heap->range = NULL;
}

void pp_range_keep(struct heap *heap, size_t bytes)
{
    lock_acquire(&heap->lock);
    heap->range->kept = round_up(bytes, PIECE_BYTES);
    lock_release(&heap->lock);
}

/* Of equals the first wins, which is in the smallest hole, and leaves the range's far end alone. */
bool pp_range_find_site(struct heap *heap, const struct shape *shape, struct site *site)
{
    *site = (struct site){.missing = SIZE_MAX};
    lock_acquire(&heap->lock);
    FOR_EACH_EXTENT (hole, &heap->range->holes, 1) {
        struct site here;
        if (site_at(heap, hole, shape, &here) && here.missing < site->missing)
            *site = here;
        if (site_before(heap, hole, shape, &here) && here.missing < site->missing)
            *site = here;
    }
    lock_release(&heap->lock);
    return site->missing != SIZE_MAX;
}

size_t pp_range_missing(struct heap *heap, struct span span)
{
    size_t missing = 0;
    lock_acquire(&heap->lock);
    FOR_EACH_EXTENT (hole, &heap->range->holes, 1)
        missing += overlap(hole, span);
    lock_release(&heap->lock);
    return missing;
}

/* The lowest first, so that if most is too little, it is the last piece that is short. */
pinpool_status pp_range_take_hole(struct heap *heap, struct span within, size_t most,
                                  struct extent **hole)
{
    struct extent *lowest = NULL;
    lock_acquire(&heap->lock);
    FOR_EACH_EXTENT (extent, &heap->range->holes, 1) {
        if (overlap(extent, within) > 0 && (!lowest || extent_start(extent) < extent_start(lowest)))
            lowest = extent;
    }
    pinpool_status status = lowest ? pp_runs_prepare(heap) : PINPOOL_OK;
    *hole = NULL;
    if (lowest && status == PINPOOL_OK) {
        size_t start = max_size(extent_start(lowest), within.start);
        size_t end = min_size(round_up(within.end, PIECE_BYTES), start + most);
        remove_hole(heap, lowest);
        *hole = cut_out(heap, lowest, (struct span){start, end}, add_hole);
    }
    lock_release(&heap->lock);
    return status;
}

pinpool_status pp_range_take_idle(struct heap *heap, size_t most, struct idleness which,
                                  struct extent **idle)
{
    pinpool_status status = PINPOOL_OK;
    *idle = NULL;
    lock_acquire(&heap->lock);
    FOR_EACH_EXTENT (run, &heap->free_runs, smallest_piece(heap)) {
        struct span whole = idle_part(heap, run);
        struct span span = old_part(heap, above_spared(whole, which.spared), most, which.age);
        if (length_of(span) == 0)
            span = old_part(heap, below_spared(whole, which.spared), most, which.age);
        if (length_of(span) == 0)
            continue;
        status = pp_runs_prepare(heap);
        if (status == PINPOOL_OK) {
            pp_runs_remove_free(heap, run);
            *idle = cut_out(heap, run, span, pp_runs_add_free);
            heap->total_bytes -= length_of(span);
        }
        break;
    }
    lock_release(&heap->lock);
    return status;
}

void pp_range_fill(struct heap *heap, struct extent *extent)
{
    lock_acquire(&heap->lock);
    heap->total_bytes += extent->block.capacity;
    lock_release(&heap->lock);
    pp_heap_give(heap, extent);
}

void pp_range_vacate(struct heap *heap, struct extent *extent)
{
    lock_acquire(&heap->lock);
    if (extent->above && extent->above->is_hole) {
        remove_hole(heap, extent->above);
        pp_runs_merge_with_above(heap, extent);
    }
    if (extent->below && extent->below->is_hole) {
        extent = extent->below;
        remove_hole(heap, extent);
        pp_runs_merge_with_above(heap, extent);
    }
    add_hole(heap, extent);
    lock_release(&heap->lock);
}

size_t pp_range_idle_bytes(struct heap *heap, struct span spared)
{
    size_t bytes = 0;
    lock_acquire(&heap->lock);
    FOR_EACH_EXTENT (run, &heap->free_runs, smallest_piece(heap)) {
        struct span idle = idle_part(heap, run);
        bytes += length_of(below_spared(idle, spared)) + length_of(above_spared(idle, spared));
    }
    lock_release(&heap->lock);
    return bytes;
}

void pp_range_age(struct heap *heap)
{
    lock_acquire(&heap->lock);
    uint8_t *ages = heap->range->chunk.ages;
    FOR_EACH_EXTENT (run, &heap->free_runs, smallest_piece(heap)) {
        struct span idle = idle_part(heap, run);
        for (size_t at = idle.start; at < idle.end; at += PIECE_BYTES) {
            if (ages[at / PIECE_BYTES] < UINT8_MAX)
                ages[at / PIECE_BYTES]++;
        }
    }
    lock_release(&heap->lock);
}
