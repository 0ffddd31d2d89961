/* The calls on a pool. */
#include "native.h"

#include <pinpool/lazy.h>
#include <pinpool/report.h>

/* With a live block the destroy refuses at once, so there is nothing to wait for. */
static pinpool_status read_stats(void *pool, pinpool_stats *stats)
{
    pinpool_status status = pinpool_get_stats(pool, stats, sizeof *stats);
    return status == PINPOOL_OK && stats->live_blocks ? PINPOOL_ERR_BUSY : status;
}

static pinpool_status close_pool(void *pool, int64_t timeout_ms, bool *is_gone)
{
    pinpool_lazy_flush();
    pinpool_status status = await_pending(read_stats, pool, timeout_ms);
    if (status != PINPOOL_OK)
        return status;
    status = pinpool_destroy(pool);
    *is_gone = status != PINPOOL_ERR_BUSY && status != PINPOOL_ERR_FORKED;
    return status;
}

FUNCTION(open_pool)
{
    struct handle *handle;
    const char *options;
    int is_default;
    if (!PyArg_ParseTuple(args, "O&zp", as_handle, &handle, &options, &is_default))
        return NULL;
    pinpool_pool *pool;
    pinpool_status status;
    WAITING(NULL, status = (is_default ? pinpool_lazy_default : pinpool_create)(options, &pool));
    if (status == PINPOOL_OK) {
        handle->is_default = is_default;
        handle->resource = (struct resource){is_default ? NULL : pool, close_pool, 1000, NULL};
    }
    return result_of(status);
}

FUNCTION(alloc)
{
    struct handle *handle;
    PyObject *type;
    size_t size, alignment;
    long long timeout_ms;
    if (!PyArg_ParseTuple(args, "O&OO&O&L", as_open_handle, &handle, &type, as_size, &size, as_size,
                          &alignment, &timeout_ms))
        return NULL;
    struct block *block = new_block(type, handle);
    if (!block)
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = pinpool_alloc_ex(pool, size, alignment, timeout_ms, &block->address));
    block->size = block->address ? size : 0;
    block->is_lazy = type != block_type; /* the package's own blocks never reach the program */
    if (block->is_lazy)
        (void)pinpool_lazy_adopt(block->address, PINPOOL_LAZY_RECORD_AT_ONCE);
    return block_or_raise(block, status);
}

PyObject *stats_or_raise(const pinpool_stats *stats, pinpool_status status)
{
    if (status != PINPOOL_OK)
        return result_of(status);
    return PyBytes_FromStringAndSize((const char *)stats, sizeof *stats);
}

FUNCTION(pool_stats)
{
    struct handle *handle;
    if (!PyArg_ParseTuple(args, "O&", as_open_handle, &handle))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_stats stats;
    pinpool_status status;
    WAITING(handle, pinpool_lazy_flush(); status = pinpool_get_stats(pool, &stats, sizeof stats));
    return stats_or_raise(&stats, status);
}

FUNCTION(describe)
{
    struct handle *handle;
    if (!PyArg_ParseTuple(args, "O&", as_open_handle, &handle))
        return NULL;
    pinpool_description facts;
    pinpool_status status = pinpool_describe(pool_of(handle), &facts, sizeof facts);
    if (status != PINPOOL_OK)
        return result_of(status);
    return Py_BuildValue("szLKKKz", facts.source, facts.source_reason, (long long)facts.device,
                         (unsigned long long)facts.ram_bytes,
                         (unsigned long long)facts.cgroup_limit_bytes,
                         (unsigned long long)facts.ranks, facts.ranks_from);
}

FUNCTION(report)
{
    struct handle *handle;
    int as_json;
    if (!PyArg_ParseTuple(args, "O&p", as_open_handle, &handle, &as_json))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_report_format format = as_json ? PINPOOL_REPORT_JSON : PINPOOL_REPORT_TEXT;
    char *text;
    pinpool_status status;
    WAITING(handle, status = pinpool_report(pool, format, &text));
    PyObject *result = status == PINPOOL_OK ? PyUnicode_FromString(text) : result_of(status);
    free(text);
    return result;
}

static PyObject *call_plainly(PyObject *args, pinpool_status (*call)(pinpool_pool *))
{
    struct handle *handle;
    if (!PyArg_ParseTuple(args, "O&", as_open_handle, &handle))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = call(pool));
    return result_of(status);
}

