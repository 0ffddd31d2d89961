/* Plain memory, for hosts with no GPU. */
#include "source/pages.h"

static pinpool_status pageable_pin(struct source *source, size_t size, size_t alignment,
                                   struct mapping *mapping)
{
    return source->shared_file ? pp_pages_map_shared(source, size, mapping)
                               : pp_pages_map_private(source, size, alignment, mapping);
}

const struct source_ops pp_pageable_ops = {
    .pin = pageable_pin,
    .unpin = pp_pages_unmap,
};
