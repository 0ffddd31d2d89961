/* What the parts of pinpool-jemalloc share. Like any client, they see only the public headers. */
#ifndef PINPOOL_JEMALLOC_INTERNAL_H
#define PINPOOL_JEMALLOC_INTERNAL_H

#include <jemalloc/jemalloc.h>
#include <pinpool-jemalloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

/*
 * Weak, so that this library brings in no jemalloc of its own. As a private dependency, jemalloc
 * would become malloc for only a part of the process, and could not be loaded by dlopen.
 */
#pragma weak mallocx
#pragma weak dallocx
#pragma weak mallctl

#define OBJECT_ALIGNMENT ((size_t)64)
#define PAGE_BYTES ((size_t)4096)

enum { MAX_ARENAS = 256 };

struct pinpool_jemalloc {
    extent_hooks_t hooks; /* first: a hook is given only this address */
    pinpool_pool *pool;
    unsigned process;  /* ppj_process when it was made */
    uint64_t serial;   /* never 0, and never reused */
    pthread_key_t key; /* to this thread's cache */
    unsigned arena_count;
    unsigned arenas[MAX_ARENAS];
    _Atomic unsigned next_arena;
    _Atomic size_t blocks;       /* taken from the pool */
    pthread_mutex_t pieces_lock; /* a free may take it, so it is held across no call at all */
    struct piece *pieces;
    pthread_mutex_t purge_lock; /* jemalloc skips a purge while another is running */

    _Atomic(struct use *) new_uses; /* a stack that records push to */
    _Atomic size_t uses;            /* new and old */
    _Atomic size_t graph_uses;      /* among them, at the last poll */
    _Atomic size_t poll_at;
    _Atomic size_t large_bytes_since_poll;
    pthread_mutex_t poll_lock; /* guards old_uses; held across CUDA calls, so no free takes it */
    struct use *old_uses;
};

/* Sets pinpool_last_error, and gives status. */
pinpool_status ppj_fail(pinpool_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

/* Counts the forks between the first process and this one. Written only in a new child. */
extern unsigned ppj_process __attribute__((visibility("hidden")));

static inline bool is_inherited(const pinpool_jemalloc *allocator)
{
    return __builtin_expect(allocator->process != ppj_process, 0);
}

static inline pinpool_status check_allocator(const pinpool_jemalloc *allocator, const char *call)
{
    if (!allocator)
        return ppj_fail(PINPOOL_ERR_INVALID, "%s: the allocator is NULL", call);
    if (is_inherited(allocator))
        return ppj_fail(PINPOOL_ERR_FORKED,
                        "%s: this allocator was made before a fork, and only the parent can use it",
                        call);
    return PINPOOL_OK;
}

/* page_map.c: what is known of each page that any allocator has taken from its pool. */

/* One block of the pool, which jemalloc has cut into extents. */
struct block {
    pinpool_jemalloc *allocator;
    unsigned arena;
    char *base;
    size_t size;
    size_t returned;  /* under the allocator's lock for pieces */
    atomic_bool held; /* a record found no memory for its word, so no object here is reused */
};

/* An object's recorded uses, counted in the low bits. Zero for an object that has none. */
typedef _Atomic uint32_t use_word;
#define OBJECT_FREED ((uint32_t)1 << 31)
#define OBJECT_HELD ((uint32_t)1 << 30)

struct page {
    _Atomic(struct block *) block;
    _Atomic(use_word *) words; /* one for each 64 bytes, made by the page's first record */
};

#define LEAF_SHIFT 32
#define LEAVES ((size_t)1 << 16)

extern _Atomic(struct page *) ppj_leaves[LEAVES] __attribute__((visibility("hidden")));

/* NULL, or a page with no block, for a foreign address. */
static inline struct page *page_of(const void *address)
{
    uintptr_t index = (uintptr_t)address >> LEAF_SHIFT;
    struct page *leaf = index < LEAVES ? ppj_leaves[index] : NULL;
    return leaf ? &leaf[(uint32_t)(uintptr_t)address / PAGE_BYTES] : NULL;
}

static inline struct block *block_of(const void *address)
{
    struct page *page = page_of(address);
    return page ? page->block : NULL;
}

/* NULL if nothing on the page was ever recorded. */
static inline use_word *word_of(struct page *page, const void *address)
{
    use_word *words = page->words;
    return words ? &words[(uintptr_t)address % PAGE_BYTES / OBJECT_ALIGNMENT] : NULL;
}

/* Fails only for addresses that it has never had. */
bool ppj_map_add(struct block *block, const char *start, size_t size);
void ppj_map_remove(const char *start, size_t size);
/* NULL if memory ran out. */
use_word *ppj_map_make_word(const void *address);

/* pieces.c */

/* True if all of the block is back, and it is the caller's to free. */
bool ppj_pieces_put(struct block *block, char *base, size_t size);
/* The block that *base is in, or NULL if no piece is large enough and so aligned. */
struct block *ppj_pieces_take(pinpool_jemalloc *allocator, unsigned arena, size_t size,
                              size_t alignment, void **base);

/* hooks.c */

extern const extent_hooks_t ppj_hooks;

/* What passes between an allocation and the hook that jemalloc calls for it, on one thread. */
extern _Thread_local struct hook_call {
    bool refuse;           /* to take a block from the pool */
    size_t size;           /* that the hook last wanted */
    size_t alignment;      /* at least jemalloc's page, which may be larger than ours */
    void *offered;         /* such a block, which the hook may take */
    pinpool_status status; /* of its last attempt */
} ppj_hook_call;

/* caches.c: jemalloc's own thread cache would mix pinned objects with malloc's. */

struct cache {
    int flags; /* arena and cache */
    unsigned index;
    pinpool_jemalloc *allocator;
    pthread_t owner;
    struct cache *next;
};

void ppj_cache_at_thread_exit(void *cache);
/* Makes this thread's cache if it has none; failing that, the flags name no cache. */
int ppj_cache_make_flags(pinpool_jemalloc *allocator);
void ppj_cache_flush_mine(pinpool_jemalloc *allocator);
/* No thread is using the allocator. */
void ppj_caches_flush_all(pinpool_jemalloc *allocator);
void ppj_caches_destroy(pinpool_jemalloc *allocator);
void ppj_caches_enter_child(void);

/* The cache that this thread used last. Reading it needs no call. */
extern _Thread_local struct recent_cache {
    uint64_t serial;
    int flags;
} ppj_recent_cache __attribute__((visibility("hidden"), tls_model("initial-exec")));

/* 0 if this thread has no cache. */
int ppj_cache_find_flags(const pinpool_jemalloc *allocator);

static inline int cache_flags(const pinpool_jemalloc *allocator)
{
    return __builtin_expect(ppj_recent_cache.serial == allocator->serial, 1)
               ? ppj_recent_cache.flags
               : ppj_cache_find_flags(allocator);
}

/* Never makes a cache: a thread that only frees would hoard in it. */
static inline void give_to_jemalloc(pinpool_jemalloc *allocator, void *object)
{
    int flags = cache_flags(allocator);
    dallocx(object, flags ? flags : MALLOCX_TCACHE_NONE);
}

/* uses.c */

/* Gives jemalloc the freed objects whose uses have completed. */
void ppj_retire(pinpool_jemalloc *allocator);

#endif
