/* The fast source where it works, chosen at each pin so that making a pool needs no driver. */
#include "source/source.h"

/* hostalloc's device address is always its host address, and programs count on that. */
const char *pp_why_driver_cannot_share(void)
{
    if (pp_gpu_check_registering("shared") != PINPOOL_OK)
        return "the driver does not allow cudaHostRegister";
    if (!pp_gpu_uses_registered_addresses())
        return "the GPU cannot use registered memory at its host address";
    return NULL;
}

/* If both fail the host is short of memory, and neither is to blame. */
static pinpool_status either_pin(struct source *source, size_t size, size_t alignment,
                                 struct mapping *mapping)
{
    pinpool_status status = pp_source_use_device(source);
    if (status != PINPOOL_OK)
        return status;
    const char *why_not = source->why_not_shared;
    why_not = why_not ? why_not : pp_why_driver_cannot_share();
    if (!why_not && pp_shared_ops.pin(source, size, alignment, mapping) == PINPOOL_OK)
        return PINPOOL_OK;
    *mapping = (struct mapping){0};
    status = pp_hostalloc_ops.pin(source, size, alignment, mapping);
    if (status == PINPOOL_OK)
        source->why_not_shared = why_not ? why_not : "registering shared memory has failed";
    return status;
}

static pinpool_status either_unpin(struct source *source, const struct mapping *mapping)
{
    return (mapping->is_registered ? pp_shared_ops : pp_hostalloc_ops).unpin(source, mapping);
}

const struct source_ops pp_shared_or_hostalloc_ops = {
    .unpin_waits_for_gpu = true,
    .ends_with_context = true,
    .is_shared_with_children = true,
    .pin = either_pin,
    .unpin = either_unpin,
};
