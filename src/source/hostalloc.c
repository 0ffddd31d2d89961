/* Memory from cudaHostAlloc. */
#include "source/source.h"

#include "base/util.h"

static pinpool_status hostalloc_unpin(struct source *source, const struct mapping *mapping)
{
    /* After a reset the address may be another allocation's. */
    return pp_source_is_lost(source) ? PINPOOL_OK : pp_gpu_unpin(&source->device, mapping->raw);
}

/* The driver takes its pages as the calling thread would. */
static pinpool_status pin_on_node(struct source *source, struct mapping *mapping,
                                  void **device_pointer)
{
    struct numa_policy outer;
    bool entered = pp_placement_enter(&source->placement, &outer);
    pinpool_status status =
        pp_gpu_pin(&source->device, mapping->raw_size, &mapping->raw, device_pointer);
    if (entered)
        (void)pp_numa_set_policy(&outer);
    return status;
}

/*
 * Drivers align a small allocation to 512 bytes, and a large one to 2 MiB without promising to. So
 * a large one is not padded until a driver proves otherwise. The mapping that proves it is kept,
 * because unpinning it would wait for the GPU.
 */
static pinpool_status hostalloc_pin(struct source *source, size_t size, size_t alignment,
                                    struct mapping *mapping)
{
    pinpool_status status = pp_source_use_device(source);
    bool padded = source->seen_misaligned || size + alignment < GRANULE_BYTES;
    mapping->raw_size = padded ? size + alignment : max_size(size, GRANULE_BYTES);
    void *device_pointer;
    if (status == PINPOOL_OK)
        status = pin_on_node(source, mapping, &device_pointer);
    if (status != PINPOOL_OK)
        return status;
    source->seen_misaligned |= !padded && padding_to(mapping->raw, alignment) != 0;
    size_t padding = padding_to(mapping->raw, padded ? alignment : PAGE_BYTES);
    mapping->base = (char *)mapping->raw + padding;
    mapping->device_base = (char *)device_pointer + padding;
    mapping->size = min_size(size, mapping->raw_size - padding);
    return PINPOOL_OK;
}

const struct source_ops pp_hostalloc_ops = {
    .unpin_waits_for_gpu = true,
    .ends_with_context = true,
    .is_shared_with_children = true,
    .pin = hostalloc_pin,
    .unpin = hostalloc_unpin,
};
