/* Memory from the kernel, on the source's node: anonymous, or of its shared file. */
#ifndef PINPOOL_SOURCE_PAGES_H
#define PINPOOL_SOURCE_PAGES_H

#include "source/source.h"

/* Aligned to a granule, and touched. Without a shared file it needs no descriptor. */
pinpool_status pp_pages_map_shared(struct source *source, size_t size, struct mapping *mapping);
pinpool_status pp_pages_map_private(struct source *source, size_t size, size_t alignment,
                                    struct mapping *mapping);
pinpool_status pp_pages_unmap(struct source *source, const struct mapping *mapping);

#endif
