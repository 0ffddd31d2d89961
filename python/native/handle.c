/* A handle keeps one thread from destroying what another is using. */
#include "native.h"

#include <pinpool/lazy.h>
/* At exit nothing is closed, because that could wait for a stream for ever. */
static void destroy(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    struct resource resource = ((struct handle *)object)->resource;
    if (resource.pointer && Py_IsInitialized())
        close_now_or_later(resource);
    (__extension__(freefunc) PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static PyObject *refuse_copy(PyObject *object, PyObject *unused)
{
    (void)unused;
    return PyErr_Format(PyExc_TypeError, "%R cannot be copied or sent to another process", object);
}

static PyMethodDef methods[] = {{"__reduce__", refuse_copy, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, __extension__(void *) destroy}, {Py_tp_methods, methods}, {0}};

PyType_Spec handle_spec = {
    .name = "pinpool._native.Handle",
    .basicsize = sizeof(struct handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = slots,
};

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
        PyObject *none = result_of(pinpool_lazy_default(NULL, &pool));
        Py_XDECREF(none);
    } else if (!checked->resource.pointer) {
        (void)result_of(own_failure(PINPOOL_ERR_INVALID, "the pool is closed"));
    }
    return !PyErr_Occurred();
}

/* NULL if a later argument's __index__ has closed it, and the library then says so. */
pinpool_pool *pool_of(const struct handle *handle)
{
    pinpool_pool *pool = handle->resource.pointer;
    if (handle->is_default)
        (void)pinpool_lazy_default(NULL, &pool);
    return pool;
}
