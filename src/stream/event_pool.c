#include "stream/event_pool.h"

#include "base/error.h"

#include <stdlib.h>

void pp_event_pools_init(struct event_pools *pools)
{
    *pools = (struct event_pools){0};
    pp_lock_init(&pools->lock, RANK_EVENTS);
}

void pp_event_pools_destroy(struct event_pools *pools)
{
    pp_event_pools_trim(pools);
    while (pools->first) {
        struct event_pool *pool = pools->first;
        pools->first = pool->next;
        free(pool);
    }
    pp_lock_destroy(&pools->lock);
}

static void trim_pool(struct event_pools *pools, struct event_pool *pool)
{
    struct list spare;
    list_init(&spare);
    lock_acquire(&pools->lock);
    list_move_all(&spare, &pool->spare);
    lock_release(&pools->lock);
    bool gone = list_is_empty(&spare) || event_pool_has_ended(pool);
    for (struct list *node; (node = list_pop_front(&spare));) {
        if (!gone)
            pp_gpu_destroy_event(use_at(node)->event);
        free(use_at(node));
        pools->events--;
    }
}

/* Pools are only added at the front, so the links from the first onward hold still. */
void pp_event_pools_trim(struct event_pools *pools)
{
    lock_acquire(&pools->lock);
    struct event_pool *first = pools->first;
    lock_release(&pools->lock);
    for (struct event_pool *pool = first; pool; pool = pool->next)
        trim_pool(pools, pool);
}

/* Needs the lock. NULL if memory ran out. */
static struct event_pool *find_or_add(struct event_pools *pools, gpu_context context, uint64_t id)
{
    struct event_pool *pool = pools->first;
    while (pool && pool->context_id != id)
        pool = pool->next;
    if (pool)
        return pool;
    pool = malloc(sizeof *pool);
    if (pool) {
        *pool = (struct event_pool){.next = pools->first, .context = context, .context_id = id};
        list_init(&pool->spare);
        pools->first = pool;
    }
    return pool;
}

pinpool_status pp_event_pool_for(struct event_pools *pools, gpu_stream stream,
                                 struct event_pool **pool)
{
    gpu_context context;
    uint64_t id;
    pinpool_status status = pp_gpu_stream_context(stream, &context, &id);
    if (status != PINPOOL_OK)
        return status;
    lock_acquire(&pools->lock);
    *pool = find_or_add(pools, context, id);
    lock_release(&pools->lock);
    return *pool ? PINPOOL_OK : FAIL_NO_METADATA();
}

pinpool_status pp_event_pool_get(struct event_pools *pools, struct event_pool *pool,
                                 struct use **use)
{
    lock_acquire(&pools->lock);
    struct list *node = list_pop_front(&pool->spare);
    lock_release(&pools->lock);
    if (node) {
        *use = use_at(node);
        return PINPOOL_OK;
    }
    struct use *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return FAIL_NO_METADATA();
    pinpool_status status = pp_gpu_create_event(pool->context, &fresh->event);
    if (status != PINPOOL_OK) {
        free(fresh);
        return status;
    }
    pools->events++;
    *use = fresh;
    return PINPOOL_OK;
}

void pp_event_pool_put(struct event_pools *pools, struct event_pool *pool, struct list *uses)
{
    lock_acquire(&pools->lock);
    list_move_all(&pool->spare, uses);
    lock_release(&pools->lock);
}
