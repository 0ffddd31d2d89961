/*
 * The lazy calls. A record on a capturing stream would tie the block to that graph, and miss the
 * work from before the capture, so such a free waits, with its block still live.
 */
#include "lazy/deferred.h"

#include "arena/address_map.h"
#include "base/cancel.h"
#include "binding/watched.h"
#include "pool/pool.h"

enum when { UNLESS_CAPTURING, IF_CAPTURING, ALWAYS };

/* A lazy block's mark holds its generation, the epoch in which it became lazy, and these flags. */
enum {
    LAZY = 1, /* so no pointer looks like a mark */
    RECORDS_AT_ONCE = 2,
    NAMED = 4, /* since the last wait */
    PUT_OFF = 8,
    FLAG_BITS = 4,
};

_Static_assert(EPOCH_BITS + FLAG_BITS == 32, "the generation has the mark's upper half");

static uint64_t generation_of(uint64_t word)
{
    return round_down(word, BLOCK_GENERATION_STEP);
}

/* 0 unless this allocation of the block is lazy. */
static uint32_t mark_of(const struct lookup *seen)
{
    uint64_t mark = seen->block->mark;
    return (mark & LAZY) && generation_of(mark) == generation_of(seen->state) ? (uint32_t)mark : 0;
}

static void make_lazy(const struct lookup *seen, uint32_t flags)
{
    uint32_t mark = mark_of(seen);
    mark = mark ? mark : pp_forks_epoch() << FLAG_BITS | LAZY;
    STORE_RELAXED(&seen->block->mark, generation_of(seen->state) | mark | flags); /* ours alone */
}

static pinpool_status free_after_children(const struct lookup *seen)
{
    uint32_t mark = mark_of(seen);
    if (mark) {
        pinpool_pool *pool = seen->block->pool;
        struct lifetime lifetime = {mark >> FLAG_BITS, pp_forks_epoch()};
        if (UNLIKELY(pp_forks_child_shares(lifetime)) &&
            pp_source_is_shared_with_children(&pool->backing.source)) {
            seen->block->lifetime = lifetime;
            seen->block->state |= BLOCK_INHERITED;
            pool->budget.withheld.has_grown = true; /* or will, once its uses are over */
        }
    }
    return pinpool_free(seen->base);
}

/* *capturing also covers a capture that began during the record, which may then be the graph's. */
static pinpool_status record_here(const void *block, gpu_stream stream, enum when when,
                                  bool *capturing)
{
    *capturing = pp_gpu_is_in_capture(stream);
    if (when != ALWAYS && *capturing != (when == IF_CAPTURING))
        return PINPOOL_OK;
    pinpool_status status = pinpool_record(block, stream);
    *capturing = *capturing || pp_gpu_is_in_capture(stream);
    return status;
}

/* Each context has a legacy stream, so with two on the named device either may be meant. */
static pinpool_status record_on(const void *block, pinpool_device_stream named, enum when when,
                                bool *capturing)
{
    struct gpu_device guard;
    bool has_another = false;
    *capturing = false;
    pinpool_status status = pp_gpu_load();
    if (status == PINPOOL_OK)
        status = pp_gpu_guard_context_of(named.stream, (int)named.device, &guard, &has_another);
    if (status == PINPOOL_ERR_NO_DEVICE || status == PINPOOL_ERR_FORKED)
        return PINPOOL_OK;
    if (status != PINPOOL_OK) {
        pp_pool_hold(block);
        return status;
    }
    status = record_here(block, named.stream, when, capturing);
    pp_gpu_end_guard(&guard);
    if (has_another && status == PINPOOL_OK && !*capturing)
        status = record_here(block, named.stream, when, capturing);
    return status;
}

/* Takes the entry over. A failed record has held the block, so the free is still right. */
static pinpool_status finish(struct deferred_streams *entry, const struct lookup *seen)
{
    pinpool_status first_failure = PINPOOL_OK;
    size_t left = 0;
    for (size_t i = 0; i < entry->count; i++) {
        bool capturing;
        pinpool_status status =
            record_on(entry->block, entry->streams[i], UNLESS_CAPTURING, &capturing);
        first_failure = first_failure == PINPOOL_OK ? status : first_failure;
        if (capturing)
            entry->streams[left++] = entry->streams[i];
    }
    entry->count = left;
    if (left > 0) {
        make_lazy(seen, PUT_OFF);
        pp_deferred_put_off(entry);
        return first_failure;
    }
    pinpool_status status = free_after_children(seen);
    pp_deferred_destroy(entry);
    return first_failure == PINPOOL_OK ? status : first_failure;
}

