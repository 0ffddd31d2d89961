/* The calls on a channel. A producer's never wait, and take turns by keeping the GIL. */
#include "native.h"

#include <pinpool/channel.h>
#include <pinpool/lazy.h>

static pinpool_status read_stats(void *channel, pinpool_stats *stats)
{
    return pinpool_channel_get_stats(channel, stats, sizeof *stats);
}

static pinpool_status close_channel(void *channel, int64_t timeout_ms, bool *is_gone)
{
    pinpool_lazy_flush();
    pinpool_status status = await_pending(read_stats, channel, timeout_ms);
    if (status != PINPOOL_OK)
        return status;
    status = pinpool_channel_destroy(channel);
    *is_gone = status != PINPOOL_ERR_BUSY && status != PINPOOL_ERR_FORKED;
    return status;
}

static pinpool_status close_producer(void *producer, int64_t timeout_ms, bool *is_gone)
{
    (void)timeout_ms;
    *is_gone = true;
    return pinpool_producer_close(producer);
}

/* Gives its address. */
FUNCTION(open_channel)
{
    struct handle *handle, *pool_handle;
    size_t size;
    if (!PyArg_ParseTuple(args, "O&O&O&", as_handle, &handle, as_open_handle, &pool_handle, as_size,
                          &size))
        return NULL;
    pinpool_pool *pool = pool_of(pool_handle);
    pinpool_channel *channel;
    pinpool_status status;
    WAITING(pool_handle, status = pinpool_channel_create_elastic(pool, size, &channel));
    if (status != PINPOOL_OK)
        return result_of(status);
    handle->resource =
        (struct resource){channel, close_channel, 1000, Py_NewRef(&pool_handle->base)};
    return PyBytes_FromString(pinpool_channel_address(channel));
}

FUNCTION(claim)
{
    struct handle *handle;
    pinpool_token token;
    if (!PyArg_ParseTuple(args, "O&(KK)", as_open_handle, &handle, &token.words[0],
                          &token.words[1]))
        return NULL;
    struct block *block = new_block(block_type, handle);
    if (!block)
        return NULL;
    pinpool_channel *channel = handle->resource.pointer;
    pinpool_status status;
    WAITING(handle, status = pinpool_channel_claim(channel, token, &block->address, &block->size));
    return block_or_raise(block, status);
}

FUNCTION(is_pinned)
{
    struct block *block;
    if (!PyArg_ParseTuple(args, "O!", block_type, &block))
        return NULL;
    pinpool_block found;
    pinpool_status status = pinpool_lookup(block->address, &found, sizeof found);
    return status == PINPOOL_OK ? PyBool_FromLong(found.device_ptr != NULL) : result_of(status);
}

/* Gives whether the block has moved. Nothing may be looking at its bytes. */
FUNCTION(pin)
{
    struct handle *handle;
    struct block *block;
    if (!PyArg_ParseTuple(args, "O&O!", as_open_handle, &handle, block_type, &block))
        return NULL;
    pinpool_channel *channel = handle->resource.pointer;
    const void *before = block->address;
    pinpool_status status;
    WAITING(handle, status = pinpool_channel_pin(channel, &block->address));
    return status == PINPOOL_OK ? PyBool_FromLong(block->address != before) : result_of(status);
}

FUNCTION(trim_channel)
{
    struct handle *handle;
    size_t keep;
    if (!PyArg_ParseTuple(args, "O&O&", as_open_handle, &handle, as_size, &keep))
        return NULL;
    pinpool_channel *channel = handle->resource.pointer;
    pinpool_status status;
    WAITING(handle, status = pinpool_channel_trim(channel, keep));
    return result_of(status);
}

/* With None, the frees no longer trim. */
FUNCTION(trim_at_each_free)
{
    struct handle *handle;
    PyObject *keep;
    if (!PyArg_ParseTuple(args, "O&O", as_open_handle, &handle, &keep) ||
        (keep != Py_None && !as_size(keep, &handle->keep_bytes)))
        return NULL;
    handle->trims_at_each_free = keep != Py_None;
    return Py_NewRef(Py_None);
}

FUNCTION(discard)
{
    struct handle *handle;
    long long pid;
    if (!PyArg_ParseTuple(args, "O&L", as_open_handle, &handle, &pid))
        return NULL;
    pinpool_channel *channel = handle->resource.pointer;
    pinpool_status status;
    WAITING(handle, status = pinpool_channel_discard(channel, pid));
    return result_of(status);
}

FUNCTION(channel_stats)
{
    struct handle *handle;
    if (!PyArg_ParseTuple(args, "O&", as_open_handle, &handle))
        return NULL;
    pinpool_channel *channel = handle->resource.pointer;
    pinpool_stats stats;
    pinpool_status status;
    WAITING(handle, status = pinpool_channel_get_stats(channel, &stats, sizeof stats));
    return stats_or_raise(&stats, status);
}

FUNCTION(open_producer)
{
    struct handle *handle;
    const char *address;
    if (!PyArg_ParseTuple(args, "O&y", as_handle, &handle, &address))
        return NULL;
    pinpool_producer *producer;
    pinpool_status status = pinpool_producer_connect(address, &producer);
    handle->resource = (struct resource){producer, close_producer, 0, NULL};
    return result_of(status);
}

FUNCTION(take)
{
    struct handle *handle;
    size_t size;
    int may_pin;
    PyObject *dropped;
    if (!PyArg_ParseTuple(args, "O&O&pO!", as_open_handle, &handle, as_size, &size, &may_pin,
                          &PySet_Type, &dropped))
        return NULL;
    struct block *block = new_block(block_type, handle);
    if (!block)
        return NULL;
    block->size = size;
    block->dropped = Py_NewRef(dropped);
    pinpool_producer *producer = handle->resource.pointer;
    return block_or_raise(
        block, may_pin ? pinpool_producer_alloc(producer, size, 0, &block->address)
                       : pinpool_producer_alloc_unpinned(producer, size, &block->address));
}

FUNCTION(publish)
{
    struct handle *handle;
    void *address;
    if (!PyArg_ParseTuple(args, "O&O&", as_open_handle, &handle, as_address, &address))
        return NULL;
    pinpool_token token;
    pinpool_status status = pinpool_producer_publish(handle->resource.pointer, address, &token);
    return status == PINPOOL_OK ? Py_BuildValue("KK", token.words[0], token.words[1])
                                : result_of(status);
}

FUNCTION(give_back)
{
    struct handle *handle;
    void *address;
    if (!PyArg_ParseTuple(args, "O&O&", as_open_handle, &handle, as_address, &address))
        return NULL;
    return result_of(pinpool_producer_free(handle->resource.pointer, address));
}

PyMethodDef channel_functions[] = {
    ENTRY(open_channel),
    ENTRY(claim),
    ENTRY(is_pinned),
    ENTRY(pin),
    ENTRY(trim_channel),
    ENTRY(trim_at_each_free),
    ENTRY(discard),
    ENTRY(channel_stats),
    ENTRY(open_producer),
    ENTRY(take),
    ENTRY(publish),
    ENTRY(give_back),
    {0},
};
