/*
 * The extent hooks: one block of the pool for each extent that jemalloc asks for.
 *
 * jemalloc may split a block and merge within it, and gives it back in pieces. The last piece frees
 * the block. There are no purge or decommit hooks: the default ones would madvise pinned pages
 * away, and the CPU and the GPU would then see different memory.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

_Thread_local struct hook_call ppj_hook_call;

static pinpool_status take_block(pinpool_jemalloc *allocator, unsigned arena, size_t size,
                                 size_t alignment, void **base)
{
    struct hook_call *call = &ppj_hook_call;
    pinpool_status status = PINPOOL_OK;
    if (call->offered && call->size == size && call->alignment == alignment) {
        *base = call->offered;
        call->offered = NULL;
    } else {
        call->size = size;
        call->alignment = alignment;
        /* Timeout 0: a hook must not wait for a free, which might need jemalloc to go on. */
        status = call->refuse ? PINPOOL_ERR_TIMEOUT
                              : pinpool_alloc_ex(allocator->pool, size, alignment, 0, base);
    }
    if (status != PINPOOL_OK)
        return status;
    struct block *block = malloc(sizeof *block);
    if (block)
        *block =
            (struct block){.allocator = allocator, .arena = arena, .base = *base, .size = size};
    if (!block || !ppj_map_add(block, *base, size)) {
        free(block);
        (void)pinpool_free(*base);
        return ppj_fail(PINPOOL_ERR_NO_MEMORY, "out of host memory for bookkeeping");
    }
    allocator->blocks++;
    return PINPOOL_OK;
}

/*
 * jemalloc first asks for an ever larger uncommitted range to grow into, under a lock. Refused, it
 * asks again for exactly what it needs, committed and with no lock held.
 */
static void *allocate(extent_hooks_t *hooks, void *wanted_address, size_t size, size_t alignment,
                      bool *zero, bool *commit, unsigned arena)
{
    if (wanted_address || !*commit)
        return NULL;
    pinpool_jemalloc *allocator = (pinpool_jemalloc *)hooks;
    void *base;
    struct block *block = ppj_pieces_take(allocator, arena, size, alignment, &base);
    if (block) {
        (void)ppj_map_add(block, base, size);
    } else {
        ppj_hook_call.status = take_block(allocator, arena, size, alignment, &base);
        if (ppj_hook_call.status != PINPOOL_OK)
            return NULL;
    }
    return *zero ? memset(base, 0, size) : base;
}

static void take_back(extent_hooks_t *hooks, void *address, size_t size, bool committed,
                      unsigned arena)
{
    (void)committed;
    (void)arena;
    struct block *block = block_of(address);
    ppj_map_remove(address, size);
    if (!ppj_pieces_put(block, address, size))
        return;
    (void)pinpool_free(block->base);
    free(block);
    ((pinpool_jemalloc *)hooks)->blocks--;
}

/* In these hooks, false means "done". */
static bool deallocate(extent_hooks_t *hooks, void *address, size_t size, bool committed,
                       unsigned arena)
{
    take_back(hooks, address, size, committed, arena);
    return false;
}

static bool split(extent_hooks_t *hooks, void *address, size_t size, size_t lower_size,
                  size_t upper_size, bool committed, unsigned arena)
{
    (void)hooks, (void)address, (void)size, (void)lower_size, (void)upper_size;
    (void)committed, (void)arena;
    return false;
}

static bool merge(extent_hooks_t *hooks, void *lower, size_t lower_size, void *upper,
                  size_t upper_size, bool committed, unsigned arena)
{
    (void)hooks, (void)lower_size, (void)upper_size, (void)committed, (void)arena;
    return block_of(lower) != block_of(upper);
}

const extent_hooks_t ppj_hooks = {
    .alloc = allocate,
    .dalloc = deallocate,
    .destroy = take_back,
    .split = split,
    .merge = merge,
};
