/*
 * What the pool knows of one block, and the word that decides who may touch it.
 *
 * The state word counts the block's recorded uses, and says whether it is live or held. A free
 * clears the live bit, and a completed use lowers the count. Whoever leaves the word with neither,
 * and no hold, owns the block and recycles it. So a free takes no lock and waits for nobody.
 * A graph's use is counted like any other; its bit only says that the end is not in sight. A block
 * that a forked child has inherited is withheld in place of being recycled.
 *
 * Descriptors are recycled but never freed before their pool, so a stale pointer can always be
 * checked safely. The word's generation changes with each allocation; a reader that finds it
 * unchanged after reading the other fields has read one allocation's fields.
 */
#ifndef PINPOOL_ARENA_BLOCK_H
#define PINPOOL_ARENA_BLOCK_H

#include "base/forks.h"

#define BLOCK_USES ((uint64_t)0x3ffffff)
/* Set just before the free, with the lifetime. */
#define BLOCK_INHERITED ((uint64_t)1 << 26)
#define BLOCK_HELD_BY_CHILD ((uint64_t)1 << 27)
#define BLOCK_LIVE ((uint64_t)1 << 28)
#define BLOCK_HELD_BY_FAILURE ((uint64_t)1 << 29)
#define BLOCK_HELD_BY_GRAPH ((uint64_t)1 << 30)
#define BLOCK_HELD (BLOCK_HELD_BY_FAILURE | BLOCK_HELD_BY_GRAPH | BLOCK_HELD_BY_CHILD)
#define BLOCK_BUSY (BLOCK_USES | BLOCK_LIVE | BLOCK_HELD)
/* It was already busy when a waiter last looked. Means nothing once the block is no longer busy. */
#define BLOCK_OVERDUE ((uint64_t)1 << 31)
#define BLOCK_GENERATION_STEP ((uint64_t)1 << 32)

struct block {
    _Alignas(CACHE_LINE) _Atomic uint64_t state;
    /* Stored with release and loaded with acquire, so that neither passes the state's accesses. */
    _Atomic(char *) base;
    _Atomic(char *) device_base;
    _Atomic size_t size; /* as asked for */
    size_t capacity;
    union {
        struct block *next;       /* in a thread cache */
        _Atomic uint64_t mark;    /* while it is live: the lazy layer's */
        struct lifetime lifetime; /* while it is inherited, or withheld */
    };
    void *pool;
    uint16_t size_class; /* LARGE_CLASS for an extent */
    uint16_t slot;       /* in its slab */
    uint32_t graph_uses; /* under RANK_GRAPHS */
};

_Static_assert(sizeof(struct block) == CACHE_LINE, "a hit touches one line of metadata");

static inline char *block_base(const struct block *block)
{
    return atomic_load_explicit(&block->base, memory_order_acquire);
}

static inline char *block_device_base(const struct block *block)
{
    return atomic_load_explicit(&block->device_base, memory_order_acquire);
}

static inline size_t block_size(const struct block *block)
{
    return atomic_load_explicit(&block->size, memory_order_acquire);
}

/* The caller owns the block, which is not live. */
static inline void block_place(struct block *block, char *base, char *device_base)
{
    atomic_store_explicit(&block->base, base, memory_order_release);
    atomic_store_explicit(&block->device_base, device_base, memory_order_release);
}

/* The caller owns the block. state is BLOCK_LIVE, or 1: pending, on a use of the caller's. */
static inline void block_begin(struct block *block, size_t size, uint64_t state)
{
    uint64_t generation = round_down(LOAD_RELAXED(&block->state), BLOCK_GENERATION_STEP);
    atomic_store_explicit(&block->size, size, memory_order_release);
    /* Release: whoever sees the live bit sees the fields above. */
    atomic_store_explicit(&block->state, generation + BLOCK_GENERATION_STEP + state,
                          memory_order_release);
}

/* A block that is not busy has an owner, who writes the word with no exchange. */
static inline void block_mark_overdue(struct block *block)
{
    uint64_t state = block->state;
    while ((state & BLOCK_BUSY) && !(state & BLOCK_OVERDUE) &&
           !atomic_compare_exchange_weak(&block->state, &state, state | BLOCK_OVERDUE)) {
    }
}

/* Whether nothing but a forked child keeps it. */
static inline bool block_is_withheld(const struct block *block)
{
    return (block->state & BLOCK_BUSY) == BLOCK_HELD_BY_CHILD;
}

/* Whether now is the same allocation as the live state seen, and still live. */
static inline bool block_still_live(uint64_t seen, uint64_t now)
{
    return ((seen ^ now) & ~(BLOCK_USES | BLOCK_INHERITED | BLOCK_HELD | BLOCK_OVERDUE)) == 0;
}

/*
 * Adds delta to the word, unless the allocation seen as *state has been freed meanwhile. Leaves the
 * word's value before the change in *state.
 */
static inline bool block_change_if_live(struct block *block, uint64_t *state, uint64_t delta)
{
    uint64_t now = *state; /* a copy, or the caller's whole struct would leave its registers */
    while (UNLIKELY(!atomic_compare_exchange_weak(&block->state, &now, now + delta))) {
        if (!block_still_live(*state, now))
            return false;
    }
    *state = now;
    return true;
}

/* A change to the word by someone who has a use in it. */
struct state_change {
    uint64_t uses_ended;
    uint64_t set;
    uint64_t clear;
};

static inline uint64_t state_after(uint64_t state, struct state_change change)
{
    return ((state - change.uses_ended) | change.set) & ~change.clear;
}

/* Gives the word's earlier value. */
static inline uint64_t block_change(struct block *block, struct state_change change)
{
    uint64_t state = block->state;
    /* The last use of a freed block is alone with the word, but for an overdue mark it may lose. */
    if ((state & BLOCK_BUSY) == 1 && change.uses_ended == 1 && !change.set) {
        STORE_RELAXED(&block->state, state - 1);
        return state;
    }
    while (!atomic_compare_exchange_weak(&block->state, &state, state_after(state, change))) {
    }
    ASSERT(state & BLOCK_USES);
    return state;
}

#endif
