#include "source/vmm.h"

#include "gpu/profiler.h"
#include "source/touch.h"

/* The driver takes memory from the one node that it is told, so a full node must not be the end. */
static pinpool_status map_granule(const struct placement *placement, char *granule, int *node)
{
    int first = *node;
    bool was_full = false;
    pinpool_status status = pp_gpu_map_granule(granule, *node);
    while (status == PINPOOL_ERR_NO_MEMORY || status == PINPOOL_ERR_UNSUPPORTED) {
        *node = pp_placement_next_node(placement, first, *node);
        if (*node == NO_NODE)
            break;
        was_full |= status == PINPOOL_ERR_NO_MEMORY;
        status = pp_gpu_map_granule(granule, *node);
    }
    return status == PINPOOL_ERR_UNSUPPORTED && was_full ? pp_gpu_refused_pin(GRANULE_BYTES)
                                                         : status;
}

/* Drivers before 12.9 cannot be asked, so this tries it. */
static pinpool_status vmm_check(struct source *source)
{
    void *granule;
    pinpool_status status = pp_gpu_check_mapping();
    if (status == PINPOOL_OK)
        status = pp_gpu_reserve_range(GRANULE_BYTES, &granule);
    if (status != PINPOOL_OK)
        return status;
    int node = pp_placement_first_node(&source->placement);
    status = map_granule(&source->placement, granule, &node);
    if (status == PINPOOL_OK)
        pp_gpu_undo_mapping(granule, GRANULE_BYTES);
    pp_gpu_free_range(granule, GRANULE_BYTES);
    return status;
}

pinpool_status pp_vmm_reserve(struct source *source, size_t least, size_t *size, char **base)
{
    void *range = NULL;
    pinpool_status status = pp_source_use_device(source);
    if (status != PINPOOL_OK)
        return status;
    while ((status = pp_gpu_reserve_range(*size, &range)) == PINPOOL_ERR_NO_MEMORY && *size > least)
        *size = max_size(round_up(*size / 2, GRANULE_BYTES), least);
    *base = range;
    return status;
}

void pp_vmm_release(char *base, size_t size)
{
    pp_gpu_free_range(base, size);
}

static pinpool_status map_granules(struct source *source, char *base, size_t size)
{
    int node = pp_placement_first_node(&source->placement);
    for (size_t mapped = 0; mapped < size; mapped += GRANULE_BYTES) {
        pinpool_status status = map_granule(&source->placement, base + mapped, &node);
        if (status == PINPOOL_OK)
            continue;
        if (mapped > 0)
            pp_gpu_undo_mapping(base, mapped);
        return status;
    }
    pp_touch(base, size); /* or the first write runs at under half speed */
    return PINPOOL_OK;
}

pinpool_status pp_vmm_map(struct source *source, char *base, size_t size)
{
    bool has_range = pp_profiler_begin(PINNING_RANGE);
    pinpool_status status = map_granules(source, base, size);
    pp_profiler_end(has_range);
    return status;
}

pinpool_status pp_vmm_unmap(char *base, size_t size)
{
    return pp_gpu_unmap(base, size);
}

const struct source_ops pp_vmm_ops = {
    .is_shared_with_children = true,
    .maps_granules = true,
    .check = vmm_check,
};
