/* Making and destroying a channel. */
#include "channel/broker.h"

#include "base/background.h"
#include "base/cancel.h"
#include "base/descriptor.h"
#include "base/thread.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/random.h>

static uint64_t random_word(void)
{
    uint64_t word;
    if (getrandom(&word, sizeof word, GRND_NONBLOCK) != sizeof word)
        word = hash_mix((uint64_t)pp_clock_now());
    return word;
}

static pinpool_status make_pool(pinpool_channel *channel, enum source_kind kind, size_t max_pinned,
                                pinpool_pool **pool)
{
    const pinpool_pool *parent = channel->parent;
    const struct source *source = &parent->backing.source;
    struct settings settings = parent->settings;
    settings.max_pinned = max_pinned;
    settings.may_overdraw = false;
    settings.reserve = channel->memory.fixed_size;
    settings.source = kind;
    settings.device = source->has_device ? source->device.ordinal : settings.device;
    settings.arenas = 1;
    settings.trace[0] = '\0'; /* the file is the parent's */
    settings.shared_file = &channel->memory;
    return pp_pool_create(&settings, &parent->host, pool);
}

static bool pins(const pinpool_pool *pool)
{
    return pool->backing.source.kind != SOURCE_PAGEABLE;
}

static pinpool_status make_fixed_pool(pinpool_channel *channel)
{
    pinpool_status status =
        make_pool(channel, pins(channel->parent) ? SOURCE_REGISTER : SOURCE_PAGEABLE,
                  channel->memory.fixed_size, &channel->blocks);
    if (status == PINPOOL_ERR_UNSUPPORTED)
        return FAIL(status, "pinpool_channel_create: a pinned channel needs cudaHostRegister on "
                            "every source, and this driver does not allow it; make the channel in "
                            "a pool with source=pageable, and send its blocks with pinpool_upload");
    return status;
}

/* The device is chosen now, because the broker's thread has no current one. */
static pinpool_status make_elastic_pools(pinpool_channel *channel, size_t max_pinned)
{
    struct elastic *elastic = &channel->elastic;
    const struct host_facts *host = &channel->parent->host;
    pinpool_status status = channel_check_pins(channel);
    if (status == PINPOOL_OK)
        status = make_pool(channel, SOURCE_REGISTER, max_pinned, &elastic->pinned.pool);
    if (status == PINPOOL_OK)
        status = pp_source_use_device(&elastic->pinned.pool->backing.source);
    if (status == PINPOOL_ERR_UNSUPPORTED)
        pp_elastic_refuse(elastic, status);
    else if (status != PINPOOL_OK)
        return status;
    status = make_pool(channel, SOURCE_PAGEABLE, min_size(host->ram, host->cgroup_limit),
                       &channel->blocks);
    elastic->plain.pool = channel->blocks;
    if (status == PINPOOL_OK)
        pp_elastic_begin(elastic);
    return status;
}

static pinpool_status start_broker(pinpool_channel *channel)
{
    (void)snprintf(channel->address, sizeof channel->address, "pinpool-%d-%016" PRIx64, getpid(),
                   random_word());
    if (!pp_broker_listen(channel) ||
        (channel->wakeup = above_standard_files(eventfd(0, EFD_CLOEXEC))) < 0)
        return FAIL(errno == ENOMEM ? PINPOOL_ERR_NO_MEMORY : PINPOOL_ERR_IO,
                    "cannot open a socket for a channel's producers: %s", ERROR_TEXT(errno));
    channel->watched = calloc(FIXED_WATCHES, sizeof *channel->watched);
    if (!channel->watched)
        return FAIL_NO_METADATA();
    if (pins(channel->blocks) || channel->elastic.pinned.pool) /* or CUDA may not have begun */
        pp_background_prepare();
    if (!pp_thread_start(&channel->broker, "pinpool-channel", pp_broker_run, channel))
        return FAIL(PINPOOL_ERR_NO_MEMORY, "cannot start a channel's thread; the process is short "
                                           "of memory, or at its limit of threads");
    return PINPOOL_OK;
}

