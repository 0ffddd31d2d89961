/*
 * Freezes a forked child's garbage before any of Python's hooks can start a collection. It happens
 * in the child alone, so threads that fork at once cannot disturb each other.
 */
#include "native.h"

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

PyMethodDef fork_functions[] = {ENTRY(freeze_in_next_child), {0}};
