/*
 * The register and shared sources: the kernel's huge pages, touched by several threads and then
 * given to cudaHostRegister. Most of a pin's time goes to clearing pages, which cudaHostAlloc does
 * on one thread and under CUDA's lock.
 */
#include "source/pages.h"
#include "source/touch.h"

#include <sys/mman.h>

static pinpool_status register_check(struct source *source)
{
    return pp_gpu_check_registering(pp_source_name(source->kind));
}

static pinpool_status register_pin(struct source *source, size_t size, size_t alignment,
                                   struct mapping *mapping)
{
    pinpool_status status = pp_source_use_device(source);
    bool is_shared = pp_source_is_shared_with_children(source);
    size_t pages = round_up(size, PAGE_BYTES);
    if (status == PINPOOL_OK)
        status = is_shared ? pp_pages_map_shared(source, size, mapping)
                           : pp_pages_map_private(source, size, alignment, mapping);
    if (status != PINPOOL_OK)
        return status;
    if (!is_shared) {
        (void)madvise(mapping->base, pages, MADV_HUGEPAGE); /* without them it is only slower */
        pp_touch(mapping->base, pages);
    }
    mapping->is_registered = true;
    void *device_pointer = NULL;
    status = pp_gpu_register(&source->device, mapping->base, pages, &device_pointer);
    mapping->device_base = device_pointer;
    if (status != PINPOOL_OK)
        (void)pp_pages_unmap(source, mapping);
    return status;
}

/* The pin is gone, so a refused munmap must not put the chunk back in use. */
static pinpool_status register_unpin(struct source *source, const struct mapping *mapping)
{
    pinpool_status status =
        pp_source_is_lost(source) ? PINPOOL_OK : pp_gpu_unregister(&source->device, mapping->base);
    if (status == PINPOOL_OK)
        (void)pp_pages_unmap(source, mapping);
    return status;
}

const struct source_ops pp_register_ops = {
    .unpin_waits_for_gpu = true,
    .ends_with_context = true,
    .check = register_check,
    .pin = register_pin,
    .unpin = register_unpin,
};

const struct source_ops pp_shared_ops = {
    .unpin_waits_for_gpu = true,
    .ends_with_context = true,
    .is_shared_with_children = true,
    .check = register_check,
    .pin = register_pin,
    .unpin = register_unpin,
};
