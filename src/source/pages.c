#include "source/pages.h"

#include "base/error.h"
#include "base/shared_map.h"
#include "source/touch.h"

#include <sys/mman.h>

static pinpool_status map_range(struct shared_file *file, size_t size, void **base)
{
    if (!file) {
        *base = pp_shared_map(-1, 0, size, 0);
        return *base == MAP_FAILED ? pp_refused_mapping(size) : PINPOOL_OK;
    }
    if (file->fixed_size && size != file->fixed_size) /* a second try, after the driver refused */
        return pp_gpu_refused_pin(file->fixed_size);
    return pp_shared_file_map(file, size, base);
}

pinpool_status pp_pages_map_shared(struct source *source, size_t size, struct mapping *mapping)
{
    void *base = NULL;
    pinpool_status status = map_range(source->shared_file, size, &base);
    if (status != PINPOOL_OK)
        return status;
    pp_placement_apply(&source->placement, base, size);
    pp_touch_shared(base, size);
    *mapping = (struct mapping){.base = base, .size = size, .raw = base, .raw_size = size};
    return PINPOOL_OK;
}

pinpool_status pp_pages_map_private(struct source *source, size_t size, size_t alignment,
                                    struct mapping *mapping)
{
    /* The padding is never touched, so it costs address space alone. */
    if (size >= GRANULE_BYTES)
        alignment = GRANULE_BYTES;
    size_t raw_size = size + alignment - PAGE_BYTES;
    void *raw;
    struct excluded *excluded = NULL;
    if (source->excludes_children) {
        pinpool_status status = pp_excluded_map(raw_size, &raw, &excluded);
        if (status != PINPOOL_OK)
            return status;
    } else {
        raw = mmap(NULL, raw_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (raw == MAP_FAILED)
            return pp_refused_mapping(size);
    }
    pp_placement_apply(&source->placement, raw, raw_size);
    *mapping = (struct mapping){
        .base = (char *)raw + padding_to(raw, alignment),
        .size = size,
        .raw = raw,
        .raw_size = raw_size,
        .excluded = excluded,
    };
    return PINPOOL_OK;
}

pinpool_status pp_pages_unmap(struct source *source, const struct mapping *mapping)
{
    if (source->shared_file)
        pp_shared_file_unmap(source->shared_file, mapping->raw);
    else if ((mapping->excluded ? pp_excluded_unmap(mapping->excluded)
                                : munmap(mapping->raw, mapping->raw_size)) != 0)
        return FAIL(PINPOOL_ERR_NO_MEMORY, "the kernel refused to unmap host memory");
    return PINPOOL_OK;
}
