#include "arena/slab.h"

#include "arena/address_map.h"
#include "arena/extent.h"
#include "arena/size_class.h"

#include <stdlib.h>
#include <string.h>

#define MAX_SLAB_BYTES (64 * KIB)

_Static_assert(MAX_SLAB_BYTES <= ((uint64_t)1 << 32) / MAX_SMALL_SIZE,
               "multiplying by the reciprocal divides every offset exactly");

static size_t slots_per_slab(unsigned size_class)
{
    size_t slots = 64;
    while (slots * size_of_class(size_class) > MAX_SLAB_BYTES)
        slots /= 2;
    return slots;
}

size_t pp_slab_bytes(unsigned size_class)
{
    return slots_per_slab(size_class) * size_of_class(size_class);
}

size_t pp_slab_descriptor_bytes(unsigned size_class)
{
    return sizeof(struct slab) + slots_per_slab(size_class) * sizeof(struct block);
}

struct slab *pp_slab_create(struct arena *arena, unsigned size_class, void *pool)
{
    size_t bytes = pp_slab_descriptor_bytes(size_class);
    struct slab *slab = aligned_alloc(CACHE_LINE, bytes);
    if (!slab)
        return NULL;
    memset(slab, 0, bytes);
    size_t size = size_of_class(size_class);
    slab->reciprocal = (uint32_t)(UINT32_MAX / size + 1);
    slab->slot_count = (uint16_t)slots_per_slab(size_class);
    slab->size_class = (uint16_t)size_class;
    slab->arena = arena;
    for (uint16_t i = 0; i < slab->slot_count; i++) {
        slab->slots[i].capacity = size;
        slab->slots[i].pool = pool;
        slab->slots[i].size_class = slab->size_class;
        slab->slots[i].slot = i;
    }
    return slab;
}

void pp_slab_place(struct slab *slab, struct extent *extent)
{
    char *base = block_base(&extent->block);
    char *device_base = block_device_base(&extent->block);
    for (size_t i = 0; i < slab->slot_count; i++) {
        size_t offset = i * slab->slots[i].capacity;
        block_place(&slab->slots[i], base + offset, device_base ? device_base + offset : NULL);
    }
    STORE_RELAXED(&slab->base, base);
    slab->free_slots = slab_all_slots(slab);
    slab->extent = extent;
    extent->slab = slab;
    pp_map_set_slab(base, extent->block.capacity, slab);
}
