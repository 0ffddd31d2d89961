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
    if (!source->ops->ends_with_context)
        source->trusted_tick = ALWAYS_TRUSTED;
    if (kind == SOURCE_PAGEABLE || device == GPU_ANY_DEVICE)
        return PINPOOL_OK;
    pinpool_status status = pp_gpu_load();
    return status == PINPOOL_OK ? pp_gpu_check_device(device) : status;
}

void pp_source_close(struct source *source)
{
    pp_gpu_close_device(&source->device);
}

pinpool_status pp_source_use_device(struct source *source)
{
    if (source->has_device)
        return pp_source_is_lost(source) ? PINPOOL_ERR_CUDA : PINPOOL_OK;
    pinpool_status status = pp_gpu_load();
    if (status == PINPOOL_OK)
        status = pp_gpu_open_device(source->wanted_device, &source->device);
    source->has_device = status == PINPOOL_OK;
    return status;
}

bool pp_source_is_lost(struct source *source)
{
    if (!source->ops->ends_with_context)
        return false;
    int64_t tick = current_tick();
    if (!source->lost &&
        !(source->has_device &&
          pp_gpu_context_has_ended(source->device.context, source->device.context_id))) {
        STORE_RELAXED(&source->trusted_tick, tick);
        return false;
    }
    source->lost = true;
    STORE_RELAXED(&source->trusted_tick, 0);
    pp_error_set(
        "device %d was reset, and the pool's pinned memory went with it; destroy the pool, "
        "and make another",
        source->device.ordinal);
    return true;
}
