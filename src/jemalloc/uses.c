/*
 * Records and frees. A record counts a use in the object's word and takes a fence from the pool. A
 * free sets the word's freed bit, a reached fence lowers the count, and whoever leaves only that
 * bit gives the object to jemalloc. So a free takes no lock of ours, and makes no CUDA call.
 */
#include "internal.h"

#include <stdlib.h>

enum { MIN_USES_PER_POLL = 64, REMEMBERED_TIMELINES = 64 };

struct use {
    struct use *next;
    void *object;
    use_word *word;
    pinpool_fence fence;
};

typedef pinpool_status (*fence_recorder)(pinpool_pool *, struct CUstream_st *, pinpool_fence *);

static void release(pinpool_jemalloc *allocator, void *object, use_word *word)
{
    *word = 0;
    give_to_jemalloc(allocator, object);
}

static void end_use(pinpool_jemalloc *allocator, void *object, use_word *word, bool completed)
{
    if (!completed)
        *word |= OBJECT_HELD;
    if (--*word == OBJECT_FREED)
        release(allocator, object, word);
}

/* A fence behind one that is not reached needs no query. */
static pinpool_status query(pinpool_pool *pool, pinpool_fence fence, pinpool_fence *unreached)
{
    pinpool_fence *known = &unreached[fence.timeline % REMEMBERED_TIMELINES];
    if (known->position && known->timeline == fence.timeline && known->position <= fence.position)
        return PINPOOL_ERR_TIMEOUT;
    pinpool_status status = pinpool_fence_query(pool, fence);
    if (status == PINPOOL_ERR_TIMEOUT)
        *known = fence;
    return status;
}

/* Needs the poll lock. Puts the new uses behind the old ones, oldest first. */
static void adopt_new_uses(pinpool_jemalloc *allocator)
{
    struct use **tail = &allocator->old_uses;
    while (*tail)
        tail = &(*tail)->next;
    for (struct use *next = atomic_exchange(&allocator->new_uses, NULL); next;) {
        struct use *use = next;
        next = use->next;
        use->next = *tail;
        *tail = use;
    }
}

/* Needs the poll lock. The next poll is due when it has as many new uses to look at as old ones. */
static void poll_uses(pinpool_jemalloc *allocator)
{
    pinpool_fence unreached[REMEMBERED_TIMELINES] = {{0}};
    size_t ended = 0;
    size_t in_graphs = 0;
    allocator->large_bytes_since_poll = 0;
    adopt_new_uses(allocator);
    for (struct use **link = &allocator->old_uses; *link;) {
        struct use *use = *link;
        pinpool_status status = query(allocator->pool, use->fence, unreached);
        in_graphs += status == PINPOOL_ERR_BUSY;
        if (status == PINPOOL_ERR_TIMEOUT || status == PINPOOL_ERR_BUSY) {
            link = &use->next;
            continue;
        }
        *link = use->next;
        end_use(allocator, use->object, use->word, status == PINPOOL_OK);
        free(use);
        ended++;
    }
    allocator->graph_uses = in_graphs;
    size_t left = atomic_fetch_sub(&allocator->uses, ended) - ended;
    allocator->poll_at = 2 * left + MIN_USES_PER_POLL;
}

void ppj_retire(pinpool_jemalloc *allocator)
{
    pthread_mutex_lock(&allocator->poll_lock);
    poll_uses(allocator);
    pthread_mutex_unlock(&allocator->poll_lock);
}

static void add_use(pinpool_jemalloc *allocator, struct use *use)
{
    bool poll_due = ++allocator->uses >= allocator->poll_at;
    use->next = allocator->new_uses;
    while (!atomic_compare_exchange_weak(&allocator->new_uses, &use->next, use)) {
    }
    if (poll_due && pthread_mutex_trylock(&allocator->poll_lock) == 0) {
        poll_uses(allocator);
        pthread_mutex_unlock(&allocator->poll_lock);
    }
}

static pinpool_status unknown(const void *ptr, const char *call)
{
    if (!ptr)
        return PINPOOL_OK;
    return ppj_fail(PINPOOL_ERR_UNKNOWN_POINTER,
                    "%s: %p is not the first address of a live pinpool-jemalloc object", call, ptr);
}

static pinpool_status record(const void *ptr, struct CUstream_st *stream, fence_recorder recorder)
{
    struct block *block = (uintptr_t)ptr % OBJECT_ALIGNMENT ? NULL : block_of(ptr);
    if (!block)
        return unknown(ptr, "pinpool_jemalloc_record");
    if (is_inherited(block->allocator))
        return check_allocator(block->allocator, "pinpool_jemalloc_record");
    use_word *word = ppj_map_make_word(ptr);
    if (!word) {
        block->held = true;
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "out of host memory for bookkeeping");
    }
    if (*word & OBJECT_FREED)
        return unknown(ptr, "pinpool_jemalloc_record");
    ++*word;
    void *object = block->base + ((const char *)ptr - block->base);
    struct use *use = malloc(sizeof *use);
    pinpool_status status =
        use ? recorder(block->allocator->pool, stream, &use->fence)
            : ppj_fail(PINPOOL_ERR_NO_MEMORY, "out of host memory for bookkeeping");
    if (use && status == PINPOOL_OK) {
        use->object = object;
        use->word = word;
        add_use(block->allocator, use);
        return PINPOOL_OK;
    }
    free(use);
    end_use(block->allocator, object, word, false);
    return status;
}

pinpool_status pinpool_jemalloc_free(void *ptr)
{
    struct page *page = (uintptr_t)ptr % OBJECT_ALIGNMENT ? NULL : page_of(ptr);
    struct block *block = page ? page->block : NULL;
    if (!block)
        return unknown(ptr, __func__);
    if (block->held || is_inherited(block->allocator))
        return PINPOOL_OK;
    use_word *word = word_of(page, ptr);
    if (!word || *word == 0) {
        give_to_jemalloc(block->allocator, ptr);
        return PINPOOL_OK;
    }
    uint32_t before = atomic_fetch_or(word, OBJECT_FREED);
    if (before == 0)
        release(block->allocator, ptr, word);
    return before & OBJECT_FREED ? unknown(ptr, __func__) : PINPOOL_OK;
}

static pinpool_status free_after(void *ptr, pinpool_status recorded)
{
    if (recorded == PINPOOL_ERR_UNKNOWN_POINTER)
        return recorded;
    pinpool_status freed = pinpool_jemalloc_free(ptr);
    return recorded != PINPOOL_OK ? recorded : freed;
}

pinpool_status pinpool_jemalloc_record(const void *ptr, struct CUstream_st *stream)
{
    return record(ptr, stream, pinpool_fence_record);
}

pinpool_status pinpool_jemalloc_record_per_thread(const void *ptr, struct CUstream_st *stream)
{
    return record(ptr, stream, pinpool_fence_record_per_thread);
}

pinpool_status pinpool_jemalloc_free_async(void *ptr, struct CUstream_st *stream)
{
    return free_after(ptr, record(ptr, stream, pinpool_fence_record));
}

pinpool_status pinpool_jemalloc_free_async_per_thread(void *ptr, struct CUstream_st *stream)
{
    return free_after(ptr, record(ptr, stream, pinpool_fence_record_per_thread));
}
