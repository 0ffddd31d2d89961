/* The process's pools: creating and destroying them, the default one, fork, and shutdown. */
#include "pool/pool.h"

#include "arena/address_map.h"
#include "base/background.h"
#include "base/cancel.h"
#include "binding/watched.h"

#include <pinpool/lazy.h>
#include <pinpool/stage.h>
#include <stdlib.h>

#define TEXT_OF(value) #value
#define VERSION_TEXT(major, minor, patch) TEXT_OF(major) "." TEXT_OF(minor) "." TEXT_OF(patch)

/* Guards making the default pool, so that it is made once. */
static struct lock default_lock = LOCK_INITIALIZER(RANK_LIFECYCLE);
static _Atomic(pinpool_pool *) default_pool;
static _Atomic size_t pool_count;
static bool any_pool_inherited;

/* The child never touches an inherited pool's locks, so none has to be taken before the fork. */
static void enter_child(void)
{
    pp_process++;
    any_pool_inherited = pool_count > 0;
    pp_lock_init(&default_lock, RANK_LIFECYCLE);
    pp_caches_enter_child();
    pp_map_enter_child();
    pp_graph_holds_enter_child();
    pp_gpu_enter_child();
    pp_background_enter_child();
    pp_trace_enter_child();
}

/* At load, because a fork that is under way ignores a handler that is added meanwhile. */
__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, NULL, enter_child);
}

static pinpool_status begin_call(const char *call, pinpool_pool **pool)
{
    if (!pool)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place for the pool is NULL", call);
    *pool = NULL;
    pp_error_setup();
    return PINPOOL_OK;
}

/* source is for options that name none. */
static pinpool_status read_settings(enum source_kind source, const char *options,
                                    const char *environment, const struct host_facts *host,
                                    struct settings *settings)
{
    *settings = pp_settings_default(host);
    settings->source = source;
    pinpool_status status = pp_settings_apply(settings, options, "options", host);
    if (status != PINPOOL_OK)
        return status;
    return pp_settings_apply(settings, environment, "PINPOOL_CONF", host);
}

static pinpool_status create(enum source_kind source, const char *options, const char *environment,
                             pinpool_pool **pool)
{
    struct host_facts host = pp_host_facts("");
    struct settings settings;
    pinpool_status status = read_settings(source, options, environment, &host, &settings);
    if (status == PINPOOL_OK)
        status = pp_pool_create(&settings, &host, pool);
    if (status == PINPOOL_OK)
        pool_count++;
    return status;
}

pinpool_status pinpool_create(const char *options, pinpool_pool **pool)
{
    DEFER_CANCELLATION();
    pinpool_status status = begin_call(__func__, pool);
    return status == PINPOOL_OK ? create(SOURCE_HOSTALLOC, options, NULL, pool) : status;
}

pinpool_status pinpool_create_stand_in(pinpool_pool **pool)
{
    DEFER_CANCELLATION();
    pinpool_status status = begin_call(__func__, pool ? pool : &(pinpool_pool *){NULL});
    struct host_facts host = pp_host_facts("");
    struct settings settings;
    if (status == PINPOOL_OK)
        status = read_settings(SOURCE_SHARED_OR_HOSTALLOC, NULL, getenv("PINPOOL_CONF"), &host,
                               &settings);
    if (status != PINPOOL_OK)
        return status;
    if (!pool) {
        struct source_options options = {settings.source, GPU_ANY_DEVICE, settings.numa_node,
                                         .excludes_children = settings.fork == FORK_EXCLUDE};
        return pp_source_prepare(&(struct source){0}, options, &host.numa);
    }
    settings.reserve = 0;
    settings.trace[0] = '\0';
    settings.device = GPU_ANY_DEVICE;
    status = pp_pool_create(&settings, &host, pool);
    pool_count += status == PINPOOL_OK;
    return status;
}

static pinpool_status check_same_settings(const pinpool_pool *pool, const char *options)
{
    pinpool_status status = pool_check_owner(pool, "pinpool_default");
    if (status != PINPOOL_OK || !options)
        return status;
    struct settings settings;
    bool chooses = pool->settings.source == SOURCE_SHARED_OR_HOSTALLOC;
    status = read_settings(chooses ? SOURCE_SHARED_OR_HOSTALLOC : SOURCE_HOSTALLOC, options,
                           getenv("PINPOOL_CONF"), &pool->host, &settings);
    if (status != PINPOOL_OK)
        return status;
    const char *in_use = pp_source_in_use(&pool->backing.source);
    if (chooses && strcmp(pp_source_name(settings.source), in_use) == 0)
        settings.source = SOURCE_SHARED_OR_HOSTALLOC;
    const char *key = pp_settings_difference(&settings, &pool->settings);
    if (!key)
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_BUSY,
                "the default pool exists already, with another %s; give the options before its "
                "first use or in PINPOOL_CONF, or create a pool of your own",
                key);
}

static pinpool_status get_default(enum source_kind source, const char *options, pinpool_pool **pool)
{
    pinpool_pool *existing = default_pool;
    if (LIKELY(existing && !options && pool && !pool_is_inherited(existing))) {
        *pool = existing; /* bindings ask for it at every allocation */
        return PINPOOL_OK;
    }
    DEFER_CANCELLATION();
    pinpool_status status = begin_call("pinpool_default", pool);
    if (status != PINPOOL_OK)
        return status;
    if (!existing) {
        lock_acquire(&default_lock);
        existing = default_pool;
        if (!existing) {
            status = create(source, options, getenv("PINPOOL_CONF"), pool);
            default_pool = *pool;
        }
        lock_release(&default_lock);
    }
    if (existing)
        status = check_same_settings(existing, options);
    if (existing && status == PINPOOL_OK)
        *pool = existing;
    return status;
}

pinpool_status pinpool_default(const char *options, pinpool_pool **pool)
{
    return get_default(SOURCE_HOSTALLOC, options, pool);
}

pinpool_status pinpool_lazy_default(const char *options, pinpool_pool **pool)
{
    return get_default(SOURCE_SHARED_OR_HOSTALLOC, options, pool);
}

pinpool_status pinpool_destroy(pinpool_pool *pool)
{
    if (!pool)
        return PINPOOL_OK;
    DEFER_CANCELLATION();
    pinpool_status status = pool_check_owner(pool, __func__);
    if (status == PINPOOL_OK)
        status = pp_pool_check_destroyable(pool, 0, 0);
    if (status != PINPOOL_OK)
        return status;
    pinpool_pool *expected = pool;
    atomic_compare_exchange_strong(&default_pool, &expected, NULL);
    status = pp_pool_destroy(pool);
    pool_count--;
    return status;
}

pinpool_status pinpool_shutdown(void)
{
    if (any_pool_inherited)
        return FAIL(PINPOOL_ERR_FORKED, "pinpool_shutdown: this process has pools that were made "
                                        "before a fork, and only the parent can destroy them");
    pinpool_pool *pool = default_pool;
    size_t others = pool_count - (pool != NULL);
    if (others > 0)
        return FAIL(PINPOOL_ERR_BUSY,
                    "%zu pools from pinpool_create still exist; destroy them first", others);
    pinpool_status status = pinpool_destroy(pool);
    if (pool_count == 0) {
        DEFER_CANCELLATION();
        pp_map_release();
        pp_watched_release();
        pp_gpu_drop_anchors();
    }
    if (status == PINPOOL_OK)
        pp_error_release();
    return status;
}

const char *pinpool_version(void)
{
    return VERSION_TEXT(PINPOOL_VERSION_MAJOR, PINPOOL_VERSION_MINOR, PINPOOL_VERSION_PATCH);
}
