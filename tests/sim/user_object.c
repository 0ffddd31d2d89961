/* User objects, and the references that graphs keep to them. */
#include "internal.h"

#include <stdlib.h>

struct CUuserObject_st {
    unsigned references;
    cudaHostFn_t destructor;
    void *argument;
};

int sim_object_create(CUuserObject *object, void *argument, cudaHostFn_t destructor,
                      unsigned references)
{
    if (!destructor || references == 0)
        return cudaErrorInvalidValue;
    *object = sim_calloc(sizeof **object);
    **object = (struct CUuserObject_st){references, destructor, argument};
    return 0;
}

void sim_object_retain(CUuserObject object)
{
    object->references++;
}

void sim_object_release(CUuserObject object, bool later)
{
    if (--object->references > 0)
        return;
    struct op op = {
        .kind = OP_HOST_FUNCTION, .function = object->destructor, .to = object->argument};
    free(object);
    if (later)
        sim_run_later(op);
    else
        sim_run_now(&op);
}
