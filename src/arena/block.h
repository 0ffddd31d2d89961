/*
 * What the pool knows of one block, and the word that decides who may touch it.
 *
 * The state word counts the block's recorded uses, and says whether it is live or held. A free
 * clears the live bit, and a completed use lowers the count. Whoever leaves the word with neither,
 * and no hold, owns the block and recycles it. So a free takes no lock and waits for nobody.
 *
 * Descriptors are recycled but never freed before their pool, so a stale pointer can always be
 * checked safely. The word's generation changes with each allocation; a reader that finds it
 * unchanged after reading the other fields has read one allocation's fields.
 */
#ifndef PINPOOL_ARENA_BLOCK_H
#define PINPOOL_ARENA_BLOCK_H

#include "base/util.h"

#define BLOCK_USES ((uint64_t)0xfffffff)
#define BLOCK_LIVE ((uint64_t)1 << 28)
#define BLOCK_HELD_BY_FAILURE ((uint64_t)1 << 29)
#define BLOCK_HELD_BY_GRAPH ((uint64_t)1 << 30)
#define BLOCK_HELD (BLOCK_HELD_BY_FAILURE | BLOCK_HELD_BY_GRAPH)
#define BLOCK_GENERATION_STEP ((uint64_t)1 << 32)

struct block {
    _Alignas(CACHE_LINE) _Atomic uint64_t state;
    /* Stored with release and loaded with acquire, so that neither passes the state's accesses. */
    _Atomic(char *) base;
    _Atomic(char *) device_base;
    _Atomic size_t size; /* as asked for */
    size_t capacity;
    struct block *next; /* in a thread cache */
    void *pool;
    uint16_t size_class; /* LARGE_CLASS for an extent */
    uint16_t slot;       /* in its slab */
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

/* The caller owns the block. */
static inline void block_make_live(struct block *block, size_t size)
{
    atomic_store_explicit(&block->size, size, memory_order_release);
    /* Release: whoever sees the live bit sees the fields above. */
    atomic_store_explicit(&block->state,
                          (LOAD_RELAXED(&block->state) + BLOCK_GENERATION_STEP) | BLOCK_LIVE,
                          memory_order_release);
}

/* Whether now is the same allocation as the live state seen, and still live. */
static inline bool block_still_live(uint64_t seen, uint64_t now)
{
    return ((seen ^ now) & ~(BLOCK_USES | BLOCK_HELD)) == 0;
}

/*
 * Adds delta to the word, unless the allocation seen as *state has been freed meanwhile. Leaves the
 * word's value before the change in *state.
 */
static inline bool block_change_if_live(struct block *block, uint64_t *state, uint64_t delta)
{
    uint64_t seen = *state;
    while (UNLIKELY(!atomic_compare_exchange_weak(&block->state, state, *state + delta))) {
        if (!block_still_live(seen, *state))
            return false;
    }
    return true;
}

/* Takes one use away and sets hold, which may be 0. Gives the word's earlier value. */
static inline uint64_t block_end_use(struct block *block, uint64_t hold)
{
    uint64_t state = LOAD_RELAXED(&block->state);
    while (!atomic_compare_exchange_weak(&block->state, &state, (state - 1) | hold)) {
    }
    ASSERT(state & BLOCK_USES);
    return state;
}

#endif
