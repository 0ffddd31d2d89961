#include "report/snapshot.h"

#include "arena/slab.h"

#include <stdlib.h>

/* Nothing is allocated under the pool's locks: a walk that outgrows its room is made again. */
enum { FIRST_ROOM = 32 };

struct walk {
    struct snapshot *snapshot;
    pinpool_pool *pool;
    size_t room; /* for chunks, and for streams */
    uint64_t last_stream;
};

/* A block's state and size, read once. */
struct block_reading {
    uint64_t state;
    size_t size;
};

static struct block_reading read_block(const struct block *block)
{
    uint64_t state = block->state;
    return (struct block_reading){state, block_size(block)};
}

static void add_block(struct tally *tally, struct block_reading block)
{
    tally->blocks++;
    if (block.state & BLOCK_LIVE)
        tally->live_bytes += block.size;
    else if (block.state & BLOCK_HELD)
        tally->held_bytes += block.size;
    else
        tally->pending_bytes += block.size;
}

/* arena is NULL for a run of pages. */
static void count_block(struct snapshot *snapshot, struct chunk_snapshot *chunk,
                        struct group_snapshot *arena, const struct block *block)
{
    struct block_reading seen = read_block(block);
    bool in_use = seen.state & BLOCK_BUSY;
    struct group_snapshot *groups[] = {&snapshot->classes[block->size_class], arena};
    for (size_t i = 0; i < ARRAY_LENGTH(groups) && groups[i]; i++) {
        groups[i]->pinned_bytes += block->capacity;
        if (in_use)
            add_block(&groups[i]->tally, seen);
        else
            groups[i]->cached_bytes += block->capacity;
    }
    if (in_use)
        add_block(&chunk->tally, seen);
    else
        chunk->cached_bytes += block->capacity;
    if (seen.state & BLOCK_HELD_BY_GRAPH)
        add_block(&snapshot->graphs.tally, seen);
    if (seen.state & BLOCK_HELD_BY_FAILURE)
        add_block(&snapshot->failures.tally, seen);
}

static void count_slab(const struct walk *walk, struct chunk_snapshot *chunk,
                       const struct slab *slab)
{
    struct snapshot *snapshot = walk->snapshot;
    struct group_snapshot *arena = &snapshot->arenas[slab->arena - walk->pool->arenas.arenas];
    arena->slabs++;
    snapshot->classes[slab->size_class].slabs++;
    for (size_t i = 0; i < slab->slot_count; i++)
        count_block(snapshot, chunk, arena, &slab->slots[i]);
}

static size_t reserved_bytes_of(const pinpool_pool *pool, const struct chunk *chunk)
{
    if (pool->arenas.heap.range)
        return pool->backing.reserved_bytes;
    return chunk->reserved ? chunk->size : 0;
}

static void visit_extent(void *context, struct extent *extent)
{
    const struct walk *walk = context;
    struct snapshot *snapshot = walk->snapshot;
    snapshot->chunk_count += extent == extent->chunk->first;
    if (snapshot->chunk_count > walk->room || extent->is_hole)
        return;
    struct chunk_snapshot *chunk = &snapshot->chunks[snapshot->chunk_count - 1];
    const struct slab *slab = extent->slab;
    chunk->reserved_bytes = reserved_bytes_of(walk->pool, extent->chunk);
    chunk->pinned_bytes += extent->block.capacity;
    if (extent->is_free) {
        chunk->cached_bytes += extent->block.capacity;
        chunk->largest_free_bytes = max_size(chunk->largest_free_bytes, extent->block.capacity);
    } else if (slab) {
        count_slab(walk, chunk, slab);
    } else {
        count_block(snapshot, chunk, NULL, &extent->block);
    }
}

static void visit_use(void *context, const struct use_in_flight *use)
{
    struct walk *walk = context;
    struct snapshot *snapshot = walk->snapshot;
    bool is_oldest = use->stream_id != walk->last_stream;
    walk->last_stream = use->stream_id;
    snapshot->stream_count += is_oldest;
    if (snapshot->stream_count > walk->room)
        return;
    struct stream_snapshot *stream = &snapshot->streams[snapshot->stream_count - 1];
    if (is_oldest)
        *stream = (struct stream_snapshot){use->stream_id, use->handle, {.oldest_tick = use->tick}};
    if (use->owner)
        add_block(&stream->holder.tally, read_block(use->owner));
}

static struct snapshot *take_within(pinpool_pool *pool, size_t room)
{
    struct snapshot *snapshot = calloc(1, sizeof *snapshot);
    if (!snapshot)
        return NULL;
    snapshot->chunks = calloc(room, sizeof *snapshot->chunks);
    snapshot->streams = calloc(room, sizeof *snapshot->streams);
    if (!snapshot->chunks || !snapshot->streams) {
        pp_snapshot_destroy(snapshot);
        return NULL;
    }
    struct walk walk = {snapshot, pool, room, NO_STREAM};
    pp_heap_visit(&pool->arenas.heap, visit_extent, &walk);
    pp_tracker_visit(&pool->tracker, (struct use_visitor){visit_use, &walk});
    snapshot->graphs.oldest_tick = pp_graph_holds_oldest_tick(&pool->tracker.graphs);
    snapshot->failures.oldest_tick = pool->first_failure_tick;
    return snapshot;
}

static int compare_streams(const void *left, const void *right)
{
    const struct stream_snapshot *a = left;
    const struct stream_snapshot *b = right;
    if (a->holder.oldest_tick != b->holder.oldest_tick)
        return a->holder.oldest_tick < b->holder.oldest_tick ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

struct snapshot *pp_snapshot_take(pinpool_pool *pool)
{
    for (size_t room = FIRST_ROOM;;) {
        struct snapshot *snapshot = take_within(pool, room);
        if (!snapshot)
            return NULL;
        size_t needed = max_size(snapshot->chunk_count, snapshot->stream_count);
        if (needed <= room) {
            qsort(snapshot->streams, snapshot->stream_count, sizeof *snapshot->streams,
                  compare_streams);
            return snapshot;
        }
        pp_snapshot_destroy(snapshot);
        room = 2 * needed;
    }
}

void pp_snapshot_destroy(struct snapshot *snapshot)
{
    free(snapshot->chunks);
    free(snapshot->streams);
    free(snapshot);
}
