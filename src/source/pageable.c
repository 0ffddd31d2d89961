/* Plain memory, for hosts with no GPU. */
#include "source/source.h"

#include "base/error.h"
#include "base/util.h"

#include <sys/mman.h>

static pinpool_status pageable_pin(struct source *source, size_t size, size_t alignment,
                                   struct mapping *mapping)
{
    (void)source;
    /* The padding is never touched, so it costs address space alone. */
    if (size >= GRANULE_BYTES)
        alignment = GRANULE_BYTES;
    size_t raw_size = size + alignment - PAGE_BYTES;
    void *raw = mmap(NULL, raw_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return FAIL(PINPOOL_ERR_NO_MEMORY, "the kernel refused to map %s of host memory",
                    BYTES(size));
    *mapping = (struct mapping){
        .base = (char *)raw + padding_to(raw, alignment),
        .size = size,
        .raw = raw,
        .raw_size = raw_size,
    };
    return PINPOOL_OK;
}

static pinpool_status pageable_unpin(struct source *source, const struct mapping *mapping)
{
    (void)source;
    if (munmap(mapping->raw, mapping->raw_size) != 0)
        return FAIL(PINPOOL_ERR_NO_MEMORY, "the kernel refused to unmap host memory");
    return PINPOOL_OK;
}

const struct source_ops pp_pageable_ops = {
    .unpin_waits_for_gpu = false,
    .pin = pageable_pin,
    .unpin = pageable_unpin,
};
