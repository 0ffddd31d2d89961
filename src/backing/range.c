/*
 * A backing of granules, mapped into one range.
 *
 * Unmapping waits for nothing, so it runs under the growth lock too, and growth never sees a
 * granule on its way out. A request maps only the granules that it lacks. At the budget it first
 * unmaps idle ones elsewhere, also between live blocks.
 */
#include "backing/backing.h"

#include "arena/address_map.h"
#include "backing/chunk_policy.h"
#include "base/clock.h"
#include "base/error.h"
#include "source/vmm.h"

/* Address space is free, and with this much the blocks that stay never leave only small holes. */
enum { RANGE_PER_BUDGET = 8 };
#define MIN_RANGE GIB
#define MAX_RANGE (4096 * GIB)
/* So much is unmapped at a time, in some 3 ms; between two batches another thread can grow. */
#define BATCH_BYTES (32 * MIB)
/* About what it takes to unmap a byte and to map it elsewhere. */
#define BYTES_MOVED_PER_NANOSECOND 2

/* The granules that begin in a span of memory. The rest of the short granule is mapped already. */
static char *first_granule(char *base)
{
    return base + padding_to(base, GRANULE_BYTES);
}

static size_t granule_bytes(char *base, size_t size)
{
    return (size_t)(first_granule(base + size) - first_granule(base));
}

/* Under ulimit -v address space is not free, and most of it is left to the program. */
static size_t range_size_for(size_t budget)
{
    size_t limit = pp_address_space_limit();
    size_t size = min_size(max_size(RANGE_PER_BUDGET * budget, MIN_RANGE), MAX_RANGE);
    if (limit != SIZE_MAX)
        size = min_size(min_size(size, 2 * budget), limit / 4);
    return round_up(size, GRANULE_BYTES);
}

/* From here to range_reserve, the functions need the growth lock. */

static pinpool_status open_range(struct backing *backing)
{
    if (backing->heap->range)
        return PINPOOL_OK;
    size_t size = range_size_for(backing->ceiling);
    size_t least = min_size(round_up(backing->max_pinned, GRANULE_BYTES), size);
    char *base;
    pinpool_status status = pp_vmm_reserve(&backing->source, least, &size, &base);
    if (status != PINPOOL_OK)
        return status;
    status = pp_range_open(backing->heap, &backing->range, base, size);
    if (status != PINPOOL_OK)
        pp_vmm_release(base, size);
    return status;
}

static pinpool_status map_hole(struct backing *backing, struct extent *hole)
{
    char *base = block_base(&hole->block);
    size_t size = hole->block.capacity;
    int64_t started = pp_clock_now();
    pinpool_status status = pp_map_prepare(base, size) ? PINPOOL_OK : FAIL_NO_METADATA();
    if (status == PINPOOL_OK)
        status = pp_vmm_map(&backing->source, first_granule(base), granule_bytes(base, size));
    if (status != PINPOOL_OK) {
        pp_range_vacate(backing->heap, hole);
        return status;
    }
    pp_backing_count_pin(backing, size, started);
    pp_backing_begin_use(backing, base, size);
    pp_heap_give(backing->heap, hole);
    return PINPOOL_OK;
}

/* The headroom covers what is missing, though perhaps not the whole of the last granule. */
static pinpool_status map_span(struct backing *backing, struct span span, size_t headroom)
{
    for (;;) {
        struct extent *hole;
        pinpool_status status = pp_range_take_hole(backing->heap, span, headroom, &hole);
        if (hole) {
            headroom -= hole->block.capacity;
            status = map_hole(backing, hole);
        }
        if (!hole || status != PINPOOL_OK)
            return status;
    }
}

static pinpool_status unmap(struct backing *backing, char *base, size_t size)
{
    pp_backing_end_use(backing, base, size);
    int64_t started = pp_clock_now();
    pinpool_status status = pp_vmm_unmap(base, granule_bytes(base, size));
    if (status == PINPOOL_OK)
        pp_backing_count_unpin(backing, size, started);
    return status;
}

