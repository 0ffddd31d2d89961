/*
 * Pinning the program's own memory in place.
 *
 * A registration is a block that is never recycled: it stops being live only in an exchange that
 * finds no use left. Its descriptor lasts as long as the pool, as any block's does.
 */
#include "pool/pool.h"

#include "arena/address_map.h"
#include "base/cancel.h"
#include "base/mappings.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

struct registration {
    struct block block;
    struct gpu_device device; /* its context is NULL if nothing is pinned */
    struct registration *next_spare;
};

void pp_registrations_init(struct registrations *all)
{
    *all = (struct registrations){0};
    pp_lock_init(&all->lock, RANK_REGISTRATIONS);
}

void pp_registrations_destroy(struct registrations *all)
{
    for (struct registration *next; all->spares; all->spares = next) {
        next = all->spares->next_spare;
        free(all->spares);
    }
    pp_lock_destroy(&all->lock);
}

size_t pp_registrations_count(struct registrations *all)
{
    lock_acquire(&all->lock);
    size_t count = all->count;
    lock_release(&all->lock);
    return count;
}

static struct registration *take_descriptor(pinpool_pool *pool)
{
    struct registrations *all = &pool->registrations;
    lock_acquire(&all->lock);
    struct registration *taken = all->spares;
    if (taken)
        all->spares = taken->next_spare;
    else if ((taken = aligned_alloc(CACHE_LINE, sizeof *taken)))
        *taken = (struct registration){.block = {.pool = pool, .size_class = REGISTERED_CLASS}};
    all->count += taken != NULL;
    lock_release(&all->lock);
    return taken;
}

/* From here on another thread may destroy the pool. */
static void give_descriptor(struct registrations *all, struct registration *registration)
{
    lock_acquire(&all->lock);
    registration->next_spare = all->spares;
    all->spares = registration;
    all->count--;
    lock_release(&all->lock);
}

static char *first_page(const struct block *block)
{
    const pinpool_pool *pool = block->pool;
    return block_base(block) - (uintptr_t)block_base(block) % pool->host.page_size;
}

static size_t bytes_of_pages(const struct block *block)
{
    const pinpool_pool *pool = block->pool;
    return round_up((size_t)(block_base(block) - first_page(block)) + block->capacity,
                    pool->host.page_size);
}

/* A range's headroom changes by whole granules, so small registrations share one. */
static size_t budget_unit(const pinpool_pool *pool)
{
    return pool->backing.source.ops->maps_granules ? GRANULE_BYTES : PAGE_BYTES;
}

static void refund(pinpool_pool *pool, size_t bytes)
{
    struct registrations *all = &pool->registrations;
    lock_acquire(&all->lock);
    size_t whole = round_down(all->credit + bytes, budget_unit(pool));
    all->credit = all->credit + bytes - whole;
    lock_release(&all->lock);
    if (whole > 0) {
        pp_backing_disown(&pool->backing, whole);
        pp_queue_notify(&pool->budget.queue);
    }
}

/* The caller has set the request's first group, but for its size. */
static pinpool_status charge(pinpool_pool *pool, size_t bytes, struct request *request)
{
    struct registrations *all = &pool->registrations;
    lock_acquire(&all->lock);
    size_t from_credit = min_size(all->credit, bytes);
    all->credit -= from_credit;
    lock_release(&all->lock);
    size_t more = round_up(bytes - from_credit, budget_unit(pool));
    request->shape = shape_of_pages(more);
    request->resident += request->resident > 0 ? less(more, bytes) : 0; /* rounding takes none */
    pinpool_status status = more > 0 ? pp_request_run(request) : PINPOOL_OK;
    refund(pool, status == PINPOOL_OK ? from_credit + more - bytes : from_credit);
    return status;
}

