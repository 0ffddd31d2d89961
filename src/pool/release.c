/* A block's way back: its recorded uses, the free, and recycling once both are over. */
#include "pool/pool.h"

#include "arena/address_map.h"

/* Memory has come back, or is on its way. */
static void announce(pinpool_pool *pool)
{
    if (UNLIKELY(pool->budget.queue.length > 0))
        pp_queue_notify(&pool->budget.queue);
    if (UNLIKELY(pool->decay.asleep))
        pp_decay_wake(&pool->decay);
}

/* A block cached just as a waiter arrives is not lost: every attempt drains the caches. */
static ALWAYS_INLINE bool may_cache(const pinpool_pool *pool)
{
    return (LOAD_RELAXED(&pool->budget.queue.length) | LOAD_RELAXED(&pool->decay.asleep)) == 0;
}

static NOINLINE void withhold(pinpool_pool *pool, struct block *block)
{
    if (pool->settings.debug)
        pp_debug_forget(&pool->debug, block);
    pp_withheld_add(&pool->budget.withheld, block);
}

static void recycle(pinpool_pool *pool, struct thread_cache *cache, struct block *block)
{
    if (UNLIKELY(LOAD_RELAXED(&block->state) & BLOCK_INHERITED)) /* this thread owns the word */
        withhold(pool, block);
    else if (UNLIKELY(pool->settings.debug))
        pp_debug_quarantine(&pool->debug, block);
    else if (!cache || !may_cache(pool))
        pp_arenas_give(&pool->arenas, block);
    else if (!cache_push(cache, block))
        pp_cache_overflow(&pool->caches, cache, block);
    announce(pool);
}

/* Where the bytes of a freed block count, while anything still keeps it. */
static enum counter counter_for(uint64_t state)
{
    return state & BLOCK_HELD ? COUNT_HELD_BYTES : COUNT_PENDING_BYTES;
}

static ALWAYS_INLINE void change_state(pinpool_pool *pool, struct block *block,
                                       struct state_change change)
{
    size_t size = block_size(block);
    uint64_t before = block_change(block, change);
    uint64_t after = state_after(before, change);
    bool kept = after & (BLOCK_USES | BLOCK_HELD);
    if ((before & BLOCK_LIVE) || (kept && counter_for(before) == counter_for(after)))
        return;
    struct thread_cache *cache = caches_mine(&pool->caches);
    caches_count(&pool->caches, cache, counter_for(before), -size);
    if (kept) {
        caches_count(&pool->caches, cache, counter_for(after), size);
        announce(pool);
    } else {
        recycle(pool, cache, block);
    }
}

static NOINLINE void note_failure(pinpool_pool *pool)
{
    if (!atomic_exchange(&pool->any_held_by_failure, true))
        pool->first_failure_tick = current_tick();
}

void pp_pool_end_use(void *pool, void *block, bool completed)
{
    if (UNLIKELY(!completed))
        note_failure(pool);
    change_state(
        pool, block,
        (struct state_change){.uses_ended = 1, .set = completed ? 0 : BLOCK_HELD_BY_FAILURE});
}

void pp_pool_hold(const void *ptr)
{
    struct lookup seen;
    if (map_find_live(ptr, &seen) && block_change_if_live(seen.block, &seen.state, 1))
        pp_pool_end_use(seen.block->pool, seen.block, false);
}

void pp_pool_begin_graph_use(void *pool, void *block)
{
    ((struct block *)block)->graph_uses++;
    change_state(pool, block, (struct state_change){.set = BLOCK_HELD_BY_GRAPH});
}

void pp_pool_end_graph_use(void *pool, void *block)
{
    bool last = --((struct block *)block)->graph_uses == 0;
    change_state(pool, block,
                 (struct state_change){.uses_ended = 1, .clear = last ? BLOCK_HELD_BY_GRAPH : 0});
}

static ALWAYS_INLINE pinpool_status count_free(pinpool_pool *pool, struct thread_cache *cache,
                                               size_t size)
{
    caches_count(&pool->caches, cache, COUNT_LIVE_BYTES, -size);
    /* Last: from here on another thread may destroy the pool. */
    caches_count(&pool->caches, cache, COUNT_FREES, 1);
    return PINPOOL_OK;
}

/* A thread that only frees needs a cache to gather small blocks in. Large ones go to the heap. */
static struct thread_cache *cache_for_free(pinpool_pool *pool, size_t size)
{
    return size <= MAX_SMALL_SIZE ? caches_mine_or_new(&pool->caches) : caches_mine(&pool->caches);
}

/* This thread has just cleared the live bit of state. If uses remain, the block is theirs now. */
static NOINLINE pinpool_status finish_free(pinpool_pool *pool, struct block *block, uint64_t state,
                                           size_t size)
{
    struct thread_cache *cache = cache_for_free(pool, size);
    if (state & (BLOCK_USES | BLOCK_HELD)) {
        caches_count(&pool->caches, cache, counter_for(state), size);
        announce(pool);
    } else {
        recycle(pool, cache, block);
    }
    return count_free(pool, cache, size);
}

