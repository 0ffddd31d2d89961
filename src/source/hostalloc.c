/* Memory from cudaHostAlloc. */
#include "source/source.h"

#include "base/util.h"

static pinpool_status hostalloc_unpin(struct source *source, const struct mapping *mapping)
{
    return pp_gpu_unpin(&source->device, mapping->raw);
}

static pinpool_status pin_raw(struct source *source, size_t raw_size, size_t alignment,
                              struct mapping *mapping)
{
    void *device_pointer;
    pinpool_status status = pp_gpu_pin(&source->device, raw_size, &mapping->raw, &device_pointer);
    if (status != PINPOOL_OK)
        return status;
    size_t padding = padding_to(mapping->raw, alignment);
    mapping->raw_size = raw_size;
    mapping->base = (char *)mapping->raw + padding;
    mapping->device_base = (char *)device_pointer + padding;
    return PINPOOL_OK;
}

static pinpool_status hostalloc_pin(struct source *source, size_t size, size_t alignment,
                                    struct mapping *mapping)
{
    pinpool_status status = pp_gpu_load();
    if (status == PINPOOL_OK && !source->device.context)
        status = pp_gpu_open_device(source->wanted_device, &source->device);
    if (status != PINPOOL_OK)
        return status;
    /* Drivers align a large allocation to 2 MiB, without promising to, and a small one to 512. */
    if (size >= GRANULE_BYTES) {
        status = pin_raw(source, size, alignment, mapping);
        if (status != PINPOOL_OK || mapping->base == mapping->raw)
            return status;
        status = hostalloc_unpin(source, mapping);
    }
    return status == PINPOOL_OK ? pin_raw(source, size + alignment, alignment, mapping) : status;
}

const struct source_ops pp_hostalloc_ops = {
    .unpin_waits_for_gpu = true,
    .pin = hostalloc_pin,
    .unpin = hostalloc_unpin,
};