static pinpool_status register_as_planned(struct registration *registration, struct pin_plan plan)
{
    struct block *block = &registration->block;
    if (plan.protection &&
        mprotect(first_page(block), bytes_of_pages(block), plan.protection | PROT_WRITE) != 0)
        return FAIL(PINPOOL_ERR_INVALID,
                    "the private memory at %p cannot be made writable for its pin (%s); map it "
                    "with MAP_SHARED",
                    (void *)block_base(block), ERROR_TEXT(errno));
    void *device_base = NULL;
    pinpool_status status = pp_gpu_register_foreign(
        &registration->device, block_base(block), block->capacity, plan.is_read_only, &device_base);
    block_place(block, block_base(block), device_base);
    if (plan.protection)
        (void)mprotect(first_page(block), bytes_of_pages(block), plan.protection);
    return status;
}

static pinpool_status pin(pinpool_pool *pool, struct registration *registration,
                          struct pin_plan plan)
{
    struct source *source = &pool->backing.source;
    if (source->kind == SOURCE_PAGEABLE)
        return PINPOOL_OK;
    pinpool_status status = PINPOOL_OK;
    if (!source->has_device) {
        backing_lock_for_growth(&pool->backing);
        status = pp_source_use_device(source);
        lock_release(&pool->backing.growth_lock);
    }
    if (status == PINPOOL_OK)
        status = pp_gpu_open_device(source->device.ordinal, &registration->device);
    if (status != PINPOOL_OK)
        return status;
    status = register_as_planned(registration, plan);
    if (status != PINPOOL_OK)
        pp_gpu_close_device(&registration->device);
    return status;
}

static pinpool_status charge_and_pin(pinpool_pool *pool, struct registration *registration,
                                     struct pin_plan plan)
{
    const struct backing *backing = &pool->backing;
    size_t bytes = bytes_of_pages(&registration->block);
    struct request request = {&pool->budget, REQUEST_REGISTRATION,
                              .timeout_ms = PINPOOL_WAIT_DEFAULT};
    if (!plan.copies_pages && backing->pinned_bytes + bytes + GRANULE_BYTES > backing->max_pinned)
        request.resident = pp_mappings_resident_bytes(first_page(&registration->block), bytes,
                                                      pool->host.page_size);
    pinpool_status status = charge(pool, bytes, &request);
    if (status == PINPOOL_OK && (status = pin(pool, registration, plan)) != PINPOOL_OK)
        refund(pool, bytes);
    pp_request_end_turn(&request);
    return status;
}

/* A block that is not pinned is ordinary memory, if the whole range lies in it. */
static bool meets_block(const char *address, const char *memory, size_t size)
{
    struct lookup seen = {0};
    return map_find_live(address, &seen) && seen.block->size_class != REGISTERED_CLASS &&
           (block_device_base(seen.block) || memory < seen.base ||
            memory + size > seen.base + seen.size);
}

static pinpool_status check_arguments(const char *memory, size_t size, unsigned flags)
{
    if (flags & ~PINPOOL_REGISTER_READ_ONLY)
        return FAIL(PINPOOL_ERR_INVALID,
                    "pinpool_register: flags is %#x; it accepts 0 or PINPOOL_REGISTER_READ_ONLY",
                    flags);
    if (!memory || size == 0 || size > UINTPTR_MAX - (uintptr_t)memory)
        return FAIL(PINPOOL_ERR_INVALID, "pinpool_register: %zu bytes at %p are no range of memory",
                    size, (const void *)memory);
    if (meets_block(memory, memory, size) || meets_block(memory + size - 1, memory, size))
        return FAIL(PINPOOL_ERR_INVALID, "the %zu bytes at %p overlap a pool's block", size,
                    (const void *)memory);
    return PINPOOL_OK;
}

