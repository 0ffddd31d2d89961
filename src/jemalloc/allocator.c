/* Making and unmaking an allocator, and allocating from it. */
#include "internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* jemalloc caches nothing larger, and one poll costs little beside filling such an object. */
#define LARGE_OBJECT ((size_t)32 << 10)

/* jemalloc's arena_config_t, which its header does not declare. */
struct arena_config {
    extent_hooks_t *hooks;
    bool metadata_uses_hooks;
};

pinpool_status ppj_fail(pinpool_status status, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    pinpool_set_last_error(message);
    return status;
}

static void control_arenas(const pinpool_jemalloc *allocator, const char *verb)
{
    for (unsigned i = 0; i < allocator->arena_count; i++) {
        char name[64];
        (void)snprintf(name, sizeof name, "arena.%u.%s", allocator->arenas[i], verb);
        (void)mallctl(name, NULL, NULL, NULL, 0);
    }
}

static void unmake(pinpool_jemalloc *allocator)
{
    ppj_caches_destroy(allocator);
    control_arenas(allocator, "destroy");
    pthread_key_delete(allocator->key);
    pthread_mutex_destroy(&allocator->poll_lock);
    free(allocator);
}

/* The plain arenas.create would keep jemalloc's metadata in pinned memory too. */
static pinpool_status add_arena(pinpool_jemalloc *allocator)
{
    struct arena_config config = {.hooks = &allocator->hooks, .metadata_uses_hooks = false};
    size_t size = sizeof(unsigned);
    int error = mallctl("experimental.arenas_create_ext",
                        &allocator->arenas[allocator->arena_count], &size, &config, sizeof config);
    if (error == EAGAIN)
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "jemalloc cannot make another arena");
    if (error)
        return ppj_fail(PINPOOL_ERR_UNSUPPORTED, "pinpool-jemalloc needs jemalloc 5.3");
    allocator->arena_count++;
    return PINPOOL_OK;
}

pinpool_status pinpool_jemalloc_create(pinpool_pool *pool, unsigned arenas,
                                       pinpool_jemalloc **allocator)
{
    if (allocator)
        *allocator = NULL;
    if (!pool || !allocator || arenas < 1 || arenas > MAX_ARENAS)
        return ppj_fail(PINPOOL_ERR_INVALID,
                        "%s: pass a pool, 1 to 256 arenas, and a place for the allocator",
                        __func__);
    if (!mallctl)
        return ppj_fail(PINPOOL_ERR_UNSUPPORTED,
                        "this process has no jemalloc: link with the flags of \"pkg-config "
                        "pinpool-jemalloc\", or preload libjemalloc.so.2");
    pinpool_jemalloc *made = malloc(sizeof *made);
    if (made)
        *made = (pinpool_jemalloc){.hooks = ppj_hooks, .pool = pool};
    if (!made || pthread_key_create(&made->key, ppj_cache_at_thread_exit) != 0) {
        free(made);
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "out of host memory or of thread keys");
    }
    pthread_mutex_init(&made->poll_lock, NULL);
    pinpool_status status = PINPOOL_OK;
    while (status == PINPOOL_OK && made->arena_count < arenas)
        status = add_arena(made);
    if (status == PINPOOL_OK)
        *allocator = made;
    else
        unmake(made);
    return status;
}

pinpool_status pinpool_jemalloc_trim(pinpool_jemalloc *allocator)
{
    if (!allocator)
        return ppj_fail(PINPOOL_ERR_INVALID, "%s: the allocator is NULL", __func__);
    ppj_retire(allocator);
    ppj_cache_flush_mine(allocator);
    control_arenas(allocator, "purge");
    return PINPOOL_OK;
}

pinpool_status pinpool_jemalloc_destroy(pinpool_jemalloc *allocator)
{
    if (!allocator)
        return PINPOOL_OK;
    for (ppj_retire(allocator); allocator->uses > 0; ppj_retire(allocator))
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    ppj_caches_flush_all(allocator);
    control_arenas(allocator, "purge");
    if (allocator->blocks > 0)
        return ppj_fail(PINPOOL_ERR_BUSY,
                        "%zu blocks still have live objects, or objects held by a graph or a "
                        "failed record; free the live ones first",
                        (size_t)allocator->blocks);
    unmake(allocator);
    return PINPOOL_OK;
}

static int flags_of(pinpool_jemalloc *allocator)
{
    const struct cache *cache = pthread_getspecific(allocator->key);
    return cache ? cache->flags : ppj_cache_make_flags(allocator);
}

pinpool_status pinpool_jemalloc_flags(pinpool_jemalloc *allocator, int *flags)
{
    if (!allocator || !flags)
        return ppj_fail(PINPOOL_ERR_INVALID, "%s: an argument is NULL", __func__);
    *flags = flags_of(allocator) | MALLOCX_ALIGN(OBJECT_ALIGNMENT);
    return PINPOOL_OK;
}

static __attribute__((noinline)) pinpool_status retry(pinpool_jemalloc *allocator, size_t size,
                                                      void **object)
{
    (void)pinpool_jemalloc_trim(allocator);
    ppj_hook_failure = PINPOOL_OK;
    *object = mallocx(size, flags_of(allocator));
    if (*object)
        return PINPOOL_OK;
    if (ppj_hook_failure == PINPOOL_OK)
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "jemalloc has no host memory for its metadata");
    if (ppj_hook_failure != PINPOOL_ERR_TIMEOUT)
        return ppj_hook_failure;
    return ppj_fail(PINPOOL_ERR_BUDGET,
                    "no room for %zu bytes under the pool's max_pinned; free objects, trim on the "
                    "other threads, call pinpool_trim, or raise max_pinned",
                    size);
}

pinpool_status pinpool_jemalloc_alloc(pinpool_jemalloc *allocator, size_t size, void **ptr)
{
    if (ptr)
        *ptr = NULL;
    if (!allocator || !ptr)
        return ppj_fail(PINPOOL_ERR_INVALID, "%s: an argument is NULL", __func__);
    if (size == 0)
        return PINPOOL_OK;
    if (size > SIZE_MAX / 4)
        return ppj_fail(PINPOOL_ERR_BUDGET, "%zu bytes is more than any budget", size);
    if (size > LARGE_OBJECT && allocator->uses > 0)
        ppj_retire(allocator);
    /* Classes that are multiples of 64 are aligned to it, and asking for that is slower. */
    size = (size + OBJECT_ALIGNMENT - 1) & ~(OBJECT_ALIGNMENT - 1);
    void *object = mallocx(size, flags_of(allocator));
    pinpool_status status = object ? PINPOOL_OK : retry(allocator, size, &object);
    if (status != PINPOOL_OK)
        return status;
    if (!block_of(object)) {
        dallocx(object, MALLOCX_TCACHE_NONE);
        return ppj_fail(PINPOOL_ERR_UNSUPPORTED,
                        "jemalloc gave unpinned memory, as it does in a thread-exit destructor or "
                        "one of its own hooks; use pinpool_alloc there");
    }
    *ptr = object;
    return PINPOOL_OK;
}
