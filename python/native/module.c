/* The module, its errors, and waiting without the GIL. */
#include "native.h"

#include <sys/syscall.h>
#include <unistd.h>

PyObject *handle_type;
PyObject *block_type;
static PyObject *error_types; /* by status */

PyObject *result_of(pinpool_status status)
{
    if (status == PINPOOL_OK)
        return Py_NewRef(Py_None);
    if (PyErr_Occurred()) /* a signal handler's */
        return NULL;
    const char *text = pinpool_last_error();
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    Py_ssize_t index = (Py_ssize_t)status < PyTuple_Size(error_types) ? (Py_ssize_t)status : 0;
    if (message)
        PyErr_SetObject(PyTuple_GetItem(error_types, index), message);
    Py_XDECREF(message);
    return NULL;
}

static bool is_main_thread(void)
{
    return syscall(SYS_gettid) == getpid();
}

/* Only the main thread has signals, and a daemon thread that asks for the GIL may be ended. */
static int run_signal_handlers(void *state)
{
    if (!is_main_thread())
        return 0;
    PyEval_RestoreThread(state);
    int raised = PyErr_CheckSignals();
    (void)PyEval_SaveThread();
    return raised;
}

static _Thread_local PyThreadState *waiting_state;

bool pause_briefly(void)
{
    usleep(1000);
    PyThreadState *state = waiting_state;
    waiting_state = NULL; /* a signal's handler may wait too, or drop a handle */
    bool has_raised = state && run_signal_handlers(state);
    waiting_state = state;
    return !has_raised;
}

PyThreadState *begin_waiting(struct handle *handle)
{
    if (handle)
        handle->calls++;
    PyThreadState *state = waiting_state = PyEval_SaveThread();
    pinpool_set_interrupt(run_signal_handlers, state);
    return state;
}

void end_waiting(struct handle *handle, PyThreadState *state)
{
    pinpool_set_interrupt(NULL, NULL);
    waiting_state = NULL;
    PyEval_RestoreThread(state);
    if (handle)
        handle->calls--;
}

int as_address(PyObject *object, void *address)
{
    return as_size(object, address);
}

int as_size(PyObject *object, void *size)
{
    if (PyUnicode_Check(object)) {
        PyErr_Format(PyExc_TypeError, "%R is text: give a size in bytes, such as 64 << 20", object);
        return 0;
    }
    PyObject *number = PyNumber_Index(object);
    if (!number)
        return 0;
    size_t value = PyLong_AsSize_t(number);
    memcpy(size, &value, sizeof value);
    if (PyErr_Occurred()) {
        PyErr_Clear();
        PyErr_Format(PyTuple_GetItem(error_types, PINPOOL_ERR_INVALID),
                     "%R is no size or address: those are from 0 to 2**64 - 1", number);
    }
    Py_DECREF(number);
    return !PyErr_Occurred();
}

int as_packed(PyObject *object, void *packed)
{
    char *items;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &items, &size) != 0)
        return 0;
    *(struct packed *)packed = (struct packed){items, (size_t)size};
    return 1;
}

static bool add_type(PyObject *module, const char *name, PyType_Spec *spec, PyObject **type)
{
    *type = PyType_FromSpec(spec);
    return *type && PyModule_AddObjectRef(module, name, *type) == 0;
}

static bool import_errors(void)
{
    PyObject *errors = PyImport_ImportModule("pinpool._errors");
    error_types = errors ? PyObject_GetAttrString(errors, "BY_STATUS") : NULL;
    Py_XDECREF(errors);
    return error_types;
}

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pinpool._native",
                                     .m_size = -1, .m_methods = pool_functions};
    PyObject *module = import_errors() ? PyModule_Create(&definition) : NULL;
    if (module && add_type(module, "Handle", &handle_spec, &handle_type) &&
        add_type(module, "Block", &block_spec, &block_type) &&
        PyModule_AddFunctions(module, block_functions) == 0 &&
        PyModule_AddFunctions(module, closing_functions) == 0 &&
        PyModule_AddFunctions(module, fork_functions) == 0 &&
        PyModule_AddFunctions(module, register_functions) == 0 &&
        PyModule_AddFunctions(module, stage_functions) == 0 &&
        PyModule_AddFunctions(module, channel_functions) == 0 &&
        PyModule_AddStringConstant(module, "version", pinpool_version()) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
