/*
 * Closing handles. One that is dropped while a stream or a graph uses it becomes a leftover, which
 * Python can no longer reach. A thread tries those again, for as long as there are any.
 */
#include "native.h"

#include <pthread.h>
#include <unistd.h>

enum { RETRY_MICROSECONDS = 20000 };

struct leftover {
    struct resource resource;
    struct leftover *next;
};

/* The GIL guards these. */
static struct leftover *leftovers;
static size_t sweeps_running;
static bool has_thread;
static _Thread_local size_t own_sweeps; /* a keeper's finalizer may call anything */

pinpool_status await_pending(pinpool_status (*read)(void *, pinpool_stats *), void *pointer,
                             int64_t timeout_ms)
{
    pinpool_stats stats;
    for (int64_t waited = 0; read(pointer, &stats) == PINPOOL_OK && stats.pending_bytes; waited++) {
        if (waited == timeout_ms)
            return own_failure(PINPOOL_ERR_TIMEOUT, "a stream is still using a block");
        if (!pause_briefly())
            return PINPOOL_ERR_CANCELLED;
    }
    return PINPOOL_OK;
}

FUNCTION(close_handle)
{
    struct handle *handle;
    if (!PyArg_ParseTuple(args, "O&", as_handle, &handle))
        return NULL;
    if (handle->calls > 0)
        return result_of(own_failure(PINPOOL_ERR_BUSY, "another call is still using it"));
    struct resource resource = handle->resource;
    if (!resource.pointer)
        return Py_NewRef(Py_None);
    handle->resource = (struct resource){0};
    bool is_gone = false;
    pinpool_status status;
    WAITING(handle, status = resource.close(resource.pointer, PINPOOL_WAIT_FOREVER, &is_gone));
    PyObject *result = result_of(status);
    if (is_gone)
        Py_XDECREF(resource.keeper);
    else
        handle->resource = resource;
    return result;
}

/* After a failure of CUDA, or in a forked child, it leaks with its keeper, which is safe. */
static pinpool_status close_or_keep(struct resource resource, int64_t timeout_ms)
{
    bool is_gone = false;
    PyThreadState *state = PyEval_SaveThread();
    pinpool_status status = resource.close(resource.pointer, timeout_ms, &is_gone);
    PyEval_RestoreThread(state);
    bool is_in_use = status == PINPOOL_ERR_TIMEOUT || status == PINPOOL_ERR_BUSY ||
                     status == PINPOOL_ERR_CANCELLED;
    struct leftover *kept = is_in_use && !is_gone ? malloc(sizeof *kept) : NULL;
    if (kept) {
        *kept = (struct leftover){resource, leftovers};
        leftovers = kept;
    }
    if (is_gone)
        Py_XDECREF(resource.keeper);
    return status;
}

/* True if one is still waiting for a stream. */
static bool sweep(void)
{
    bool waits_for_stream = false;
    struct leftover *taken = leftovers;
    leftovers = NULL;
    sweeps_running++;
    own_sweeps++;
    for (struct leftover *next; taken; taken = next) {
        next = taken->next;
        waits_for_stream |= close_or_keep(taken->resource, 0) == PINPOOL_ERR_TIMEOUT;
        free(taken);
    }
    own_sweeps--;
    sweeps_running--;
    return waits_for_stream;
}

FUNCTION(sweep_until_none_is_left)
{
    (void)args;
    while (leftovers || sweeps_running > 0) {
        PyThreadState *state = PyEval_SaveThread();
        usleep(RETRY_MICROSECONDS);
        PyEval_RestoreThread(state);
        (void)sweep();
    }
    has_thread = false;
    return Py_NewRef(Py_None);
}

/* One of Python's, since keepers need the GIL. Not through threading, whose locks may be held. */
static void start_thread(void)
{
    static PyMethodDef definition = ENTRY(sweep_until_none_is_left);
    has_thread = true;
    PyObject *threads = PyImport_ImportModule("_thread");
    PyObject *thread = threads ? PyObject_CallMethod(threads, "start_new_thread", "N()",
                                                     PyCFunction_New(&definition, NULL))
                               : NULL;
    if (!thread)
        has_thread = false;
    Py_XDECREF(thread);
    Py_XDECREF(threads);
}

void close_now_or_later(struct resource resource)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    (void)close_or_keep(resource, resource.patience_ms);
    if (leftovers && !has_thread)
        start_thread();
    PyErr_Restore(type, value, traceback);
}

/* It waits for another thread's attempts; with the flag, also for streams. */
FUNCTION(close_leftovers)
{
    int waits;
    if (!PyArg_ParseTuple(args, "p", &waits))
        return NULL;
    for (bool goes_on = true; goes_on && (sweeps_running > own_sweeps || (sweep() && waits));)
        WAITING(NULL, goes_on = pause_briefly());
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void enter_child(void)
{
    leftovers = NULL;
    sweeps_running = own_sweeps;
    has_thread = false;
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, NULL, enter_child);
}

PyMethodDef closing_functions[] = {ENTRY(close_handle), ENTRY(close_leftovers), {0}};
