/* Blocks, and the calls on addresses. */
#include "native.h"

#include <pinpool/channel.h>
#include <pinpool/lazy.h>
#include <pinpool/stage.h>

/*
 * The stable ABI lists the buffer protocol from 3.11 on. Python 3.10 has the same struct and slots,
 * unlisted, so this uses those and none of the protocol's functions.
 */
#ifndef Py_bf_getbuffer
#define Py_bf_getbuffer 1
#define Py_bf_releasebuffer 2
#endif
enum { WANTS_FORMAT = 0x4, WANTS_SHAPE = 0x8, WANTS_STRIDES = 0x18 };
struct buffer_view {
    void *address;
    PyObject *exporter;
    Py_ssize_t size;
    Py_ssize_t item_size;
    int is_read_only;
    int dimensions;
    const char *format;
    Py_ssize_t *shape;
    Py_ssize_t *strides;
    Py_ssize_t *suboffsets;
    void *internal;
};
typedef int (*get_buffer)(PyObject *exporter, struct buffer_view *view, int flags);
typedef void (*release_buffer)(PyObject *exporter, struct buffer_view *view);

/* Below this, a batch may still be in the CPU's cache when it is read. */
#define MIN_UNCACHED_BATCH ((size_t)4 << 20)
#define MIN_LONG_COPY ((size_t)8 << 20) /* about a millisecond */

struct block *new_block(PyObject *type, struct handle *owner)
{
    if (!PyType_Check(type) ||
        !PyType_IsSubtype((PyTypeObject *)type, (PyTypeObject *)block_type)) {
        PyErr_SetString(PyExc_TypeError, "not a kind of block");
        return NULL;
    }
    struct block *block = (struct block *)PyType_GenericAlloc((PyTypeObject *)type, 0);
    if (block)
        block->owner = (struct handle *)Py_NewRef(&owner->base);
    return block;
}

PyObject *block_or_raise(struct block *block, pinpool_status status)
{
    if (status == PINPOOL_OK)
        return &block->base;
    (void)result_of(status);
    Py_DECREF(&block->base);
    return NULL;
}

/* If the set cannot take it, the block leaks, which is safe. */
static void note_drop(const struct block *block)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *address = PyLong_FromVoidPtr(block->address);
    if (address)
        (void)PySet_Add(block->dropped, address);
    Py_XDECREF(address);
    PyErr_Restore(type, value, traceback);
}

/* A record may stall behind a host function that needs the GIL. A failure holds the block. */
static void free_lazily(const struct block *block)
{
    const struct handle *owner = block->owner;
    bool trims = owner->trims_at_each_free;
    size_t keep_bytes = owner->keep_bytes;
    void *channel = owner->resource.pointer;
    PyThreadState *state = PyEval_SaveThread();
    (void)pinpool_lazy_free(block->address, NULL, 0);
    if (trims)
        (void)pinpool_channel_trim(channel, keep_bytes);
    PyEval_RestoreThread(state);
}

