/*
 * Forked children. Their garbage is frozen before any of Python's hooks can start a collection. It
 * happens in the child alone, so threads that fork at once cannot disturb each other.
 */
#include "native.h"

#include <pinpool/lazy.h>
#include <pthread.h>

/* gc.freeze, while this thread forks through Python, and so with the GIL. Its caller keeps it. */
static _Thread_local PyObject *freeze;

static void resume_parent(void)
{
    freeze = NULL;
}

static void enter_child(void)
{
    if (freeze)
        Py_XDECREF(PyObject_CallNoArgs(freeze));
    freeze = NULL;
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, resume_parent, enter_child);
}

FUNCTION(freeze_in_next_child)
{
    return PyArg_ParseTuple(args, "O", &freeze) ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(fork_epoch)
{
    (void)args;
    return PyLong_FromUnsignedLong(pinpool_lazy_fork_epoch());
}

FUNCTION(child_runs)
{
    unsigned since, until;
    if (!PyArg_ParseTuple(args, "II", &since, &until))
        return NULL;
    return PyBool_FromLong(pinpool_lazy_child_runs(since, until));
}

PyMethodDef fork_functions[] = {
    ENTRY(freeze_in_next_child), ENTRY(fork_epoch), ENTRY(child_runs), {0}};
