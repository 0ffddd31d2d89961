/*
 * Pins and unpins a pool's memory, within its budget: as chunks, or as the pieces of one range.
 *
 * Only the holder of the growth lock pins, so threads that miss together share what it gets, and
 * the budget needs no other guard.
 */
#ifndef PINPOOL_POOL_SUPPLY_H
#define PINPOOL_POOL_SUPPLY_H

#include "arena/range.h"
#include "pool/options.h"
#include "trace/trace.h"

struct supply {
    struct lock growth_lock; /* RANK_GROWTH: guards pinning, and so every rise of pinned_bytes */
    _Atomic unsigned growers_waiting;
    const struct supply_ops *ops;
    struct source source;
    struct heap *heap;
    struct trace *trace; /* the pool's, or NULL */
    size_t budget;
    bool shrink_before_growth;
    bool debug;
    _Atomic size_t pinned_bytes;
    _Atomic size_t peak_bytes;
    _Atomic size_t reserved_bytes;
    _Atomic size_t adopted_bytes; /* among the pinned, but not in the heap */
    _Atomic uint64_t total_bytes;
    _Atomic uint64_t pin_calls;
    _Atomic uint64_t unpin_calls;
    struct range range; /* open from the first pin on, if the source maps pieces */
};

/* One request's progress toward more memory. */
struct growth {
    bool may_unpin;
    bool overtaking; /* so it leaves as much of the budget as it can to those ahead */
    bool uses_in_flight;
    int64_t waited; /* in nanoseconds, and how long it may in all; 0 if nothing is pending */
    int64_t may_wait;
    size_t largest_released;
    bool pinned;         /* by the last step */
    struct list surplus; /* the chunks that the last step wants unpinned before the next */
};

struct supply_ops {
    /* Needs the growth lock. Pins, or names a surplus, or does neither: that is the budget. */
    pinpool_status (*grow)(struct supply *supply, const struct shape *shape, struct growth *growth);
    /* keep_bytes is beside the reserve. */
    pinpool_status (*trim)(struct supply *supply, size_t keep_bytes);
    pinpool_status (*reserve)(struct supply *supply, size_t bytes);
    pinpool_status (*release)(struct supply *supply);
};

extern const struct supply_ops pp_chunk_supply;
extern const struct supply_ops pp_range_supply;

pinpool_status pp_supply_init(struct supply *supply, const struct settings *settings,
                              const struct host_facts *host, struct heap *heap);
/* Unpins everything. What the driver refuses to unpin is reported and abandoned. */
pinpool_status pp_supply_destroy(struct supply *supply);

/* What the heap may have. */
static inline size_t supply_own_budget(const struct supply *supply)
{
    return supply->budget - supply->adopted_bytes;
}

static inline void supply_lock_for_growth(struct supply *supply)
{
    supply->growers_waiting++;
    lock_acquire(&supply->growth_lock);
    supply->growers_waiting--;
}

/* For a range. Unmaps a few idle pieces of that age, and lowers *wanted: to 0 if there are none. */
pinpool_status pp_supply_unmap_batch(struct supply *supply, size_t *wanted, unsigned age);
/* Empties chunks. One that the driver refuses to unpin is reported, and returns to the heap. */
pinpool_status pp_supply_unpin(struct supply *supply, struct list *chunks);

pinpool_status pp_supply_trim(struct supply *supply, size_t keep_bytes);
pinpool_status pp_supply_reserve(struct supply *supply, size_t bytes);
void pp_supply_reset_peak(struct supply *supply);
/* BUDGET, with a message, if size alone is more than the budget. */
pinpool_status pp_supply_check_size(const struct supply *supply, size_t size);

/* For the two kinds of supply. */

static inline size_t supply_headroom(const struct supply *supply)
{
    return supply->budget - supply->pinned_bytes;
}

pinpool_status pp_supply_refuse_reserve(const struct supply *supply, size_t missing);
/* started is when the call to the source began. */
void pp_supply_count_pin(struct supply *supply, size_t size, int64_t started);
void pp_supply_count_unpin(struct supply *supply, size_t size, int64_t started);
/* Before the heap gets memory, and before it is unpinned, when its addresses are still ours. */
void pp_supply_begin_use(const struct supply *supply, char *base, size_t size);
void pp_supply_end_use(const struct supply *supply, char *base, size_t size);

#endif