pinpool_status pinpool_register(pinpool_pool *pool, void *memory, size_t size, unsigned flags)
{
    DEFER_CANCELLATION();
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        status = check_arguments(memory, size, flags);
    struct pin_plan plan;
    bool for_writing = !(flags & PINPOOL_REGISTER_READ_ONLY);
    if (status == PINPOOL_OK)
        status = pp_mappings_plan_pin(memory, size, for_writing, &plan);
    if (status == PINPOOL_OK && for_writing && pool->backing.source.kind != SOURCE_PAGEABLE)
        status = pp_mappings_check_forks(memory, size);
    if (status != PINPOOL_OK)
        return status;
    struct registration *registration = take_descriptor(pool);
    if (!registration)
        return FAIL_NO_METADATA();
    struct block *block = &registration->block;
    block_place(block, memory, NULL);
    block->capacity = size;
    status = pp_registry_add(block);
    if (status == PINPOOL_OK && (status = charge_and_pin(pool, registration, plan)) != PINPOOL_OK)
        pp_registry_remove(block);
    if (status == PINPOOL_OK)
        block_begin(block, size, BLOCK_LIVE);
    else
        give_descriptor(&pool->registrations, registration);
    return status;
}

/* A reset has ended its uses, and its pin. */
static bool is_lost(const struct registration *registration)
{
    const struct gpu_device *device = &registration->device;
    return device->context && pp_gpu_context_has_ended(device->context, device->context_id);
}

/* After OK the registration is not live, and is this thread's alone. */
static pinpool_status end_life(struct polling *polling, const struct lookup *seen)
{
    int64_t last_graph_wait = pp_clock_deadline(GRAPH_GRACE_MS);
    do {
        pp_tracker_poll(&polling->pool->tracker);
        uint64_t state = seen->block->state;
        if (!block_still_live(seen->state, state))
            return pp_error_unknown_pointer("pinpool_unregister", seen->base);
        if (!(state & BLOCK_USES) &&
            atomic_compare_exchange_strong(&seen->block->state, &state, state & ~BLOCK_BUSY)) {
            if ((state & BLOCK_HELD_BY_FAILURE) && pp_gpu_load() == PINPOOL_OK)
                pp_gpu_quiesce();
            return PINPOOL_OK;
        }
        if ((state & BLOCK_HELD_BY_GRAPH) && pp_clock_now() >= last_graph_wait)
            return FAIL(PINPOOL_ERR_BUSY, "a graph holds the registered memory; destroy the graph "
                                          "and its executables, and let their launches finish");
    } while (pp_polling_pause(polling) == PINPOOL_OK);
    return PINPOOL_ERR_CANCELLED;
}

pinpool_status pinpool_unregister(void *memory)
{
    struct lookup seen;
    if (!memory)
        return PINPOOL_OK;
    if (!pp_registry_find_live(memory, &seen) || seen.base != memory)
        return FAIL(PINPOOL_ERR_UNKNOWN_POINTER,
                    "pinpool_unregister: no registered memory begins at %p", memory);
    pinpool_pool *pool = seen.block->pool;
    if (pool_is_inherited(pool)) { /* the child's own pools may then have the range */
        if (block_change_if_live(seen.block, &seen.state, -BLOCK_LIVE))
            pp_registry_remove(seen.block);
        return PINPOOL_OK;
    }
    DEFER_CANCELLATION();
    struct registration *registration = CONTAINER_OF(seen.block, struct registration, block);
    struct polling polling = pp_polling_begin(pool, __func__, NO_DEADLINE);
    pinpool_status status = end_life(&polling, &seen);
    pp_polling_end(&polling);
    if (status != PINPOOL_OK)
        return status;
    if (registration->device.context && !is_lost(registration))
        status = pp_gpu_unregister(&registration->device, memory);
    if (status != PINPOOL_OK) {
        block_begin(seen.block, seen.size, BLOCK_LIVE);
        return status;
    }
    pp_gpu_close_device(&registration->device);
    pp_registry_remove(seen.block);
    refund(pool, bytes_of_pages(seen.block));
    give_descriptor(&pool->registrations, registration);
    return PINPOOL_OK;
}
