/*
 * A supply of pieces, mapped into one range.
 *
 * Unmapping waits for nothing, so it runs under the growth lock too, and growth never sees a piece
 * on its way out. A request maps only the pieces that it lacks. At the budget it first unmaps idle
 * ones elsewhere, also between live blocks.
 */
#include "pool/supply.h"

#include "arena/address_map.h"
#include "base/error.h"
#include "pool/chunk_policy.h"
#include "source/vmm.h"

/* Address space is free, and with this much the blocks that stay never leave only small holes. */
enum { RANGE_PER_BUDGET = 8 };
#define MIN_RANGE GIB
#define MAX_RANGE (4096 * GIB)
/* So much is unmapped at a time, in some 3 ms; between two batches another thread can grow. */
#define BATCH_BYTES (32 * MIB)

/* The pieces that begin in a span of memory. The rest of the short piece is mapped already. */
static char *first_piece(char *base)
{
    return base + padding_to(base, PIECE_BYTES);
}

static size_t piece_bytes(char *base, size_t size)
{
    return (size_t)(first_piece(base + size) - first_piece(base));
}

/* All but the last four functions need the growth lock. */

static pinpool_status open_range(struct supply *supply)
{
    if (supply->heap->range)
        return PINPOOL_OK;
    size_t least = min_size(round_up(supply->budget, PIECE_BYTES), MAX_RANGE);
    size_t size = min_size(max_size(RANGE_PER_BUDGET * least, MIN_RANGE), MAX_RANGE);
    char *base;
    pinpool_status status = pp_vmm_reserve(&supply->source, least, &size, &base);
    if (status != PINPOOL_OK)
        return status;
    status = pp_range_open(supply->heap, &supply->range, base, size);
    if (status != PINPOOL_OK)
        pp_vmm_release(base, size);
    return status;
}

static pinpool_status map_hole(struct supply *supply, struct extent *hole)
{
    char *base = block_base(&hole->block);
    size_t size = hole->block.capacity;
    pinpool_status status = pp_map_prepare(base, size) ? PINPOOL_OK : FAIL_NO_METADATA();
    if (status == PINPOOL_OK)
        status = pp_vmm_map(&supply->source, first_piece(base), piece_bytes(base, size));
    if (status != PINPOOL_OK) {
        pp_range_vacate(supply->heap, hole);
        return status;
    }
    pp_supply_count_pin(supply, size);
    pp_supply_begin_use(supply, base, size);
    pp_range_fill(supply->heap, hole);
    return PINPOOL_OK;
}

/* The headroom covers what is missing, though perhaps not the whole of the last piece. */
static pinpool_status map_span(struct supply *supply, struct span span)
{
    for (;;) {
        struct extent *hole;
        pinpool_status status =
            pp_range_take_hole(supply->heap, span, supply_headroom(supply), &hole);
        if (hole)
            status = map_hole(supply, hole);
        if (!hole || status != PINPOOL_OK)
            return status;
    }
}

static pinpool_status unmap(struct supply *supply, char *base, size_t size)
{
    pp_supply_end_use(supply, base, size);
    pinpool_status status = pp_vmm_unmap(base, piece_bytes(base, size));
    if (status == PINPOOL_OK)
        pp_supply_count_unpin(supply, size);
    return status;
}

/* Lowers *wanted by what it unmaps, or to 0 if nothing is idle and that old. */
static pinpool_status unmap_batch(struct supply *supply, size_t *wanted, unsigned age)
{
    struct extent *idle;
    pinpool_status status =
        pp_range_take_idle(supply->heap, min_size(*wanted, BATCH_BYTES), age, &idle);
    *wanted -= idle ? min_size(*wanted, idle->block.capacity) : *wanted;
    if (!idle)
        return status;
    status = unmap(supply, block_base(&idle->block), idle->block.capacity);
    if (status == PINPOOL_OK) {
        pp_range_vacate(supply->heap, idle);
    } else {
        pp_supply_begin_use(supply, block_base(&idle->block), idle->block.capacity);
        pp_range_fill(supply->heap, idle);
    }
    return status;
}

static pinpool_status unmap_idle(struct supply *supply, size_t wanted)
{
    pinpool_status status = PINPOOL_OK;
    while (wanted > 0 && status == PINPOOL_OK)
        status = unmap_batch(supply, &wanted, 0);
    return status;
}

/* A claim keeps its headroom whole, although the site's last piece is filled to its end. */
static bool can_afford(const struct supply *supply, const struct shape *shape, struct site site)
{
    size_t claimed = heap_claim_binds(supply->heap, shape) ? supply->heap->claimed_headroom : 0;
    if (claimed == 0)
        return site.missing <= supply_headroom(supply);
    site.span.end = round_up(site.span.end, PIECE_BYTES);
    return pp_range_missing(supply->heap, site.span) + claimed <= supply_headroom(supply);
}

/* When much lies idle in runs that are too short, pieces move rather than the pool grow. */
static size_t worth_moving(const struct supply *supply, struct site site, size_t idle)
{
    size_t in_site = site.span.end - site.span.start - site.missing;
    size_t tolerated = max_size(MAX_IDLE_BEFORE_GROWTH, supply->pinned_bytes / 4);
    return supply->shrink_before_growth && idle > in_site + tolerated
               ? min_size(site.missing, idle - in_site)
               : 0;
}