/* Lowers *wanted by what it unmaps, or to 0 if nothing is idle and that old. */
static pinpool_status unmap_batch(struct backing *backing, size_t *wanted, struct idleness which)
{
    struct extent *idle;
    pinpool_status status =
        pp_range_take_idle(backing->heap, min_size(*wanted, BATCH_BYTES), which, &idle);
    *wanted -= idle ? min_size(*wanted, idle->block.capacity) : *wanted;
    if (!idle)
        return status;
    status = unmap(backing, block_base(&idle->block), idle->block.capacity);
    if (status == PINPOOL_OK) {
        pp_range_vacate(backing->heap, idle);
    } else {
        pp_backing_begin_use(backing, block_base(&idle->block), idle->block.capacity);
        pp_heap_give(backing->heap, idle);
    }
    return status;
}

static pinpool_status unmap_idle(struct backing *backing, const struct growth *growth,
                                 size_t wanted, struct span spared)
{
    pinpool_status status = PINPOOL_OK;
    while (wanted > 0 && status == PINPOOL_OK)
        status = unmap_batch(backing, &wanted, (struct idleness){growth->shape.arrival, spared, 0});
    return status;
}

static size_t idle_bytes(struct backing *backing, const struct growth *growth, struct span spared)
{
    return pp_range_idle_bytes(backing->heap, (struct idleness){growth->shape.arrival, spared, 0});
}

/* Unmaps idle granules outside the site to pay for it, if that will do. */
static pinpool_status pay_for(struct backing *backing, const struct growth *growth,
                              struct site site)
{
    size_t shortfall = less(site.missing, backing_headroom(backing, growth));
    if (shortfall == 0 || shortfall > idle_bytes(backing, growth, site.span))
        return PINPOOL_OK;
    return unmap_idle(backing, growth, shortfall, site.span);
}

static pinpool_status range_make_headroom(struct backing *backing, struct growth *growth)
{
    return pay_for(backing, growth, (struct site){NO_SPAN, growth->shape.size});
}

/* Another site may lack more now, and yet less once this one's own granules are gone. */
static pinpool_status pay_for_any_site(struct backing *backing, const struct growth *growth,
                                       struct site site)
{
    size_t shortfall = less(site.missing, backing_headroom(backing, growth));
    struct need need = {growth->shape, .budget = less(growth->limit, backing->adopted_bytes)};
    if (shortfall > idle_bytes(backing, growth, site.span) &&
        shortfall <= idle_bytes(backing, growth, NO_SPAN) &&
        pp_fit_find(backing->heap, &need, ALL_BLOCKS, NULL))
        return unmap_idle(backing, growth, SIZE_MAX, NO_SPAN);
    return pay_for(backing, growth, site);
}

/* When much lies idle in runs that are too short, granules move rather than the pool grow. */
static bool is_worth_moving(struct backing *backing, const struct growth *growth, struct site site)
{
    return backing->shrink_before_growth &&
           idle_bytes(backing, growth, site.span) >
               max_size(MAX_IDLE_BEFORE_GROWTH, backing->pinned_bytes / 4);
}

/*
 * OK with nothing pinned is the budget. There a pending block may come back sooner than granules
 * could move, so the request first waits for as long as the move would take.
 */
static pinpool_status map_site(struct backing *backing, struct growth *growth)
{
    struct site site;
    if (!pp_range_find_site(backing->heap, &growth->shape, &site))
        return PINPOOL_OK;
    pinpool_status status = PINPOOL_OK;
    int64_t move = (int64_t)site.missing / BYTES_MOVED_PER_NANOSECOND;
    if (site.missing <= backing_headroom(backing, growth)) {
        if (is_worth_moving(backing, growth, site))
            status = unmap_idle(backing, growth, site.missing, site.span);
    } else if (growth->waited >= move || growth->may_wait < 2 * move) {
        status = pay_for_any_site(backing, growth, site);
    }
    size_t headroom = backing_headroom(backing, growth);
    if (status != PINPOOL_OK || !pp_range_find_site(backing->heap, &growth->shape, &site) ||
        site.missing > headroom)
        return status;
    pp_earmark_extend(backing->heap, growth->earmark, growth->shape.arrival,
                      (struct place){&backing->range.chunk, site.span});
    status = map_span(backing, site.span, headroom);
    growth->pinned = status == PINPOOL_OK;
    return status;
}

