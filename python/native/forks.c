/*
 * Keeps a forked child's garbage collector off until our hook has run, since other hooks come
 * first. It happens in the child alone, so threads that fork at once cannot disturb each other.
 */
#include "native.h"

#include <pthread.h>

static _Thread_local bool is_forking; /* through Python, and so with the GIL */
static bool has_paused_gc;

static void resume_parent(void)
{
    is_forking = false;
}

static void enter_child(void)
{
    has_paused_gc = is_forking && PyGC_Disable();
    is_forking = false;
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, resume_parent, enter_child);
}

FUNCTION(pause_gc_in_next_child)
{
    (void)args;
    is_forking = true;
    return Py_NewRef(Py_None);
}

FUNCTION(resume_gc)
{
    (void)args;
    if (has_paused_gc)
        (void)PyGC_Enable();
    has_paused_gc = false;
    return Py_NewRef(Py_None);
}

PyMethodDef fork_functions[] = {ENTRY(pause_gc_in_next_child), ENTRY(resume_gc), {0}};
