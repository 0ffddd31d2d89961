#include "source/source.h"

#include "base/error.h"
#include "base/host.h"
#include "gpu/profiler.h"

static const struct {
    const char *name;
    const struct source_ops *ops;
} kinds[] = {
    [SOURCE_HOSTALLOC] = {"hostalloc", &pp_hostalloc_ops},
    [SOURCE_REGISTER] = {"register", &pp_register_ops},
    [SOURCE_VMM] = {"vmm", &pp_vmm_ops},
    [SOURCE_AUTO] = {"auto", NULL},
    [SOURCE_PAGEABLE] = {"pageable", &pp_pageable_ops},
    [SOURCE_SHARED] = {"shared", &pp_shared_ops},
    [SOURCE_SHARED_OR_HOSTALLOC] = {"shared_or_hostalloc", &pp_shared_or_hostalloc_ops},
};

const char *pp_source_name(enum source_kind kind)
{
    return (size_t)kind < ARRAY_LENGTH(kinds) ? kinds[kind].name : NULL;
}

const char *pp_source_in_use(const struct source *source)
{
    if (source->kind != SOURCE_SHARED_OR_HOSTALLOC)
        return pp_source_name(source->kind);
    return pp_source_name(source->why_not_shared ? SOURCE_HOSTALLOC : SOURCE_SHARED);
}

const char *pp_source_reason(const struct source *source)
{
    if (source->kind != SOURCE_SHARED_OR_HOSTALLOC)
        return NULL;
    const char *why_not = source->why_not_shared;
    return why_not ? why_not
           : source->has_device || source->has_asked_driver
               ? "the driver registers memory at its host address"
               : "nothing is pinned yet, so the driver has not been asked";
}

static void set_kind(struct source *source, enum source_kind kind)
{
    source->kind = kind;
    source->ops = kinds[kind].ops;
    source->trusted_tick = source->ops->ends_with_context ? 0 : ALWAYS_TRUSTED;
}

static pinpool_status load_driver(const struct source *source)
{
    pinpool_status status = pp_gpu_load();
    if (status == PINPOOL_OK && source->wanted_device != GPU_ANY_DEVICE)
        status = pp_gpu_check_device(source->wanted_device);
    return status;
}

/* A check that only ran short of memory refuses nothing: the first pin may find some. */
static pinpool_status open_kind(struct source *source, enum source_kind kind)
{
    set_kind(source, kind);
    if (kind == SOURCE_PAGEABLE || (source->wanted_device == GPU_ANY_DEVICE && !source->ops->check))
        return PINPOOL_OK;
    pinpool_status status = load_driver(source);
    if (status != PINPOOL_OK || !source->ops->check)
        return status;
    status = source->ops->check(source);
    return status == PINPOOL_ERR_NO_MEMORY ? PINPOOL_OK : status;
}

/* Nobody should get register's slow forks, or vmm's wrong cudaHostGetDevicePointer, unasked. */
static pinpool_status open_best_kind(struct source *source)
{
    pinpool_status status = load_driver(source);
    bool has_no_gpu = status == PINPOOL_ERR_NO_DEVICE || status == PINPOOL_ERR_FORKED;
    if (has_no_gpu && source->wanted_device == GPU_ANY_DEVICE)
        return open_kind(source, SOURCE_PAGEABLE);
    if (status == PINPOOL_OK && source->excludes_children)
        return open_kind(source, SOURCE_REGISTER);
    if (status == PINPOOL_OK) {
        set_kind(source, SOURCE_SHARED_OR_HOSTALLOC);
        source->why_not_shared = pp_why_driver_cannot_share();
        source->has_asked_driver = true;
    }
    return status;
}

pinpool_status pp_source_prepare(struct source *source, struct source_options options,
                                 const struct numa_facts *numa)
{
    *source =
        (struct source){.wanted_device = options.device,
                        .shared_file = options.shared_file,
                        .excludes_children = options.excludes_children && !options.shared_file};
    pinpool_status status = pp_placement_init(&source->placement, options.numa_node, numa);
    bool chooses = options.kind == SOURCE_AUTO || options.kind == SOURCE_SHARED_OR_HOSTALLOC;
    if (status == PINPOOL_OK && source->excludes_children && !chooses &&
        kinds[options.kind].ops->is_shared_with_children)
        return FAIL(PINPOOL_ERR_UNSUPPORTED,
                    "fork=exclude: the memory of source=%s is always shared with a child; use "
                    "source=register",
                    pp_source_name(options.kind));
    return status;
}

pinpool_status pp_source_open(struct source *source, struct source_options options,
                              const struct numa_facts *numa)
{
    pinpool_status status = pp_source_prepare(source, options, numa);
    if (status != PINPOOL_OK)
        return status;
    if (options.kind == SOURCE_SHARED_OR_HOSTALLOC && source->excludes_children)
        return open_kind(source, SOURCE_REGISTER);
    return options.kind == SOURCE_AUTO ? open_best_kind(source) : open_kind(source, options.kind);
}

void pp_source_close(struct source *source)
{
    pp_gpu_close_device(&source->device);
}

pinpool_status pp_source_use_device(struct source *source)
{
    if (source->has_device)
        return pp_source_is_lost(source) ? PINPOOL_ERR_CUDA : PINPOOL_OK;
    int ordinal = source->wanted_device;
    pinpool_status status = pp_gpu_load();
    if (status == PINPOOL_OK && ordinal == GPU_ANY_DEVICE)
        status = pp_gpu_choose_device(&ordinal);
    source->device.ordinal = ordinal;
    if (status == PINPOOL_OK && source->ops->ends_with_context)
        status = pp_gpu_open_device(ordinal, &source->device);
    if (status != PINPOOL_OK)
        return status;
    pp_placement_follow_gpu(&source->placement, pp_gpu_numa_node(ordinal));
    source->has_device = true;
    return PINPOOL_OK;
}

pinpool_status pp_source_pin(struct source *source, size_t size, size_t alignment,
                             struct mapping *mapping)
{
    bool has_range = pp_profiler_begin(PINNING_RANGE);
    pinpool_status status = source->ops->pin(source, size, alignment, mapping);
    pp_profiler_end(has_range);
    return status;
}

bool pp_source_is_shared_with_children(const struct source *source)
{
    return source->ops->is_shared_with_children || source->shared_file ||
           (source->kind == SOURCE_REGISTER && !source->excludes_children &&
            !pp_forks_keep_private_pins());
}

bool pp_source_is_lost(struct source *source)
{
    if (!source->ops->ends_with_context)
        return false;
    int64_t tick = current_tick();
    if (source->has_device &&
        pp_gpu_context_has_ended(source->device.context, source->device.context_id))
        source->lost = true;
    bool lost = source->lost;
    STORE_RELAXED(&source->trusted_tick, lost ? 0 : tick);
    if (lost)
        pp_error_set("device %d was reset, and the pool's pinned memory went with it; destroy the "
                     "pool, and make another",
                     source->device.ordinal);
    return lost;
}
