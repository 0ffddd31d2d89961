/* Many blocks for one pin. One by one, a model's tensors would leave the end of each chunk empty.
 */
#include "pool/pool.h"

#include "arena/slab.h"
#include "base/cancel.h"
#include "budget/take.h"

/* Gives what the others need together, with a slab to spare for each class of small ones. */
static size_t take_what_is_free(pinpool_pool *pool, const size_t *sizes, size_t count, void **ptrs)
{
    DEFER_CANCELLATION();
    (void)pp_tracker_poll(&pool->tracker);
    pp_caches_gather(&pool->caches);
    size_t lacking = 0;
    bool lacks_class[SMALL_CLASSES] = {false};
    for (size_t i = 0; i < count; i++) {
        if (sizes[i] == 0)
            continue;
        if (sizes[i] > pool->backing.ceiling || lacking > pool->backing.ceiling)
            return SIZE_MAX;
        struct request request = {&pool->budget, REQUEST_BLOCK, shape_of(sizes[i], 0),
                                  .cache = caches_mine_or_new(&pool->caches)};
        unsigned size_class = request.shape.size_class;
        if (pp_take_cached(&request) == PINPOOL_OK) {
            ptrs[i] = block_base(request.block);
        } else if (size_class == LARGE_CLASS) {
            lacking += round_up(sizes[i], PAGE_BYTES);
        } else {
            lacking += size_of_class(size_class);
            lacking += lacks_class[size_class] ? 0 : pp_slab_bytes(size_class);
            lacks_class[size_class] = true;
        }
    }
    return lacking;
}

/* One block that is freed at once leaves the room. If there is none so large, they go one by one.
 */
static pinpool_status make_room(pinpool_pool *pool, size_t bytes)
{
    if (bytes > pool->backing.ceiling)
        return FAIL(PINPOOL_ERR_BUDGET,
                    backing_may_overdraw(&pool->backing)
                        ? "the blocks together exceed the host's %s"
                        : "the blocks together exceed max_pinned=%s; raise that",
                    BYTES(pool->backing.ceiling));
    void *whole;
    pinpool_status status = pinpool_alloc(pool, bytes, &whole);
    (void)pinpool_free(whole);
    return status == PINPOOL_ERR_BUDGET || status == PINPOOL_ERR_NO_MEMORY ? PINPOOL_OK : status;
}

/* The debug mode would keep the freed block in its quarantine. */
pinpool_status pp_pool_alloc_batch(pinpool_pool *pool, const size_t *sizes, size_t count,
                                   void **ptrs)
{
    pinpool_status status = PINPOOL_OK;
    if (count > 1 && !pool->settings.debug)
        status = make_room(pool, take_what_is_free(pool, sizes, count, ptrs));
    for (size_t i = 0; i < count && status == PINPOOL_OK; i++)
        status = ptrs[i] ? PINPOOL_OK : pinpool_alloc(pool, sizes[i], &ptrs[i]);
    for (size_t i = 0; i < count && status != PINPOOL_OK; i++) {
        (void)pinpool_free(ptrs[i]);
        ptrs[i] = NULL;
    }
    return status;
}
