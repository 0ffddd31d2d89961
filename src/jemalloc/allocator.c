/* Making and unmaking an allocator, and allocating from it. */
#include "internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* jemalloc caches nothing larger. */
#define LARGE_OBJECT ((size_t)32 << 10)
#define HUGE_OBJECT ((size_t)1 << 20)

/* jemalloc's arena_config_t, which its header does not declare. */
struct arena_config {
    extent_hooks_t *hooks;
    bool metadata_uses_hooks;
};

unsigned ppj_process;

static void enter_child(void)
{
    ppj_process++;
    ppj_caches_enter_child();
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, NULL, enter_child);
}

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

static void purge(pinpool_jemalloc *allocator)
{
    pthread_mutex_lock(&allocator->purge_lock);
    control_arenas(allocator, "purge");
    pthread_mutex_unlock(&allocator->purge_lock);
}

/* No call of pinpool's is a cancellation point. */
static void pause_briefly(void)
{
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    pthread_setcancelstate(state, NULL);
}

static void unmake(pinpool_jemalloc *allocator)
{
    ppj_caches_destroy(allocator);
    control_arenas(allocator, "destroy");
    pthread_key_delete(allocator->key);
    pthread_mutex_destroy(&allocator->poll_lock);
    pthread_mutex_destroy(&allocator->pieces_lock);
    pthread_mutex_destroy(&allocator->purge_lock);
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
    static _Atomic uint64_t last_serial;
    pinpool_jemalloc *made = malloc(sizeof *made);
    if (made)
        *made = (pinpool_jemalloc){
            .hooks = ppj_hooks, .pool = pool, .process = ppj_process, .serial = ++last_serial};
    if (!made || pthread_key_create(&made->key, ppj_cache_at_thread_exit) != 0) {
        free(made);
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "out of host memory or of thread keys");
    }
    pthread_mutex_init(&made->poll_lock, NULL);
    pthread_mutex_init(&made->pieces_lock, NULL);
    pthread_mutex_init(&made->purge_lock, NULL);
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
    pinpool_status status = check_allocator(allocator, __func__);
    if (status != PINPOOL_OK)
        return status;
    ppj_retire(allocator);
    ppj_cache_flush_mine(allocator);
    purge(allocator);
    return PINPOOL_OK;
}

static bool is_in_use(const pinpool_jemalloc *allocator)
{
    return allocator->blocks > 0 || allocator->uses > 0;
}

pinpool_status pinpool_jemalloc_destroy(pinpool_jemalloc *allocator)
{
    if (!allocator)
        return PINPOOL_OK;
    pinpool_status status = check_allocator(allocator, __func__);
    if (status != PINPOOL_OK)
        return status;
    for (ppj_retire(allocator); allocator->uses > allocator->graph_uses; ppj_retire(allocator))
        pause_briefly();
    /* jemalloc's background thread may still hold extents, and CUDA a destroyed graph's uses. */
    for (int tries = 0; tries < 500 && is_in_use(allocator); tries++) {
        if (tries > 0)
            pause_briefly();
        ppj_retire(allocator);
        ppj_caches_flush_all(allocator);
        purge(allocator);
    }
    if (is_in_use(allocator))
        return ppj_fail(PINPOOL_ERR_BUSY,
                        "%zu blocks still have live objects, or objects held by a graph or a "
                        "failed record; free the live ones, and destroy the graphs",
                        (size_t)allocator->blocks);
    unmake(allocator);
    return PINPOOL_OK;
}

static int flags_of(pinpool_jemalloc *allocator)
{
    int flags = cache_flags(allocator);
    return flags ? flags : ppj_cache_make_flags(allocator);
}

pinpool_status pinpool_jemalloc_flags(pinpool_jemalloc *allocator, int *flags)
{
    if (!allocator || !flags)
        return ppj_fail(PINPOOL_ERR_INVALID, "%s: an argument is NULL", __func__);
    pinpool_status status = check_allocator(allocator, __func__);
    if (status == PINPOOL_OK)
        *flags = flags_of(allocator) | MALLOCX_ALIGN(OBJECT_ALIGNMENT);
    return status;
}

/*
 * With a hook's timeout of 0 the pool never unpins its idle chunks. So the second attempt takes the
 * block out here, with the shortest timeout that lets it, and offers that to the hook.
 */
static __attribute__((noinline)) pinpool_status retry(pinpool_jemalloc *allocator, size_t size,
                                                      void **object)
{
    struct hook_call *call = &ppj_hook_call;
    (void)pinpool_jemalloc_trim(allocator);
    if (call->status == PINPOOL_ERR_TIMEOUT || call->status == PINPOOL_ERR_NO_MEMORY)
        (void)pinpool_alloc_ex(allocator->pool, call->size, call->alignment, 1, &call->offered);
    call->status = PINPOOL_OK;
    *object = mallocx(size, flags_of(allocator));
    (void)pinpool_free(call->offered);
    call->offered = NULL;
    if (*object)
        return PINPOOL_OK;
    if (call->status == PINPOOL_OK)
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "jemalloc has no host memory for its metadata");
    if (call->status != PINPOOL_ERR_TIMEOUT)
        return call->status;
    return ppj_fail(PINPOOL_ERR_BUDGET,
                    "no room for %zu bytes under the pool's max_pinned; free objects, trim on the "
                    "other threads, or raise max_pinned",
                    size);
}

/*
 * jemalloc cannot merge its free extents across blocks, and the pool can. So a huge object takes no
 * new block at the first attempt. Otherwise sizes that keep doubling pin 7.5 times the live bytes.
 */
static __attribute__((noinline)) void *allocate_large(pinpool_jemalloc *allocator, size_t size)
{
    /* A poll looks at every use, which filling a kibibyte for each one pays for. */
    size_t uses = allocator->uses;
    if (uses > 0 &&
        atomic_fetch_add(&allocator->large_bytes_since_poll, size) + size >= uses * 1024)
        ppj_retire(allocator);
    ppj_hook_call.refuse = size >= HUGE_OBJECT;
    void *object = mallocx(size, flags_of(allocator));
    ppj_hook_call.refuse = false;
    return object;
}

pinpool_status pinpool_jemalloc_alloc(pinpool_jemalloc *allocator, size_t size, void **ptr)
{
    if (ptr)
        *ptr = NULL;
    if (!allocator || !ptr)
        return ppj_fail(PINPOOL_ERR_INVALID, "%s: an argument is NULL", __func__);
    if (size == 0 || is_inherited(allocator))
        return check_allocator(allocator, __func__);
    if (size > SIZE_MAX / 4)
        return ppj_fail(PINPOOL_ERR_BUDGET, "%zu bytes is more than any budget", size);
    /* Classes that are multiples of 64 are aligned to it, and asking for that is slower. */
    size = (size + OBJECT_ALIGNMENT - 1) & ~(OBJECT_ALIGNMENT - 1);
    *ptr =
        size > LARGE_OBJECT ? allocate_large(allocator, size) : mallocx(size, flags_of(allocator));
    pinpool_status status = *ptr ? PINPOOL_OK : retry(allocator, size, ptr);
    if (status != PINPOOL_OK || block_of(*ptr))
        return status;
    dallocx(*ptr, MALLOCX_TCACHE_NONE);
    *ptr = NULL;
    return ppj_fail(PINPOOL_ERR_UNSUPPORTED,
                    "jemalloc gave unpinned memory, as it does in a thread-exit destructor or "
                    "one of its own hooks; use pinpool_alloc there");
}