/* Runs no Python code, so Ctrl-C cannot come between. At exit a named stream may be gone. */
static void destroy(PyObject *object)
{
    struct block *block = (struct block *)object;
    PyTypeObject *type = Py_TYPE(object);
    if (block->dropped && block->address)
        note_drop(block);
    else if (!block->is_lazy)
        (void)pinpool_free(block->address);
    else if (Py_IsInitialized())
        free_lazily(block);
    Py_XDECREF(block->dropped);
    Py_DECREF(&block->owner->base);
    (__extension__(freefunc) PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static int export(PyObject *object, struct buffer_view *view, int flags)
{
    static char nothing;
    const struct block *block = (struct block *)object;
    *view = (struct buffer_view){
        .address = block->address ? block->address : &nothing,
        .exporter = Py_NewRef(object),
        .size = (Py_ssize_t)block->size,
        .item_size = 1,
        .dimensions = 1,
        .format = flags & WANTS_FORMAT ? "B" : NULL,
        .shape = flags & WANTS_SHAPE ? &view->size : NULL,
        .strides = (flags & WANTS_STRIDES) == WANTS_STRIDES ? &view->item_size : NULL,
    };
    return 0;
}

static Py_ssize_t length(PyObject *object)
{
    return (Py_ssize_t)((struct block *)object)->size;
}

static PyObject *get_address(PyObject *object, void *unused)
{
    (void)unused;
    return PyLong_FromVoidPtr(((struct block *)object)->address);
}

static PyGetSetDef properties[] = {
    {"address", get_address, NULL, "The address of the first byte.", NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, __extension__(void *) destroy},
    {Py_bf_getbuffer, __extension__(void *) export},
    {Py_mp_length, __extension__(void *) length},
    {Py_tp_getset, properties},
    {0},
};

PyType_Spec block_spec = {
    .name = "pinpool._native.Block",
    .basicsize = sizeof(struct block),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};

/* Of the first element, whatever the layout. */
FUNCTION(address_of)
{
    PyObject *object;
    PyObject *memory =
        PyArg_ParseTuple(args, "O", &object) ? PyMemoryView_FromObject(object) : NULL;
    if (!memory)
        return NULL;
    PyTypeObject *type = Py_TYPE(memory);
    struct buffer_view view;
    PyObject *address = NULL;
    if ((__extension__(get_buffer) PyType_GetSlot(type, Py_bf_getbuffer))(memory, &view,
                                                                          WANTS_STRIDES) == 0) {
        address = PyLong_FromVoidPtr(view.address);
        (__extension__(release_buffer) PyType_GetSlot(type, Py_bf_releasebuffer))(memory, &view);
        Py_DECREF(view.exporter);
    }
    Py_DECREF(memory);
    return address;
}

FUNCTION(record)
{
    void *address, *stream;
    pinpool_status status;
    if (!PyArg_ParseTuple(args, "O&O&", as_address, &address, as_address, &stream))
        return NULL;
    WAITING(NULL, status = pinpool_record(address, stream));
    return result_of(status);
}

FUNCTION(wait_for_uses)
{
    void *address;
    long long timeout_ms;
    pinpool_status status;
    if (!PyArg_ParseTuple(args, "O&L", as_address, &address, &timeout_ms))
        return NULL;
    WAITING(NULL, status = pinpool_lazy_wait(address, timeout_ms));
    return result_of(status);
}

FUNCTION(synchronize)
{
    pinpool_status status;
    (void)args;
    WAITING(NULL, status = pinpool_lazy_synchronize());
    return result_of(status);
}

/* For a claimed block that the program is about to get. */
FUNCTION(make_storage)
{
    struct block *block;
    if (!PyArg_ParseTuple(args, "O!", block_type, &block))
        return NULL;
    block->is_lazy = true;
    return result_of(pinpool_lazy_adopt(block->address, 0));
}

/* A short copy keeps the GIL: getting that back from a busy thread can take milliseconds. */
static void copy_all(const pinpool_copy *copies, size_t count, bool may_bypass_cache)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += copies[i].size;
    PyThreadState *state = total < MIN_LONG_COPY ? NULL : PyEval_SaveThread();
    for (size_t i = 0; i < count; i++) {
        if (may_bypass_cache && total >= MIN_UNCACHED_BATCH)
            pinpool_host_copy(copies[i].to, copies[i].from, copies[i].size);
        else if (copies[i].size > 0)
            memcpy(copies[i].to, copies[i].from, copies[i].size);
    }
    if (state)
        PyEval_RestoreThread(state);
}

/* The pieces are packed as pinpool_copy. */
FUNCTION(copy_pieces)
{
    struct packed packed;
    if (!PyArg_ParseTuple(args, "O&", as_packed, &packed))
        return NULL;
    copy_all(packed.items, packed.size / sizeof(pinpool_copy), false);
    return Py_NewRef(Py_None);
}

/* Copies size bytes from each of the sources, one after the other. */
FUNCTION(gather)
{
    char *target;
    PyObject *sources;
    size_t size;
    if (!PyArg_ParseTuple(args, "O&O!O&", as_address, &target, &PyList_Type, &sources, as_size,
                          &size))
        return NULL;
    size_t count = size ? (size_t)PyList_Size(sources) : 0;
    pinpool_copy *copies = PyMem_Calloc(count, sizeof *copies);
    if (!copies)
        return PyErr_NoMemory();
    size_t listed = 0;
    for (void *source; listed < count; listed++) {
        if (!as_address(PyList_GetItem(sources, (Py_ssize_t)listed), &source))
            break;
        copies[listed] = (pinpool_copy){target + listed * size, source, size};
    }
    if (listed == count)
        copy_all(copies, count, true);
    PyMem_Free(copies);
    return listed == count ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(read_bytes)
{
    char *address;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O&n", as_address, &address, &size))
        return NULL;
    return PyBytes_FromStringAndSize(address, size);
}

PyMethodDef block_functions[] = {
    ENTRY(address_of),   ENTRY(record),      ENTRY(wait_for_uses),
    ENTRY(make_storage), ENTRY(synchronize), ENTRY(copy_pieces),
    ENTRY(gather),       ENTRY(read_bytes),  {0},
};