void pinpool_lazy_flush(void)
{
    for (struct deferred_streams *entry = pp_deferred_take_waiting(), *next; entry; entry = next) {
        DEFER_CANCELLATION();
        next = entry->next_waiting;
        /* If pinpool_free was given it meanwhile, the address may be another block's by now. */
        struct lookup seen;
        if (map_find_base(entry->block, &seen) && (mark_of(&seen) & PUT_OFF))
            (void)finish(entry, &seen);
        else
            pp_deferred_destroy(entry);
    }
}

static void mark_lazy(const void *ptr)
{
    struct lookup seen;
    if (map_find_base(ptr, &seen))
        make_lazy(&seen, 0);
}

pinpool_status pinpool_lazy_alloc(pinpool_pool *pool, size_t size, void **ptr)
{
    pinpool_lazy_flush();
    pinpool_status status = pinpool_alloc(pool, size, ptr);
    if (status == PINPOOL_OK)
        mark_lazy(*ptr);
    return status;
}

pinpool_status pinpool_lazy_alloc_batch(pinpool_pool *pool, const size_t *sizes, size_t count,
                                        void **ptrs)
{
    if (count > 0 && (!sizes || !ptrs))
        return FAIL(PINPOOL_ERR_INVALID, "%s: the sizes or the pointers are NULL", __func__);
    for (size_t i = 0; i < count; i++)
        ptrs[i] = NULL;
    pinpool_lazy_flush();
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        status = pp_pool_alloc_batch(pool, sizes, count, ptrs);
    for (size_t i = 0; i < count && status == PINPOOL_OK; i++)
        mark_lazy(ptrs[i]);
    return status;
}

pinpool_status pinpool_lazy_adopt(void *ptr, unsigned flags)
{
    if (flags & ~PINPOOL_LAZY_RECORD_AT_ONCE)
        return FAIL(PINPOOL_ERR_INVALID,
                    "%s: flags is %#x; it accepts 0 or PINPOOL_LAZY_RECORD_AT_ONCE", __func__,
                    flags);
    struct lookup seen;
    if (!map_find_base(ptr, &seen))
        return ptr ? pp_error_unknown_pointer(__func__, ptr) : PINPOOL_OK;
    pinpool_status status = pool_check_owner(seen.block->pool, __func__);
    if (status == PINPOOL_OK)
        make_lazy(&seen, flags ? RECORDS_AT_ONCE : 0);
    return status;
}

static pinpool_status check_stream(pinpool_device_stream named, const char *call)
{
    if (!pp_gpu_is_legacy_stream(named.stream) || (named.device >= 0 && named.device <= INT16_MAX))
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_INVALID, "%s: a legacy stream needs its device's number, not %lld",
                call, (long long)named.device);
}

