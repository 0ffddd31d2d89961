/* Staged copies. */
#include "native.h"

#include <pinpool/stage.h>

static PyObject *stage(PyObject *args, pinpool_status (*copy)(pinpool_pool *, void *, const void *,
                                                              size_t, struct CUstream_st *))
{
    struct handle *handle;
    void *target, *source, *stream;
    size_t size;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&", as_open_handle, &handle, as_address, &target,
                          as_address, &source, as_size, &size, as_address, &stream))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = copy(pool, target, source, size, stream));
    return result_of(status);
}

FUNCTION(upload)
{
    return stage(args, pinpool_upload);
}

FUNCTION(download)
{
    return stage(args, pinpool_download);
}

FUNCTION(upload_file)
{
    struct handle *handle;
    void *device, *stream;
    int file, direct;
    size_t offset, size;
    if (!PyArg_ParseTuple(args, "O&O&iO&O&pO&", as_open_handle, &handle, as_address, &device, &file,
                          as_size, &offset, as_size, &size, &direct, as_address, &stream))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    unsigned flags = direct ? PINPOOL_READ_DIRECT : 0;
    pinpool_status status;
    WAITING(handle,
            status = pinpool_upload_file(pool, device, file, offset, size, flags, stream, NULL));
    return result_of(status);
}

FUNCTION(push_device_of)
{
    void *device;
    pinpool_status status;
    if (!PyArg_ParseTuple(args, "O&", as_address, &device))
        return NULL;
    WAITING(NULL, status = pinpool_push_device_of(device));
    return result_of(status);
}

FUNCTION(pop_device)
{
    pinpool_status status;
    (void)args;
    WAITING(NULL, status = pinpool_pop_device());
    return result_of(status);
}

static PyObject *stage_batch(PyObject *args,
                             pinpool_status (*copy)(pinpool_pool *, const pinpool_copy *, size_t,
                                                    unsigned, struct CUstream_st *))
{
    struct handle *handle;
    struct packed copies;
    int is_async;
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&pO&", as_open_handle, &handle, as_packed, &copies, &is_async,
                          as_address, &stream))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = copy(pool, copies.items, copies.size / sizeof(pinpool_copy),
                                  is_async ? PINPOOL_COPY_ASYNC : 0, stream));
    return result_of(status);
}

FUNCTION(upload_batch)
{
    return stage_batch(args, pinpool_upload_batch);
}

FUNCTION(download_batch)
{
    return stage_batch(args, pinpool_download_batch);
}

FUNCTION(upload_file_batch)
{
    struct handle *handle;
    struct packed reads;
    int file;
    void *stream;
    if (!PyArg_ParseTuple(args, "O&iO&O&", as_open_handle, &handle, &file, as_packed, &reads,
                          as_address, &stream))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    pinpool_status status;
    WAITING(handle, status = pinpool_upload_file_batch(
                        pool, file, reads.items, reads.size / sizeof(pinpool_read), 0, stream));
    return result_of(status);
}

PyMethodDef stage_functions[] = {
    ENTRY(upload),         ENTRY(download),          ENTRY(upload_file),
    ENTRY(push_device_of), ENTRY(pop_device),        ENTRY(upload_batch),
    ENTRY(download_batch), ENTRY(upload_file_batch), {0},
};
