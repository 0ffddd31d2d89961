/* One explicit jemalloc thread cache for each thread of each allocator. */
#include "internal.h"

#include <stdlib.h>

/* Guards the list, and keeps a thread's exit apart from its allocator's destruction. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct cache *caches;

_Thread_local struct recent_cache ppj_recent_cache;

static void control(const char *name, struct cache *cache)
{
    (void)mallctl(name, NULL, NULL, &cache->index, sizeof cache->index);
}

/* Needs the lock. */
static void destroy_at(struct cache **link)
{
    struct cache *cache = *link;
    *link = cache->next;
    control("tcache.destroy", cache);
    free(cache);
}

/* The allocator may have been destroyed since the C library chose to call this. */
void ppj_cache_at_thread_exit(void *cache)
{
    ppj_recent_cache = (struct recent_cache){0};
    pthread_mutex_lock(&lock);
    struct cache **link = &caches;
    while (*link && (*link != cache || !pthread_equal((*link)->owner, pthread_self())))
        link = &(*link)->next;
    if (*link)
        destroy_at(link);
    pthread_mutex_unlock(&lock);
}

int ppj_cache_find_flags(const pinpool_jemalloc *allocator)
{
    const struct cache *cache = pthread_getspecific(allocator->key);
    if (!cache)
        return 0;
    ppj_recent_cache = (struct recent_cache){allocator->serial, cache->flags};
    return cache->flags;
}

int ppj_cache_make_flags(pinpool_jemalloc *allocator)
{
    int arena = MALLOCX_ARENA(allocator->arenas[allocator->next_arena++ % allocator->arena_count]);
    struct cache *cache = malloc(sizeof *cache);
    size_t size = sizeof cache->index;
    if (!cache || mallctl("tcache.create", &cache->index, &size, NULL, 0) != 0) {
        free(cache);
        return arena | MALLOCX_TCACHE_NONE;
    }
    cache->flags = arena | MALLOCX_TCACHE((int)cache->index);
    cache->allocator = allocator;
    cache->owner = pthread_self();
    pthread_mutex_lock(&lock);
    cache->next = caches;
    caches = cache;
    bool kept = pthread_setspecific(allocator->key, cache) == 0;
    if (!kept)
        destroy_at(&caches);
    pthread_mutex_unlock(&lock);
    return kept ? cache->flags : arena | MALLOCX_TCACHE_NONE;
}

void ppj_cache_flush_mine(pinpool_jemalloc *allocator)
{
    struct cache *cache = pthread_getspecific(allocator->key);
    if (cache)
        control("tcache.flush", cache);
}

void ppj_caches_flush_all(pinpool_jemalloc *allocator)
{
    pthread_mutex_lock(&lock);
    for (struct cache *cache = caches; cache; cache = cache->next) {
        if (cache->allocator == allocator)
            control("tcache.flush", cache);
    }
    pthread_mutex_unlock(&lock);
}

void ppj_caches_destroy(pinpool_jemalloc *allocator)
{
    pthread_mutex_lock(&lock);
    for (struct cache **link = &caches; *link;) {
        if ((*link)->allocator == allocator)
            destroy_at(link);
        else
            link = &(*link)->next;
    }
    pthread_mutex_unlock(&lock);
}

/* The inherited caches are never flushed, so jemalloc has no reason to call an inherited hook. */
void ppj_caches_enter_child(void)
{
    pthread_mutex_init(&lock, NULL);
    caches = NULL;
}
