/* Memory that is pinned in place. A handle's pointer is its address, for as long as it is. */
#include "native.h"

/* Unregistering would itself wait without a limit. It deals with the wait's other failures. */
static pinpool_status close_registration(void *memory, int64_t timeout_ms, bool *is_gone)
{
    pinpool_status status = timeout_ms < 0 ? PINPOOL_OK : pinpool_wait(memory, timeout_ms);
    if (status != PINPOOL_ERR_TIMEOUT && status != PINPOOL_ERR_BUSY)
        status = pinpool_unregister(memory);
    *is_gone = status == PINPOOL_OK;
    return status;
}

FUNCTION(register_memory)
{
    struct handle *registration, *handle;
    void *address;
    size_t size;
    int is_read_only;
    PyObject *keeper;
    if (!PyArg_ParseTuple(args, "O&O&O&O&pO", as_handle, &registration, as_open_handle, &handle,
                          as_address, &address, as_size, &size, &is_read_only, &keeper))
        return NULL;
    pinpool_pool *pool = pool_of(handle);
    unsigned flags = is_read_only ? PINPOOL_REGISTER_READ_ONLY : 0;
    pinpool_status status;
    WAITING(handle, status = pinpool_register(pool, address, size, flags));
    if (status == PINPOOL_OK)
        registration->resource =
            (struct resource){address, close_registration, 20, Py_NewRef(keeper)};
    return result_of(status);
}

PyMethodDef register_functions[] = {ENTRY(register_memory), {0}};
