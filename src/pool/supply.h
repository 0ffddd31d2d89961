/*
 * Pins and unpins a pool's chunks, within its budget.
 *
 * Only the holder of the growth lock pins, so threads that miss together share one new chunk, and
 * the budget needs no other guard. Unpinning can wait for the whole GPU, so it runs with no lock:
 * the chunks are first detached from the heap, and count as pinned until they are gone.
 */
#ifndef PINPOOL_POOL_SUPPLY_H
#define PINPOOL_POOL_SUPPLY_H

#include "arena/heap.h"
#include "arena/size_class.h"
#include "pool/options.h"

struct supply {
    struct lock growth_lock; /* RANK_GROWTH: guards pinning, and so every rise of pinned_bytes */
    struct source source;
    struct heap *heap;
    size_t budget;
    bool shrink_before_growth;
    bool debug;
    _Atomic size_t pinned_bytes;
    _Atomic size_t peak_bytes;
    _Atomic size_t reserved_bytes;
    _Atomic uint64_t total_bytes;
    _Atomic uint64_t pin_calls;
    _Atomic uint64_t unpin_calls;
};

/* One request's progress toward a new chunk. */
struct growth {
    bool may_unpin;
    bool overtaking; /* so it leaves as much of the budget as it can to those ahead */
    bool uses_in_flight;
    size_t largest_released;
    bool pinned;         /* by the last step */
    struct list surplus; /* what the last step wants unpinned before the next */
};

pinpool_status pp_supply_init(struct supply *supply, const struct settings *settings,
                              struct heap *heap);
/* Unpins every chunk. One that the driver refuses to unpin is reported and abandoned. */
pinpool_status pp_supply_destroy(struct supply *supply);

/* Needs the growth lock. Pins a chunk, or names a surplus, or does neither: that is the budget. */
pinpool_status pp_supply_grow(struct supply *supply, const struct shape *shape,
                              struct growth *growth);
/* Empties chunks. One that the driver refuses to unpin is reported, and returns to the heap. */
pinpool_status pp_supply_unpin(struct supply *supply, struct list *chunks);

pinpool_status pp_supply_trim(struct supply *supply, size_t keep_bytes);
pinpool_status pp_supply_reserve(struct supply *supply, size_t bytes);
void pp_supply_reset_peak(struct supply *supply);
/* BUDGET, with a message, if size alone is more than the budget. */
pinpool_status pp_supply_check_size(const struct supply *supply, size_t size);

#endif