/* The broker is not running. The whole charge ends, also for what the driver refuses to unpin. */
static pinpool_status unmake(pinpool_channel *channel)
{
    pinpool_pool *parent = channel->parent;
    pinpool_pool *pinned = channel->elastic.pinned.pool;
    bool borrows = channel->elastic.plain.pool;
    if (borrows)
        pp_elastic_end(&channel->elastic);
    size_t charge = pinned ? pinned->backing.pinned_bytes : channel->memory.fixed_size;
    pp_socket_close(&channel->listener);
    pp_leases_destroy(&channel->leases);
    pinpool_status status = channel->blocks ? pp_pool_destroy(channel->blocks) : PINPOOL_OK;
    pinpool_status unpinned = pinned ? pp_pool_destroy(pinned) : PINPOOL_OK;
    if (channel->wakeup >= 0)
        close(channel->wakeup);
    pp_shared_file_close(&channel->memory);
    if (charge > 0)
        pp_backing_disown(&parent->backing, charge);
    if (borrows)
        pp_borrowers_forget(&parent->budget.borrowers);
    pp_lock_destroy(&channel->lock);
    free(channel->watched);
    free(channel);
    return unpinned == PINPOOL_OK ? status : unpinned;
}

/* fixed_size has been charged to the pool. It is 0 for an elastic channel. */
static pinpool_status make(pinpool_pool *pool, size_t fixed_size, size_t max_pinned,
                           pinpool_channel **result)
{
    pinpool_channel *channel = malloc(sizeof *channel);
    if (!channel) {
        if (fixed_size)
            pp_backing_disown(&pool->backing, fixed_size);
        return FAIL_NO_METADATA();
    }
    *channel = (pinpool_channel){.parent = pool,
                                 .elastic = {.parent = pool, .lock = &channel->lock},
                                 .wakeup = -1,
                                 .listener.file = -1};
    pp_lock_init(&channel->lock, RANK_CHANNEL);
    pp_leases_init(&channel->leases, random_word());
    list_init(&channel->connections);
    pinpool_status status = pp_shared_file_open(&channel->memory, fixed_size);
    if (status == PINPOOL_OK)
        status = fixed_size ? make_fixed_pool(channel) : make_elastic_pools(channel, max_pinned);
    if (status == PINPOOL_OK)
        status = start_broker(channel);
    if (status == PINPOOL_OK)
        *result = channel;
    else
        (void)unmake(channel);
    return status;
}

pinpool_status pinpool_channel_create(pinpool_pool *pool, size_t size, pinpool_channel **channel)
{
    if (!channel || size == 0)
        return FAIL(PINPOOL_ERR_INVALID, "%s: pass a size above 0, and a place for the channel",
                    __func__);
    *channel = NULL;
    DEFER_CANCELLATION();
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        status = pp_backing_check_size(&pool->backing, size);
    size = round_up(size, GRANULE_BYTES);
    if (status != PINPOOL_OK)
        return status;
    struct request request = {&pool->budget, REQUEST_CHANNEL, shape_of_pages(size),
                              .timeout_ms = PINPOOL_WAIT_DEFAULT};
    status = pp_request_run(&request);
    if (status == PINPOOL_OK)
        status = make(pool, size, size, channel);
    pp_request_end_turn(&request);
    return status;
}

pinpool_status pinpool_channel_create_elastic(pinpool_pool *pool, size_t max_pinned,
                                              pinpool_channel **channel)
{
    if (!channel)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place for the channel is NULL", __func__);
    *channel = NULL;
    DEFER_CANCELLATION();
    pinpool_status status = pool_check(pool, __func__);
    if (status == PINPOOL_OK)
        status = pp_backing_check_size(&pool->backing, max_pinned);
    if (status != PINPOOL_OK)
        return status;
    return make(pool, 0, max_pinned ? round_up(max_pinned, GRANULE_BYTES) : pool->backing.ceiling,
                channel);
}

/* Needs the lock. */
static pinpool_status check_destroyable(pinpool_channel *channel, pinpool_pool *pool)
{
    size_t leased = pp_leases_count_in(&channel->leases, pool);
    return pool ? pp_pool_check_destroyable(pool, leased, channel->waiting) : PINPOOL_OK;
}

pinpool_status pinpool_channel_destroy(pinpool_channel *channel)
{
    pinpool_status status = channel ? channel_check(channel, __func__) : PINPOOL_OK;
    if (status != PINPOOL_OK || !channel)
        return status;
    DEFER_CANCELLATION();
    lock_acquire(&channel->lock);
    status = check_destroyable(channel, channel->blocks);
    if (status == PINPOOL_OK)
        status = check_destroyable(channel, channel->elastic.pinned.pool);
    channel->stopping = status == PINPOOL_OK;
    lock_release(&channel->lock);
    if (status != PINPOOL_OK)
        return status;
    (void)eventfd_write(channel->wakeup, 1);
    pthread_join(channel->broker, NULL);
    return unmake(channel);
}
