#include "model/model.h"

struct model model;

static unsigned lanes_in_flight(const struct uses *uses)
{
    unsigned count = 0;
    for (size_t i = 0; i < LANES; i++)
        count += uses->gate[i] > lanes[i].passed;
    return count;
}

bool uses_are_in_flight(const struct uses *uses)
{
    return lanes_in_flight(uses) > 0;
}

bool graph_is_gone(const struct model_graph *graph)
{
    return !graph->capturing && !graph->graph && !graph->executable &&
           !uses_are_in_flight(&graph->launches);
}

void uses_add(struct uses *uses, struct model_pool *owner, const struct lane *lane)
{
    for (size_t i = 0; i < GRAPHS; i++)
        uses->graphs |= (unsigned)(model.graphs[i].capturing == lane) << i;
    if (!lane->is_capturing) {
        uses->gate[lane - lanes] = lane->gates;
        owner->all_uses.gate[lane - lanes] = lane->gates;
    }
}

pinpool_status uses_status(const struct uses *uses)
{
    if (uses->failed)
        return PINPOOL_ERR_CUDA;
    if (uses->graphs)
        return PINPOOL_ERR_BUSY;
    return uses_are_in_flight(uses) ? PINPOOL_ERR_TIMEOUT : PINPOOL_OK;
}

struct tally model_tally(const struct model_pool *owner)
{
    struct tally tally = {0};
    for (const struct model_block *block = model.blocks; block < model.blocks + BLOCKS; block++) {
        if (block->owner != owner)
            continue;
        tally.live_blocks += block->is_live;
        tally.any_in_graph |= block->uses.graphs != 0;
        tally.any_failed |= block->uses.failed;
        if (block->is_live)
            tally.live += block->size;
        else if (block->uses.failed || block->uses.graphs)
            tally.held += block->size;
        else
            tally.pending += block->size;
    }
    return tally;
}

void model_add_block(struct model_block *slot, struct model_block block, size_t alignment)
{
    REQUIRE(block.base != NULL);
    REQUIRE(padding_to(block.base, max_size(alignment, block.size < 4 * KIB ? 64 : 4 * KIB)) == 0);
    for (const struct model_block *other = model.blocks; other < model.blocks + BLOCKS; other++) {
        if (other->owner && (uintptr_t)block.base < (uintptr_t)other->base + other->size &&
            (uintptr_t)other->base < (uintptr_t)block.base + block.size)
            fail_at(__FILE__, __LINE__, "a new block overlaps one that is %s",
                    other->is_live ? "live" : "still in use");
    }
    block.tag = (char)(++block.owner->total_blocks % 100);
    block.base[0] = block.tag;
    block.base[block.size - 1] = block.tag;
    *slot = block;
}

void model_forget_pool(struct model_pool *owner)
{
    for (size_t i = 0; i < BLOCKS; i++) {
        if (model.blocks[i].owner == owner)
            model.blocks[i].owner = NULL;
    }
    for (size_t i = 0; i < FENCES; i++) {
        if (model.fences[i].owner == owner)
            model.fences[i].owner = NULL;
    }
    *owner = (struct model_pool){0};
}

void model_update(void)
{
    unsigned alive = 0;
    for (size_t i = 0; i < GRAPHS; i++)
        alive |= (unsigned)!graph_is_gone(&model.graphs[i]) << i;
    for (size_t i = 0; i < FENCES; i++)
        model.fences[i].uses.graphs &= alive;
    for (struct model_block *block = model.blocks; block < model.blocks + BLOCKS; block++) {
        block->uses.graphs &= alive;
        if (!block->is_live && uses_status(&block->uses) == PINPOOL_OK)
            block->owner = NULL;
        if (block->owner)
            REQUIRE(block->base[0] == block->tag && block->base[block->size - 1] == block->tag);
    }
}

void model_check_stats(const struct model_pool *owner, const pinpool_stats *stats)
{
    struct tally tally = model_tally(owner);
    REQUIRE(stats->live_bytes == tally.live);
    REQUIRE(stats->pending_bytes == tally.pending);
    REQUIRE(stats->held_bytes == tally.held);
    REQUIRE(stats->live_blocks == tally.live_blocks);
    REQUIRE(stats->total_blocks == owner->total_blocks);
    REQUIRE(stats->streams == lanes_in_flight(&owner->all_uses));
    REQUIRE(stats->max_pinned_bytes == owner->budget);
    REQUIRE(stats->reserved_bytes == owner->reserve);
    REQUIRE(stats->waiters == 0 && stats->writes_after_free == 0);
    REQUIRE(stats->peak_pinned_bytes <= owner->budget);
    REQUIRE(stats->pinned_bytes <= stats->peak_pinned_bytes);
    REQUIRE(stats->peak_pinned_bytes <= stats->total_pinned_bytes);
    REQUIRE(stats->pinned_bytes >= owner->reserve);
    REQUIRE(stats->largest_free_bytes <= stats->cached_bytes);
    uint64_t in_use = tally.live + tally.pending + tally.held;
    REQUIRE(in_use + stats->cached_bytes <= stats->pinned_bytes);
    REQUIRE(in_use > 0 || stats->cached_bytes == stats->pinned_bytes);
}