static pinpool_status map_reserve(struct backing *backing, struct growth *growth)
{
    struct span span = {0, growth->shape.size};
    struct site site = {span, pp_range_missing(backing->heap, span)};
    pinpool_status status = pay_for(backing, growth, site);
    size_t headroom = backing_headroom(backing, growth);
    if (status != PINPOOL_OK || site.missing > headroom)
        return status;
    status = map_span(backing, span, headroom);
    growth->pinned = status == PINPOOL_OK;
    return status;
}

/* If the driver refuses, every idle granule outside the spared span goes before a second try. */
static pinpool_status map_or_retry(struct backing *backing, struct growth *growth, growth_step *map,
                                   struct span spared)
{
    pinpool_status status = open_range(backing);
    if (status != PINPOOL_OK)
        return status;
    if (growth->shape.size > backing->range.chunk.size)
        return FAIL(PINPOOL_ERR_NO_MEMORY,
                    "%s of host memory is more than the %s of address space that source=vmm has; "
                    "raise ulimit -v",
                    BYTES(growth->shape.size), BYTES(backing->range.chunk.size));
    status = map(backing, growth);
    if (status != PINPOOL_ERR_NO_MEMORY || idle_bytes(backing, growth, spared) == 0)
        return status;
    status = unmap_idle(backing, growth, SIZE_MAX, spared);
    return status == PINPOOL_OK ? map(backing, growth) : status;
}

static pinpool_status range_grow(struct backing *backing, struct growth *growth)
{
    return map_or_retry(backing, growth, map_site, NO_SPAN);
}

static pinpool_status range_reserve(struct backing *backing, struct growth *growth)
{
    size_t bytes = growth->shape.size;
    size_t before = backing->pinned_bytes;
    pinpool_status status = map_or_retry(backing, growth, map_reserve, (struct span){0, bytes});
    if (status != PINPOOL_OK) {
        (void)unmap_idle(backing, growth, less(backing->pinned_bytes, before), NO_SPAN);
    } else if (growth->pinned && bytes > backing->reserved_bytes) {
        pp_range_keep(backing->heap, bytes);
        backing->reserved_bytes = bytes;
    }
    return status;
}

pinpool_status pp_backing_unmap_batch(struct backing *backing, size_t *wanted, unsigned age)
{
    pp_backing_yield(backing);
    lock_acquire(&backing->growth_lock);
    pinpool_status status =
        unmap_batch(backing, wanted, (struct idleness){LAST_ARRIVAL, .age = age});
    lock_release(&backing->growth_lock);
    return status;
}

static pinpool_status range_trim(struct backing *backing, size_t keep_bytes)
{
    size_t idle = pp_heap_usage(backing->heap).total_bytes > 0
                      ? pp_range_idle_bytes(backing->heap, ANY_IDLE)
                      : 0;
    pinpool_status status = PINPOOL_OK;
    for (size_t wanted = less(idle, keep_bytes); wanted > 0 && status == PINPOOL_OK;)
        status = pp_backing_unmap_batch(backing, &wanted, 0);
    return status;
}

/* Needs the growth lock. */
static pinpool_status range_unpin_withheld(struct backing *backing, struct extent *unit)
{
    pinpool_status status = unmap(backing, block_base(&unit->block), unit->block.capacity);
    if (status == PINPOOL_OK) {
        unit->block.state &= ~BLOCK_BUSY;
        pp_range_vacate(backing->heap, unit);
    }
    return status;
}

/* No other call is running, so this walks the extents without the heap's lock. */
static pinpool_status range_release(struct backing *backing)
{
    if (!backing->heap->range)
        return PINPOOL_OK;
    const struct chunk *chunk = &backing->range.chunk;
    pinpool_status result = PINPOOL_OK;
    for (const struct extent *extent = chunk->first; extent;
         extent = extent ? extent->above : NULL) {
        char *base = block_base(&extent->block);
        size_t size = 0;
        for (; extent && !extent->is_hole; extent = extent->above)
            size += extent->block.capacity;
        if (size > 0 && unmap(backing, base, size) != PINPOOL_OK) { /* this is the last chance */
            pinpool_status status = unmap(backing, base, size);
            result = status == PINPOOL_OK ? result : status;
        }
    }
    pp_vmm_release(chunk->base, chunk->size);
    pp_range_close(backing->heap);
    return result;
}

const struct backing_ops pp_range_backing = {range_grow, range_reserve,        range_make_headroom,
                                             range_trim, range_unpin_withheld, range_release};
