/* A handle keeps one thread from destroying what another is using. */
#include "native.h"

static PyType_Slot slots[] = {{0}};

PyType_Spec handle_spec = {
    .name = "pinpool._native.Handle",
    .basicsize = sizeof(struct handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = slots,
};

static void raise_own(pinpool_status status, const char *message)
{
    pinpool_set_last_error(message);
    (void)result_of(status);
}

int as_handle(PyObject *object, void *handle)
{
    *(PyObject **)handle = object;
    if (PyObject_TypeCheck(object, (PyTypeObject *)handle_type))
        return 1;
    PyErr_Format(PyExc_TypeError, "%R is not a pool", object);
    return 0;
}

int as_open_handle(PyObject *object, void *handle)
{
    if (!as_handle(object, handle))
        return 0;
    const struct handle *checked = (struct handle *)object;
    pinpool_pool *pool;
    if (checked->is_default) {
        PyObject *none = result_of(pinpool_default(NULL, &pool));
        Py_XDECREF(none);
    } else if (!checked->pointer) {
        raise_own(PINPOOL_ERR_INVALID, "the pool is closed");
    }
    return !PyErr_Occurred();
}

/* NULL if a later argument's __index__ has closed it, and the library then says so. */
pinpool_pool *pool_of(const struct handle *handle)
{
    pinpool_pool *pool = handle->pointer;
    if (handle->is_default)
        (void)pinpool_default(NULL, &pool);
    return pool;
}

void *detach(struct handle *handle)
{
    void *pointer = handle->pointer;
    if (handle->calls > 0) {
        raise_own(PINPOOL_ERR_BUSY, "another call is still using the pool");
        return NULL;
    }
    handle->pointer = NULL;
    return pointer;
}
