/*
 * Each thread's own stock of free blocks, and its share of the pool's counters.
 *
 * A cache holds up to 64 blocks of each small class, and up to 16 large blocks totalling 4 MiB. Its
 * owner uses it with no atomic instruction. The pool can empty it from another thread, and it is
 * emptied when its thread exits.
 *
 * Small blocks come from the arenas and go back in batches. So a thread that frees what another
 * allocated meets that thread at the arena's lock only once for each batch.
 */
#ifndef PINPOOL_ARENA_THREAD_CACHE_H
#define PINPOOL_ARENA_THREAD_CACHE_H

#include "arena/arena.h"
#include "base/biased_lock.h"

enum { CACHE_SMALL_BLOCKS = 64, CACHE_BATCH = CACHE_SMALL_BLOCKS / 2, CACHE_LARGE_BLOCKS = 16 };
#define CACHE_LARGE_BYTES (4 * MIB)

/* One thread's share may wrap below zero; the sum over all threads is the true value. */
enum counter {
    COUNT_LIVE_BYTES,
    COUNT_ALLOCS,
    COUNT_FREES,
    COUNT_PENDING_BYTES,
    COUNT_HELD_BYTES,
    COUNTERS
};

struct cache_bin {
    struct block *blocks; /* the most recently freed first */
    size_t count;
};

struct thread_cache {
    _Alignas(CACHE_LINE) struct biased_lock lock; /* guards large_bytes and bins */
    atomic_bool maybe_stocked;                    /* lets a drain skip the barrier */
    unsigned home_arena;
    _Atomic uint64_t counters[COUNTERS];
    size_t large_bytes;
    struct cache_bin bins[SMALL_CLASSES + 1];
    struct list link;
    pthread_t owner;
};

/* The caches of one pool. One lock in thread_cache.c guards the lists of every set. */
struct cache_set {
    uint64_t serial; /* never 0, and never reused */
    pthread_key_t key;
    bool has_key; /* a process has only so many; without one, threads go to the arenas */
    struct arena_set *arenas;
    _Alignas(CACHE_LINE) _Atomic uint64_t counters[COUNTERS]; /* of threads with no cache */
    struct list caches;
    struct list link;
    unsigned next_arena;
};

void pp_caches_init(struct cache_set *set, struct arena_set *arenas, bool enabled);
/* Frees every thread's cache, with whatever it holds. */
void pp_caches_destroy(struct cache_set *set);
/* Makes this thread's cache. NULL if that fails, which callers treat as having none. */
struct thread_cache *pp_caches_add_mine(struct cache_set *set);
/* Brings every free block back to the heap, where it can coalesce. */
void pp_caches_gather(struct cache_set *set);
/* What is free in the caches, the arenas and the heap. It moves nothing. */
size_t pp_caches_free_bytes(struct cache_set *set);
/* Adds up the counters, and gives the caches' own size in bytes. */
size_t pp_caches_sum(struct cache_set *set, uint64_t sums[COUNTERS]);
size_t pp_caches_pending_bytes(struct cache_set *set);
/* In a forked child: the inherited sets belong to threads that are gone. */
void pp_caches_enter_child(void);

/*
 * The cache that this thread used last. Reading it needs no call, which makes a hit a fifth
 * cheaper. The price is static TLS, of which a dlopen has little: keep the library's TLS tiny.
 */
extern _Thread_local struct recent_cache {
    uint64_t serial;
    struct thread_cache *cache;
} pp_recent_cache __attribute__((visibility("hidden"))) FAST_TLS;

/* If so, it is pp_recent_cache.cache. Never true of a set inherited through fork. */
static inline bool caches_mine_is_recent(const struct cache_set *set)
{
    return pp_recent_cache.serial == set->serial;
}

/* NULL if this thread has none. */
static inline struct thread_cache *caches_mine(const struct cache_set *set)
{
    if (LIKELY(caches_mine_is_recent(set)))
        return pp_recent_cache.cache;
    struct thread_cache *cache = set->has_key ? pthread_getspecific(set->key) : NULL;
    if (cache)
        pp_recent_cache = (struct recent_cache){set->serial, cache};
    return cache;
}

static inline struct thread_cache *caches_mine_or_new(struct cache_set *set)
{
    struct thread_cache *cache = caches_mine(set);
    return LIKELY(cache) ? cache : pp_caches_add_mine(set);
}

/* mine may be NULL. Release: whoever reads the new count sees all that this thread did before. */
static inline void caches_count(struct cache_set *set, struct thread_cache *mine,
                                enum counter counter, uint64_t delta)
{
    if (LIKELY(mine))
        atomic_store_explicit(&mine->counters[counter],
                              LOAD_RELAXED(&mine->counters[counter]) + delta, memory_order_release);
    else
        atomic_fetch_add_explicit(&set->counters[counter], delta, memory_order_release);
}

/* Makes a block that the caller owns live, and counts it. */
static ALWAYS_INLINE void caches_hand_out(struct cache_set *set, struct thread_cache *mine,
                                          struct block *block, size_t size)
{
    block_begin(block, size, BLOCK_LIVE);
    caches_count(set, mine, COUNT_LIVE_BYTES, size);
    caches_count(set, mine, COUNT_ALLOCS, 1);
}

/* The functions below are for the cache's owner. */

/* A large block must have just the pages needed, or the cache would hide waste. */
static ALWAYS_INLINE struct block *cache_pop(struct thread_cache *cache, unsigned size_class,
                                             size_t size)
{
    if (UNLIKELY(!biased_try_enter(&cache->lock)))
        return NULL;
    struct cache_bin *bin = &cache->bins[size_class];
    struct block **link = &bin->blocks;
    if (size_class == LARGE_CLASS) {
        while (*link && ((*link)->capacity < size || (*link)->capacity - size >= PAGE_BYTES))
            link = &(*link)->next;
        if (*link)
            cache->large_bytes -= (*link)->capacity;
    }
    struct block *block = *link;
    if (LIKELY(block)) {
        *link = block->next;
        bin->count--;
    }
    biased_leave(&cache->lock);
    return block;
}

/* False if the cache has no room for the block. */
static ALWAYS_INLINE bool cache_push(struct thread_cache *cache, struct block *block)
{
    if (UNLIKELY(!biased_try_enter(&cache->lock)))
        return false;
    struct cache_bin *bin = &cache->bins[block->size_class];
    bool large = block->size_class == LARGE_CLASS;
    bool room = large ? bin->count < CACHE_LARGE_BLOCKS &&
                            cache->large_bytes + block->capacity <= CACHE_LARGE_BYTES
                      : bin->count < CACHE_SMALL_BLOCKS;
    if (LIKELY(room)) {
        if (large)
            cache->large_bytes += block->capacity;
        block->next = bin->blocks;
        bin->blocks = block;
        bin->count++;
        STORE_RELAXED(&cache->maybe_stocked, true);
    }
    biased_leave(&cache->lock);
    return room;
}

/* For a block that cache_push refused: caches it in place of older ones, or gives it back. */
void pp_cache_overflow(struct cache_set *set, struct thread_cache *cache, struct block *block);

#endif
