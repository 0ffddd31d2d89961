#include "debug/debug.h"

#include "base/cancel.h"
#include "base/checkers.h"
#include "debug/poison.h"

#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STACKS_LISTED = 20 };

static struct debug_record *record_at(struct list *node)
{
    return CONTAINER_OF(node, struct debug_record, link);
}

/* A page at least, so that tiny blocks cannot pile up records. */
static size_t charge_for(const struct block *block)
{
    return max_size(block->capacity, PAGE_BYTES);
}

static void print_stack(const struct debug_record *record)
{
    dprintf(STDERR_FILENO, "pinpool: it was allocated at:\n");
    backtrace_symbols_fd(record->frames, record->depth, STDERR_FILENO);
}

static void report_damage(const struct debug_record *record, size_t offset)
{
    DEFER_CANCELLATION();
    dprintf(STDERR_FILENO,
            "pinpool: write after free: the block at %p (%zu bytes) changed at offset %zu, by a "
            "stale pointer or by a copy that nobody recorded\n",
            (void *)block_base(record->block), block_size(record->block), offset);
    print_stack(record);
}

/* Needs the lock. Poisons the block again, so that each write is reported once. */
static void inspect(struct debug *debug, struct debug_record *record)
{
    char *base = block_base(record->block);
    size_t size = block_size(record->block);
    record->inspected = true;
    if (*debug->memory_is_lost)
        return;
    pp_checkers_allow(base, size);
    size_t offset = pp_poison_find_damage(base, size);
    if (offset < size) {
        debug->writes_after_free++;
        report_damage(record, offset);
        pp_poison_fill(base, size);
    }
    pp_checkers_forbid(base, size);
}

/* Needs the lock. */
static void release_oldest(struct debug *debug)
{
    struct debug_record *record = record_at(list_pop_front(&debug->quarantine));
    inspect(debug, record);
    debug->charged -= charge_for(record->block);
    debug->quarantined_bytes -= record->block->capacity;
    debug->records--;
    pp_arenas_give(debug->arenas, record->block);
    free(record);
}

void pp_debug_init(struct debug *debug, struct arena_set *arenas, size_t limit,
                   const atomic_bool *memory_is_lost)
{
    *debug = (struct debug){.arenas = arenas, .limit = limit, .memory_is_lost = memory_is_lost};
    pp_lock_init(&debug->lock, RANK_DEBUG);
    list_init(&debug->in_use);
    list_init(&debug->quarantine);
    pp_hash_init(&debug->by_block);
}

void pp_debug_destroy(struct debug *debug)
{
    pp_debug_release_all(debug);
    for (struct list *node; (node = list_pop_front(&debug->in_use));) {
        struct block *held = record_at(node)->block;
        if (!*debug->memory_is_lost)
            pp_checkers_end_block(block_base(held), block_size(held));
        free(record_at(node));
    }
    pp_hash_clear(&debug->by_block);
    pp_lock_destroy(&debug->lock);
}

struct debug_record *pp_debug_open_record(struct debug *debug)
{
    DEFER_CANCELLATION(); /* the first backtrace loads a library */
    lock_acquire(&debug->lock);
    for (struct list *node = debug->quarantine.prev;
         node != &debug->quarantine && !record_at(node)->inspected; node = node->prev)
        inspect(debug, record_at(node));
    lock_release(&debug->lock);
    struct debug_record *record = calloc(1, sizeof *record);
    if (record)
        record->depth = backtrace(record->frames, DEBUG_FRAMES);
    return record;
}

void pp_debug_adopt(struct debug *debug, struct debug_record *record, struct block *block,
                    size_t size)
{
    record->block = block;
    record->by_block.key = (uintptr_t)block;
    pp_checkers_begin_block(block_base(block), size);
    lock_acquire(&debug->lock);
    list_push_back(&debug->in_use, &record->link);
    pp_hash_insert(&debug->by_block, &record->by_block);
    debug->records++;
    lock_release(&debug->lock);
}

/* Needs the lock. */
static struct debug_record *take_record(struct debug *debug, const struct block *block)
{
    struct debug_record *record = CONTAINER_OF(pp_hash_find(&debug->by_block, (uintptr_t)block),
                                               struct debug_record, by_block);
    pp_hash_remove(&debug->by_block, &record->by_block);
    list_remove(&record->link);
    return record;
}

void pp_debug_forget(struct debug *debug, const struct block *block)
{
    if (!*debug->memory_is_lost)
        pp_checkers_end_block(block_base(block), block_size(block));
    lock_acquire(&debug->lock);
    free(take_record(debug, block));
    debug->records--;
    lock_release(&debug->lock);
}

/* The newest block stays whatever its size, or the largest would never be watched. */
void pp_debug_quarantine(struct debug *debug, struct block *block)
{
    if (!*debug->memory_is_lost) {
        pp_poison_fill(block_base(block), block_size(block));
        pp_checkers_end_block(block_base(block), block_size(block));
    }
    lock_acquire(&debug->lock);
    struct debug_record *record = take_record(debug, block);
    while (debug->charged > 0 && debug->charged + charge_for(block) > debug->limit)
        release_oldest(debug);
    list_push_back(&debug->quarantine, &record->link);
    debug->charged += charge_for(block);
    debug->quarantined_bytes += block->capacity;
    lock_release(&debug->lock);
}

bool pp_debug_release_half(struct debug *debug)
{
    lock_acquire(&debug->lock);
    size_t before = debug->charged;
    while (debug->charged > before / 2)
        release_oldest(debug);
    lock_release(&debug->lock);
    return before > 0;
}

void pp_debug_release_all(struct debug *debug)
{
    lock_acquire(&debug->lock);
    while (debug->charged > 0)
        release_oldest(debug);
    lock_release(&debug->lock);
}

size_t pp_debug_bytes(struct debug *debug)
{
    lock_acquire(&debug->lock);
    size_t bytes = debug->quarantined_bytes;
    lock_release(&debug->lock);
    return bytes;
}

struct heap_usage pp_debug_inspect(struct debug *debug)
{
    lock_acquire(&debug->lock);
    LIST_FOR_EACH (node, &debug->quarantine)
        inspect(debug, record_at(node));
    struct heap_usage usage = {
        .free_bytes = debug->quarantined_bytes,
        .metadata_bytes = debug->records * sizeof(struct debug_record),
    };
    lock_release(&debug->lock);
    return usage;
}

void pp_debug_list_blocks(struct debug *debug)
{
    size_t listed = 0;
    lock_acquire(&debug->lock);
    LIST_FOR_EACH (node, &debug->in_use) {
        const struct block *block = record_at(node)->block;
        uint64_t state = block->state;
        if (!(state & (BLOCK_LIVE | BLOCK_HELD_BY_GRAPH)))
            continue;
        dprintf(STDERR_FILENO, "pinpool: destroy refused: the block at %p (%zu bytes) is %s\n",
                (void *)block_base(block), block_size(block),
                state & BLOCK_LIVE ? "live" : "held by a graph");
        if (listed++ < STACKS_LISTED)
            print_stack(record_at(node));
    }
    lock_release(&debug->lock);
}
