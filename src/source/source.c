#include "source/source.h"

#include "base/error.h"
#include "base/util.h"

static const struct {
    const char *name;
    const struct source_ops *ops;
} kinds[] = {
    [SOURCE_HOSTALLOC] = {"hostalloc", &pp_hostalloc_ops},
    [SOURCE_REGISTER] = {"register", NULL},
    [SOURCE_VMM] = {"vmm", NULL},
    [SOURCE_AUTO] = {"auto", NULL},
    [SOURCE_PAGEABLE] = {"pageable", &pp_pageable_ops},
};

const char *pp_source_name(enum source_kind kind)
{
    return (size_t)kind < ARRAY_LENGTH(kinds) ? kinds[kind].name : NULL;
}

pinpool_status pp_source_open(struct source *source, enum source_kind kind, int device)
{
    *source = (struct source){.ops = kinds[kind].ops, .wanted_device = device};
    if (!source->ops)
        return FAIL(PINPOOL_ERR_UNSUPPORTED,
                    "this version has no source=%s; use hostalloc or pageable", kinds[kind].name);
    if (kind == SOURCE_PAGEABLE || device == GPU_ANY_DEVICE)
        return PINPOOL_OK;
    pinpool_status status = pp_gpu_load();
    return status == PINPOOL_OK ? pp_gpu_check_device(device) : status;
}

void pp_source_close(struct source *source)
{
    pp_gpu_close_device(&source->device);
}