pinpool_status pinpool_lazy_record(const void *ptr, pinpool_device_stream stream)
{
    struct lookup seen;
    pinpool_status status = check_stream(stream, __func__);
    if (status != PINPOOL_OK || !ptr)
        return status;
    if (!map_find_live(ptr, &seen))
        return pp_error_unknown_pointer(__func__, ptr);
    status = pool_check_owner(seen.block->pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    uint32_t mark = mark_of(&seen);
    if (mark & PUT_OFF)
        return pp_error_unknown_pointer(__func__, ptr);
    bool is_lazy =
        mark && !(mark & RECORDS_AT_ONCE) && stream.stream != pp_gpu_per_thread_stream(NULL);
    if (is_lazy && !pp_deferred_name(seen.base, stream)) {
        pp_pool_hold(ptr);
        return FAIL_NO_METADATA();
    }
    if (is_lazy)
        seen.block->mark |= NAMED;
    if (is_lazy && pp_gpu_is_legacy_stream(stream.stream)) /* which never captures */
        return PINPOOL_OK;
    DEFER_CANCELLATION();
    bool capturing;
    return record_on(ptr, stream, is_lazy ? IF_CAPTURING : ALWAYS, &capturing);
}

/* The names stay for the free, since one of them may have come before its work. */
static pinpool_status record_named(const struct lookup *seen)
{
    struct deferred_streams *named = pp_deferred_copy(seen->base);
    pinpool_status status = named ? PINPOOL_OK : FAIL_NO_METADATA();
    for (size_t i = 0; named && i < named->count && status == PINPOOL_OK; i++) {
        bool capturing;
        status = record_on(seen->base, named->streams[i], UNLESS_CAPTURING, &capturing);
        if (status == PINPOOL_OK && capturing)
            status = FAIL(PINPOOL_ERR_BUSY, "pinpool_lazy_wait: a stream that uses the block is "
                                            "capturing a graph, so it cannot be waited for");
    }
    pp_deferred_destroy(named);
    return status;
}

/* A use stands for the names meanwhile, so that another thread's wait or fork sees one of them. */
static pinpool_status turn_names_into_uses(struct lookup seen)
{
    if (!block_change_if_live(seen.block, &seen.state, 1))
        return pp_error_unknown_pointer("pinpool_lazy_wait", seen.base);
    DEFER_CANCELLATION();
    seen.block->mark &= ~(uint64_t)NAMED;
    pinpool_status status = record_named(&seen);
    if (status != PINPOOL_OK)
        seen.block->mark |= NAMED;
    pp_pool_end_use(seen.block->pool, seen.block, true);
    return status;
}

pinpool_status pinpool_lazy_wait(const void *ptr, int64_t timeout_ms)
{
    struct lookup seen;
    pinpool_status status = check_timeout(timeout_ms, __func__);
    if (status != PINPOOL_OK || !ptr)
        return status;
    if (!map_find_live(ptr, &seen))
        return pp_error_unknown_pointer(__func__, ptr);
    bool is_named = mark_of(&seen) & NAMED;
    if (!pool_is_inherited(seen.block->pool)) {
        status = is_named ? turn_names_into_uses(seen) : PINPOOL_OK;
        return status == PINPOOL_OK ? pinpool_wait(ptr, timeout_ms) : status;
    }
    if (is_named || (seen.state & (BLOCK_USES | BLOCK_HELD)))
        return FAIL(PINPOOL_ERR_FORKED, "a copy of this memory may have been running at the fork, "
                                        "and a child cannot follow it; wait before the fork");
    return PINPOOL_OK;
}

pinpool_status pinpool_lazy_synchronize(void)
{
    DEFER_CANCELLATION();
    pinpool_status status = pp_gpu_load();
    if (status != PINPOOL_OK)
        return status == PINPOOL_ERR_NO_DEVICE ? PINPOOL_OK : status;
    return pp_gpu_wait_for_all() == 0 ? PINPOOL_OK : PINPOOL_ERR_CUDA;
}

static pinpool_status check_streams(const pinpool_device_stream *more, size_t count,
                                    const char *call)
{
    pinpool_status status = PINPOOL_OK;
    if (!more && count > 0)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the streams are NULL", call);
    for (size_t i = 0; i < count && status == PINPOOL_OK; i++) {
        if (more[i].stream == pp_gpu_per_thread_stream(NULL))
            return FAIL(PINPOOL_ERR_INVALID,
                        "%s: another thread may finish the call's work, so record a per-thread "
                        "stream first",
                        call);
        status = check_stream(more[i], call);
    }
    return status;
}

pinpool_status pinpool_lazy_free(void *ptr, const pinpool_device_stream *more, size_t count)
{
    pinpool_status status = check_streams(more, count, __func__);
    if (status != PINPOOL_OK)
        return status;
    pinpool_lazy_flush();
    struct lookup seen;
    if (!map_find_base(ptr, &seen) || pool_is_inherited(seen.block->pool))
        return pinpool_free(ptr); /* which has the right answer for these */
    if (mark_of(&seen) & PUT_OFF)
        return pp_error_unknown_pointer(__func__, ptr);
    struct deferred_streams *entry = pp_deferred_take(ptr);
    if (count == 0 && !entry)
        return free_after_children(&seen);
    DEFER_CANCELLATION();
    entry = entry ? entry : pp_deferred_create(ptr);
    bool added = entry;
    for (size_t i = 0; i < count && added; i++)
        added = pp_deferred_add(entry, more[i]);
    if (added)
        return finish(entry, &seen);
    pp_deferred_destroy(entry);
    pp_pool_hold(ptr);
    (void)pinpool_free(ptr);
    return FAIL_NO_METADATA();
}

pinpool_status pinpool_lazy_watch(const pinpool_device_stream *streams, size_t count)
{
    pinpool_status status = check_streams(streams, count, __func__);
    return status == PINPOOL_OK && count > 0 ? pp_watched_add(streams, count) : status;
}

uint32_t pinpool_lazy_fork_epoch(void)
{
    return pp_forks_epoch();
}

int pinpool_lazy_child_runs(uint32_t since, uint32_t until)
{
    (void)pp_forks_poll();
    return pp_forks_child_shares((struct lifetime){since, until});
}

uint64_t pinpool_lazy_taken_from_children(void)
{
    return 0;
}
