/* The pool: its parts, and the public calls on it. A block goes round cached, live, pending,
 * cached. */
#ifndef PINPOOL_POOL_POOL_H
#define PINPOOL_POOL_POOL_H

#include "arena/registry.h"
#include "budget/miss.h"
#include "pool/polling.h"

/* CUDA lets go of a destroyed executable's tokens on another thread, some 0.1 ms later. */
#define GRAPH_GRACE_MS 200

/* The program's memory that one pool has pinned in place. */
struct registrations {
    struct lock lock; /* RANK_REGISTRATIONS: guards the rest */
    size_t count;
    size_t credit; /* taken from the budget, and not needed */
    struct registration *spares;
};

/* What a layer above keeps in a pool. */
struct pool_client {
    void (*destroy)(struct pool_client *client);
};

struct pinpool_pool {
    unsigned process; /* pp_process when the pool was made */
    atomic_bool any_held_by_failure;
    _Atomic int64_t first_failure_tick; /* 0 until there is one */
    struct cache_set caches;
    struct budget budget;
    struct decay decay;
    struct arena_set arenas;
    struct tracker tracker;
    struct backing backing;
    struct debug debug; /* empty unless the settings turn it on */
    struct registrations registrations;
    struct settings settings;
    struct host_facts host;
    _Atomic(struct pool_client *) staging;
    _Atomic size_t long_calls; /* that are between pp_polling_begin and its end */
};

/* Counts the forks between the first process and this one. Written only in a new child. */
extern unsigned pp_process __attribute__((visibility("hidden")));

static inline bool pool_is_inherited(const pinpool_pool *pool)
{
    return pool->process != pp_process;
}

static inline pinpool_status pool_check_owner(const pinpool_pool *pool, const char *call)
{
    if (UNLIKELY(!pool))
        return FAIL(PINPOOL_ERR_INVALID, "%s: the pool is NULL", call);
    if (UNLIKELY(pool_is_inherited(pool)))
        return FAIL(PINPOOL_ERR_FORKED,
                    "%s: this pool was made before a fork, and only the parent can use it", call);
    return PINPOOL_OK;
}

/* Also checks that the pool still has its memory, which may take a CUDA call. */
static inline pinpool_status pool_check(pinpool_pool *pool, const char *call)
{
    pinpool_status status = pool_check_owner(pool, call);
    if (UNLIKELY(status == PINPOOL_OK && !source_is_trusted(&pool->backing.source) &&
                 pp_source_is_lost(&pool->backing.source)))
        return PINPOOL_ERR_CUDA;
    return status;
}

pinpool_status pp_pool_create(const struct settings *settings, const struct host_facts *host,
                              pinpool_pool **result);
/* The caller will free so many live blocks first, and end so many waits. */
pinpool_status pp_pool_check_destroyable(pinpool_pool *pool, size_t own_blocks, size_t own_waiters);
/* Follows a successful check. The pool is gone whatever the status. */
pinpool_status pp_pool_destroy(pinpool_pool *pool);

pinpool_status pp_pool_reserve(pinpool_pool *pool, size_t bytes, bool is_interruptible);

void pp_registrations_init(struct registrations *all);
void pp_registrations_destroy(struct registrations *all);
size_t pp_registrations_count(struct registrations *all);

/* ptrs begin as NULL, and end so after a failure. */
pinpool_status pp_pool_alloc_batch(pinpool_pool *pool, const size_t *sizes, size_t count,
                                   void **ptrs);

/* The sampler of the pool's trace. */
void pp_pool_sample(void *context, uint64_t values[SERIES_PINNED]);

/* Ends one use of a block, and recycles the block if that was all that kept it. */
void pp_pool_end_use(void *pool, void *block, bool completed);
/* A use of the live block around ptr cannot be followed, so it is never reused. */
void pp_pool_hold(const void *ptr);
/* A use of the block has become a graph's, and such a use has ended. */
void pp_pool_begin_graph_use(void *pool, void *block);
void pp_pool_end_graph_use(void *pool, void *block);

/* Passes the caller's own use of a block on to a stream. A failure holds the block. */
pinpool_status pp_pool_pass_use(pinpool_pool *pool, struct block *block, gpu_stream stream);

static inline pinpool_status check_struct(const void *to, size_t size, const char *call)
{
    if (LIKELY(to && size > 0 && size % sizeof(uint64_t) == 0))
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_INVALID, "%s: pass the struct's address and its sizeof, not %p and %zu",
                call, to, size);
}

/* The caller's header may be older than the library, or newer. */
static inline void copy_struct(void *to, size_t to_size, const void *from, size_t from_size)
{
    if (LIKELY(to_size == from_size)) {
        memcpy(to, from, from_size);
    } else {
        memset(to, 0, to_size);
        memcpy(to, from, min_size(to_size, from_size));
    }
}

static inline pinpool_status check_timeout(int64_t timeout_ms, const char *call)
{
    if (LIKELY(timeout_ms >= PINPOOL_WAIT_DEFAULT))
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_INVALID,
                "%s: timeout_ms is %lld; it accepts 0 or more, PINPOOL_WAIT_FOREVER or "
                "PINPOOL_WAIT_DEFAULT",
                call, (long long)timeout_ms);
}

#endif