static ALWAYS_INLINE pinpool_status free_block(struct lookup seen, const char *call)
{
    pinpool_pool *pool = seen.block->pool;
    if (UNLIKELY(pool_is_inherited(pool)))
        return PINPOOL_OK;
    if (UNLIKELY(!block_change_if_live(seen.block, &seen.state, -BLOCK_LIVE)))
        return pp_error_unknown_pointer(call, seen.base);
    struct thread_cache *cache = pp_recent_cache.cache;
    if (LIKELY(!(seen.state & (BLOCK_USES | BLOCK_HELD | BLOCK_INHERITED)) &&
               caches_mine_is_recent(&pool->caches) && may_cache(pool) &&
               cache_push(cache, seen.block)))
        return count_free(pool, cache, seen.size);
    return finish_free(pool, seen.block, seen.state, seen.size);
}

static NOINLINE pinpool_status refuse_free(const void *ptr, const char *call)
{
    struct lookup seen;
    if (!ptr)
        return PINPOOL_OK;
    bool is_found = map_find_live(ptr, &seen);
    if (is_found && seen.block->size_class == REGISTERED_CLASS)
        return FAIL(PINPOOL_ERR_UNKNOWN_POINTER,
                    "%s: %p is the program's own memory; call pinpool_unregister", call, ptr);
    if (!is_found || seen.base == ptr)
        return pp_error_unknown_pointer(call, ptr);
    return FAIL(PINPOOL_ERR_UNKNOWN_POINTER, "%s: %p is inside the block at %p; free that address",
                call, ptr, (void *)seen.base);
}

pinpool_status pinpool_free(void *ptr)
{
    struct lookup seen;
    if (UNLIKELY(!map_find_base(ptr, &seen)))
        return refuse_free(ptr, __func__);
    return free_block(seen, __func__);
}

/* The block's word counts the use already. */
static ALWAYS_INLINE pinpool_status follow_use(pinpool_pool *pool, struct user user,
                                               gpu_stream stream, const char *call)
{
    enum record_outcome outcome = RECORD_FAILED;
    pinpool_status status = pool_check(pool, call);
    if (LIKELY(status == PINPOOL_OK))
        status = pp_tracker_record(&pool->tracker, user, stream, &outcome);
    if (outcome != RECORD_ADDED)
        pp_pool_end_use(pool, user.owner, outcome == RECORD_NEEDLESS);
    return status;
}

pinpool_status pp_pool_pass_use(pinpool_pool *pool, struct block *block, gpu_stream stream)
{
    return follow_use(pool, (struct user){.owner = block}, stream, __func__);
}

/* The use is counted before it is recorded, so a free that races with this cannot recycle. */
static ALWAYS_INLINE pinpool_status record_use(struct lookup seen, gpu_stream stream,
                                               const char *call)
{
    pinpool_pool *pool = seen.block->pool;
    pinpool_status status = pool_check_owner(pool, call);
    if (UNLIKELY(status != PINPOOL_OK))
        return status;
    if (UNLIKELY(!block_change_if_live(seen.block, &seen.state, 1)))
        return pp_error_unknown_pointer(call, seen.base);
    return follow_use(pool, (struct user){.owner = seen.block}, stream, call);
}

static pinpool_status record(const void *ptr, gpu_stream stream)
{
    static const char call[] = "pinpool_record";
    struct lookup seen;
    if (UNLIKELY(!map_find_live(ptr, &seen)))
        return ptr ? pp_error_unknown_pointer(call, ptr) : PINPOOL_OK;
    return record_use(seen, stream, call);
}

/* One exchange turns the live bit into a use, so the block is pending before it is recorded. */
static pinpool_status record_and_free(void *ptr, gpu_stream stream)
{
    static const char call[] = "pinpool_free_async";
    struct lookup seen;
    if (UNLIKELY(!map_find_base(ptr, &seen)))
        return refuse_free(ptr, call);
    pinpool_pool *pool = seen.block->pool;
    pinpool_status status = pool_check_owner(pool, call);
    if (UNLIKELY(status != PINPOOL_OK))
        return status;
    if (UNLIKELY(!block_change_if_live(seen.block, &seen.state, 1 - BLOCK_LIVE)))
        return pp_error_unknown_pointer(call, seen.base);
    struct thread_cache *cache = cache_for_free(pool, seen.size);
    caches_count(&pool->caches, cache, counter_for(seen.state), seen.size);
    status = follow_use(pool, (struct user){seen.block, !(seen.state & BLOCK_USES)}, stream, call);
    announce(pool);
    (void)count_free(pool, cache, seen.size);
    return status;
}

pinpool_status pinpool_record(const void *ptr, struct CUstream_st *stream)
{
    return record(ptr, stream);
}

pinpool_status pinpool_record_per_thread(const void *ptr, struct CUstream_st *stream)
{
    return record(ptr, pp_gpu_per_thread_stream(stream));
}

pinpool_status pinpool_free_async(void *ptr, struct CUstream_st *stream)
{
    return record_and_free(ptr, stream);
}

pinpool_status pinpool_free_async_per_thread(void *ptr, struct CUstream_st *stream)
{
    return record_and_free(ptr, pp_gpu_per_thread_stream(stream));
}