struct progress {
    PyThreadState *state;
    PyObject *show;
};

static int show_progress(void *argument)
{
    const struct progress *progress = argument;
    PyEval_RestoreThread(progress->state);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(progress->show);
    Py_XDECREF(result);
    (void)PyEval_SaveThread();
    return !result;
}

FUNCTION(reserve)
{
    struct handle *handle;
    size_t size;
    struct progress progress;
    if (!PyArg_ParseTuple(args, "O&O&O", as_open_handle, &handle, as_size, &size, &progress.show))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    progress.state = begin_waiting(handle);
    if (progress.show != Py_None)
        pinpool_set_interrupt(show_progress, &progress);
    pinpool_status status = pinpool_reserve(pool, size);
    end_waiting(handle, progress.state);
    return result_of(status);
}

FUNCTION(trim)
{
    struct handle *handle;
    size_t size;
    if (!PyArg_ParseTuple(args, "O&O&", as_open_handle, &handle, as_size, &size))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = pinpool_trim(pool, size));
    return result_of(status);
}

/* They are packed as pinpool_device_stream. */
FUNCTION(watch_streams)
{
    struct packed streams;
    if (!PyArg_ParseTuple(args, "O&", as_packed, &streams))
        return NULL;
    return result_of(
        pinpool_lazy_watch(streams.items, streams.size / sizeof(pinpool_device_stream)));
}

FUNCTION(reset_peak)
{
    return call_plainly(args, pinpool_reset_peak);
}

FUNCTION(cancel_waits)
{
    return call_plainly(args, pinpool_cancel_waits);
}

/* Gives a list of blocks for storages. They are made before their memory. */
FUNCTION(alloc_batch)
{
    struct handle *handle;
    struct packed sizes;
    if (!PyArg_ParseTuple(args, "O&O&", as_open_handle, &handle, as_packed, &sizes))
        return NULL;
    const size_t *wanted = sizes.items;
    size_t count = sizes.size / sizeof *wanted;
    void **addresses = calloc(count + 1, sizeof *addresses);
    if (!addresses)
        return PyErr_NoMemory();
    PyObject *blocks = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; blocks && i < count; i++) {
        struct block *block = new_block(block_type, handle);
        if (!block || PyList_SetItem(blocks, (Py_ssize_t)i, &block->base) != 0)
            Py_CLEAR(blocks);
    }
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status = PINPOOL_OK;
    if (blocks)
        WAITING(handle, status = pinpool_lazy_alloc_batch(pool, wanted, count, addresses));
    for (size_t i = 0; blocks && i < count; i++) {
        struct block *block = (struct block *)PyList_GetItem(blocks, (Py_ssize_t)i);
        block->address = addresses[i];
        block->size = wanted[i];
        block->is_lazy = true;
    }
    free((void *)addresses);
    if (status == PINPOOL_OK)
        return blocks;
    (void)result_of(status);
    Py_DECREF(blocks);
    return NULL;
}

FUNCTION(record_fence)
{
    struct handle *handle;
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&", as_open_handle, &handle, as_address, &stream))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_fence fence;
    pinpool_status status;
    WAITING(handle, status = pinpool_fence_record(pool, stream, &fence));
    return status == PINPOOL_OK ? Py_BuildValue("KK", fence.timeline, fence.position)
                                : result_of(status);
}

/* True unless the stream is known to be on its way there. */
FUNCTION(fence_is_over)
{
    struct handle *handle;
    pinpool_fence fence;
    if (!PyArg_ParseTuple(args, "O&(KK)", as_open_handle, &handle, &fence.timeline,
                          &fence.position))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = pinpool_fence_query(pool, fence));
    return PyBool_FromLong(status != PINPOOL_ERR_TIMEOUT);
}

PyMethodDef pool_functions[] = {
    ENTRY(open_pool),     ENTRY(alloc),
    ENTRY(alloc_batch),   ENTRY(pool_stats),
    ENTRY(describe),      ENTRY(report),
    ENTRY(reserve),       ENTRY(trim),
    ENTRY(watch_streams), ENTRY(reset_peak),
    ENTRY(cancel_waits),  ENTRY(record_fence),
    ENTRY(fence_is_over), {0},
};
