/*
 * The debug mode: poison, a quarantine, and where each block was allocated.
 *
 * A pool in this mode has no thread caches, so every allocation is a miss and every free takes the
 * slow way. Only those two paths ask about the mode, and that is why it costs nothing when off.
 *
 * A block whose last use has ended is poisoned and joins the quarantine, which is a queue. It is
 * inspected at the next allocation, at each pp_debug_inspect, and when it leaves.
 */
#ifndef PINPOOL_DEBUG_DEBUG_H
#define PINPOOL_DEBUG_DEBUG_H

#include "arena/arena.h"
#include "base/hash.h"

enum { DEBUG_FRAMES = 12 };

/* What is known of a block from its allocation until it leaves the quarantine. */
struct debug_record {
    struct list link;
    struct hash_node by_block;
    struct block *block;
    bool inspected;
    int depth;
    void *frames[DEBUG_FRAMES];
};

struct debug {
    struct arena_set *arenas;
    const atomic_bool *memory_is_lost; /* then no block may be touched */
    size_t limit;
    _Atomic uint64_t writes_after_free;
    struct lock lock; /* RANK_DEBUG: guards the rest, and the quarantined blocks' bytes */
    struct list in_use;
    struct hash_table by_block; /* of those in use */
    struct list quarantine;     /* oldest first */
    size_t charged;             /* against the limit */
    size_t quarantined_bytes;
    size_t records;
};

void pp_debug_init(struct debug *debug, struct arena_set *arenas, size_t limit,
                   const atomic_bool *memory_is_lost);
void pp_debug_destroy(struct debug *debug);

/* Notes the caller's stack. Pass it to pp_debug_adopt, or to free. NULL if memory ran out. */
struct debug_record *pp_debug_open_record(struct debug *debug);
/* The block is about to be live. */
void pp_debug_adopt(struct debug *debug, struct debug_record *record, struct block *block,
                    size_t size);
/* The block is freed, and its uses have ended. */
void pp_debug_quarantine(struct debug *debug, struct block *block);
/* In place of that, for a block whose bytes must stay as they are. */
void pp_debug_forget(struct debug *debug, const struct block *block);
/* These give blocks back to the arenas, the oldest first. False if there was none. */
bool pp_debug_release_half(struct debug *debug);
void pp_debug_release_all(struct debug *debug);

size_t pp_debug_bytes(struct debug *debug); /* in the quarantine */
/* Inspects the whole quarantine. Gives its size, and the mode's own. */
struct heap_usage pp_debug_inspect(struct debug *debug);
/* Prints the blocks that keep the pool from being destroyed. */
void pp_debug_list_blocks(struct debug *debug);

#endif
