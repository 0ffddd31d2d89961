/* What the files of pinpool._native share. It converts, and ties lifetimes to Python's objects. */
#ifndef PINPOOL_NATIVE_H
#define PINPOOL_NATIVE_H

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <pinpool.h>
#include <stdbool.h>

/*
 * A wheel that a newer Python builds must work on 3.10. From 3.12 on these macros take no
 * reference, whatever the limited API's version. And from 3.13 on a "#" in a format fails there.
 */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED

/*
 * Closes a handle's pointer, without the GIL. Gives TIMEOUT if a stream still uses it after that
 * time. Sets *is_gone unless it may be tried again.
 */
typedef pinpool_status closer(void *pointer, int64_t timeout_ms, bool *is_gone);

struct resource {
    void *pointer; /* NULL once it is closed, and for the default pool, which C code may replace */
    closer *close;
    int64_t patience_ms; /* for its streams, when its last reference goes */
    PyObject *keeper;    /* kept alive until it is closed */
};

/* A pool, a channel, a producer or a registration. Its fields are the GIL's to guard. */
struct handle {
    PyObject base;
    struct resource resource;
    bool is_default;
    bool trims_at_each_free; /* a channel, down to keep_bytes */
    size_t keep_bytes;
    size_t calls; /* that are using it without the GIL */
};

/* Bytes with the buffer protocol. */
struct block {
    PyObject base;
    void *address;
    size_t size;
    struct handle *owner; /* kept alive */
    bool is_lazy;         /* so its free may call CUDA */
    PyObject *dropped;    /* a producer's: a set that gets the address, in place of a free */
};

/* An array of C's, in a bytes object that the call's arguments keep alive. */
struct packed {
    const void *items;
    size_t size;
};

extern PyObject *handle_type;
extern PyObject *block_type;
extern PyType_Spec handle_spec;
extern PyType_Spec block_spec;
extern PyMethodDef block_functions[];
extern PyMethodDef closing_functions[];
extern PyMethodDef fork_functions[];
extern PyMethodDef pool_functions[];
extern PyMethodDef register_functions[];
extern PyMethodDef stage_functions[];
extern PyMethodDef channel_functions[];

/* Converters for "O&". The first also refuses a closed handle. */
int as_open_handle(PyObject *object, void *handle);
int as_handle(PyObject *object, void *handle);
int as_address(PyObject *object, void *address);
int as_size(PyObject *object, void *size);
int as_packed(PyObject *object, void *packed);

/* An empty block, made before its memory so that nothing can fail in between. */
struct block *new_block(PyObject *type, struct handle *owner);
/* Gives the block, or drops it and raises. */
PyObject *block_or_raise(struct block *block, pinpool_status status);

static inline pinpool_status own_failure(pinpool_status status, const char *message)
{
    pinpool_set_last_error(message);
    return status;
}

/* Gives None, or raises. */
PyObject *result_of(pinpool_status status);
PyObject *stats_or_raise(const pinpool_stats *stats, pinpool_status status);
pinpool_pool *pool_of(const struct handle *handle);

/* For a resource that nothing refers to. What a stream or a graph still uses is closed later. */
void close_now_or_later(struct resource resource);
/* A closer's wait, as a destroy's own would be: but it has a limit, and answers Ctrl-C. */
pinpool_status await_pending(pinpool_status (*read)(void *, pinpool_stats *), void *pointer,
                             int64_t timeout_ms);

/* Between begin_waiting and end_waiting. False if a signal's handler has raised an exception. */
bool pause_briefly(void);
PyThreadState *begin_waiting(struct handle *handle);
void end_waiting(struct handle *handle, PyThreadState *state);

/* Runs a call without the GIL, and with Ctrl-C answered. handle may be NULL. */
#define WAITING(handle, statement)                                                                 \
    do {                                                                                           \
        PyThreadState *state_ = begin_waiting(handle);                                             \
        statement;                                                                                 \
        end_waiting(handle, state_);                                                               \
    } while (0)

#define FUNCTION(name)                                                                             \
    static PyObject *name(PyObject *module __attribute__((unused)), PyObject *args)
#define ENTRY(name)                                                                                \
    {                                                                                              \
#name, name, METH_VARARGS, NULL                                                            \
    }

#endif
