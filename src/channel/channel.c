/* The consumer's calls on a channel that exists. */
#include "channel/channel.h"

#include "arena/address_map.h"
#include "base/cancel.h"

const char *pinpool_channel_address(const pinpool_channel *channel)
{
    return channel ? channel->address : NULL;
}

pinpool_status pinpool_channel_claim(pinpool_channel *channel, pinpool_token token, void **ptr,
                                     size_t *size)
{
    if (!ptr)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place for the pointer is NULL", __func__);
    *ptr = NULL;
    pinpool_status status = channel_check(channel, __func__);
    if (status != PINPOOL_OK)
        return status;
    lock_acquire(&channel->lock);
    struct lease *lease = pp_leases_redeem(&channel->leases, token);
    if (size)
        *size = lease ? lease->size : 0;
    if (lease) {
        *ptr = lease->block;
        pp_leases_forget(&channel->leases, lease);
    }
    lock_release(&channel->lock);
    if (*ptr)
        return PINPOOL_OK;
    return FAIL(
        PINPOOL_ERR_INVALID,
        "%s: the token was claimed or discarded already, or is another channel's, or garbled",
        __func__);
}

pinpool_status pinpool_channel_discard(pinpool_channel *channel, int64_t pid)
{
    pinpool_status status = channel_check(channel, __func__);
    if (status != PINPOOL_OK)
        return status;
    if (pid < 0)
        return FAIL(PINPOOL_ERR_INVALID, "%s: pass a process's id, or 0 for all", __func__);
    lock_acquire(&channel->lock);
    pp_leases_drop_published(&channel->leases, pid);
    lock_release(&channel->lock);
    return PINPOOL_OK;
}

pinpool_status pinpool_channel_pin(pinpool_channel *channel, void **ptr)
{
    pinpool_status status = channel_check(channel, __func__);
    if (status != PINPOOL_OK)
        return status;
    if (!ptr)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place of the pointer is NULL", __func__);
    struct lookup seen;
    const pinpool_pool *pool = map_find_base(*ptr, &seen) ? seen.block->pool : NULL;
    if (!pool || pool->backing.source.shared_file != &channel->memory)
        return FAIL(PINPOOL_ERR_UNKNOWN_POINTER, "%s: %p is not a claimed block of this channel",
                    __func__, *ptr);
    status = channel_check_pins(channel);
    if (status != PINPOOL_OK || pool->backing.source.kind != SOURCE_PAGEABLE)
        return status;
    DEFER_CANCELLATION();
    lock_acquire(&channel->lock);
    status = pp_elastic_pin(&channel->elastic, ptr, seen.size);
    lock_release(&channel->lock);
    return status;
}

pinpool_status pinpool_channel_trim(pinpool_channel *channel, size_t keep_bytes)
{
    pinpool_status status = channel_check(channel, __func__);
    if (status != PINPOOL_OK || !channel_is_elastic(channel))
        return status;
    DEFER_CANCELLATION();
    lock_acquire(&channel->lock);
    status = pp_elastic_trim(&channel->elastic, keep_bytes);
    lock_release(&channel->lock);
    return status;
}

/* The blocks and the free memory are both pools'. What is about pinning is the pinned pool's. */
static pinpool_status read_elastic_stats(struct elastic *elastic, pinpool_stats *stats)
{
    pinpool_stats plain;
    pinpool_status status = pinpool_get_stats(elastic->plain.pool, &plain, sizeof plain);
    *stats = (pinpool_stats){0};
    if (status == PINPOOL_OK && elastic->pinned.pool)
        status = pinpool_get_stats(elastic->pinned.pool, stats, sizeof *stats);
    if (status != PINPOOL_OK)
        return status;
    stats->live_bytes += plain.live_bytes;
    stats->pending_bytes += plain.pending_bytes;
    stats->held_bytes += plain.held_bytes;
    stats->cached_bytes += plain.cached_bytes;
    stats->largest_free_bytes = max_size(stats->largest_free_bytes, plain.largest_free_bytes);
    stats->metadata_bytes += plain.metadata_bytes;
    stats->live_blocks += plain.live_blocks;
    stats->total_blocks += plain.total_blocks;
    stats->writes_after_free += plain.writes_after_free;
    return PINPOOL_OK;
}

pinpool_status pinpool_channel_get_stats(pinpool_channel *channel, pinpool_stats *stats,
                                         size_t stats_size)
{
    pinpool_status status = channel_check(channel, __func__);
    if (status == PINPOOL_OK)
        status = check_struct(stats, stats_size, __func__);
    if (status != PINPOOL_OK)
        return status;
    pinpool_stats now;
    lock_acquire(&channel->lock);
    status = channel_is_elastic(channel) ? read_elastic_stats(&channel->elastic, &now)
                                         : pinpool_get_stats(channel->blocks, &now, sizeof now);
    lock_release(&channel->lock);
    if (status == PINPOOL_OK)
        copy_struct(stats, stats_size, &now, sizeof now);
    return status;
}