/* OK with nothing pinned is the budget. Unmapping may take pieces of the site, so it looks again.
 */
static pinpool_status map_site(struct supply *supply, const struct shape *shape,
                               struct growth *growth)
{
    struct site site;
    for (bool first = true; pp_range_find_site(supply->heap, shape, &site); first = false) {
        size_t idle = growth->may_unpin ? pp_range_idle_bytes(supply->heap) : 0;
        size_t surplus = site.missing - min_size(site.missing, supply_headroom(supply));
        if (surplus == 0 && first)
            surplus = worth_moving(supply, site, idle);
        if (surplus == 0 && can_afford(supply, shape, site)) {
            pinpool_status status = map_span(supply, site.span);
            growth->pinned = status == PINPOOL_OK;
            return status;
        }
        if (surplus == 0 || surplus > idle)
            break;
        pinpool_status status = unmap_idle(supply, surplus);
        if (status != PINPOOL_OK)
            return status;
    }
    return PINPOOL_OK;
}

static pinpool_status range_grow(struct supply *supply, const struct shape *shape,
                                 struct growth *growth)
{
    pinpool_status status = open_range(supply);
    if (status != PINPOOL_OK)
        return status;
    status = map_site(supply, shape, growth);
    if (status != PINPOOL_ERR_NO_MEMORY || !growth->may_unpin ||
        pp_range_idle_bytes(supply->heap) == 0)
        return status;
    status = unmap_idle(supply, SIZE_MAX);
    return status == PINPOOL_OK ? map_site(supply, shape, growth) : status;
}

/* The reserve is the range's beginning. Blocks that lie there already count toward it. */
static pinpool_status map_reserve(struct supply *supply, size_t bytes)
{
    struct span span = {0, bytes};
    pp_range_keep(supply->heap, bytes);
    size_t missing = pp_range_missing(supply->heap, span);
    size_t shortfall = missing - min_size(missing, supply_headroom(supply));
    if (shortfall > pp_range_idle_bytes(supply->heap))
        return pp_supply_refuse_reserve(supply, missing);
    pinpool_status status = unmap_idle(supply, shortfall);
    if (status == PINPOOL_OK && missing > supply_headroom(supply))
        return pp_supply_refuse_reserve(supply, missing); /* a block took the idle pieces first */
    if (status == PINPOOL_OK)
        status = map_span(supply, span);
    if (status != PINPOOL_ERR_NO_MEMORY || pp_range_idle_bytes(supply->heap) == 0)
        return status;
    status = unmap_idle(supply, SIZE_MAX);
    return status == PINPOOL_OK ? map_span(supply, span) : status;
}

static pinpool_status raise_reserve(struct supply *supply, size_t bytes)
{
    pinpool_status status = open_range(supply);
    if (status != PINPOOL_OK)
        return status;
    size_t before = supply->pinned_bytes;
    status = bytes > supply->range.chunk.size ? pp_supply_refuse_reserve(supply, bytes)
                                              : map_reserve(supply, bytes);
    if (status == PINPOOL_OK) {
        supply->reserved_bytes = bytes;
        return PINPOOL_OK;
    }
    pp_range_keep(supply->heap, supply->reserved_bytes);
    (void)unmap_idle(supply, supply->pinned_bytes - min_size(supply->pinned_bytes, before));
    return status;
}

static pinpool_status range_reserve(struct supply *supply, size_t bytes)
{
    lock_acquire(&supply->growth_lock);
    pinpool_status status =
        bytes > supply->reserved_bytes ? raise_reserve(supply, bytes) : PINPOOL_OK;
    lock_release(&supply->growth_lock);
    return status;
}

pinpool_status pp_supply_unmap_batch(struct supply *supply, size_t *wanted, unsigned age)
{
    lock_acquire(&supply->growth_lock);
    pinpool_status status = unmap_batch(supply, wanted, age);
    lock_release(&supply->growth_lock);
    return status;
}

static pinpool_status range_trim(struct supply *supply, size_t keep_bytes)
{
    size_t idle = supply->pinned_bytes > 0 ? pp_range_idle_bytes(supply->heap) : 0;
    pinpool_status status = PINPOOL_OK;
    for (size_t wanted = idle - min_size(idle, keep_bytes); wanted > 0 && status == PINPOOL_OK;)
        status = pp_supply_unmap_batch(supply, &wanted, 0);
    return status;
}

static pinpool_status range_release(struct supply *supply)
{
    if (!supply->heap->range)
        return PINPOOL_OK;
    const struct chunk *chunk = &supply->range.chunk;
    pinpool_status result = PINPOOL_OK;
    for (struct span span = pp_range_next_mapped(supply->heap, 0); span.start < span.end;
         span = pp_range_next_mapped(supply->heap, span.end)) {
        pinpool_status status = unmap(supply, chunk->base + span.start, span.end - span.start);
        if (status != PINPOOL_OK) /* this is the last chance */
            status = unmap(supply, chunk->base + span.start, span.end - span.start);
        result = status == PINPOOL_OK ? result : status;
    }
    pp_vmm_release(chunk->base, chunk->size);
    pp_range_close(supply->heap);
    return result;
}

const struct supply_ops pp_range_supply = {range_grow, range_trim, range_reserve, range_release};
