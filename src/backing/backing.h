/*
 * Pins and unpins a pool's memory, within its budget: as chunks, or as the granules of one range.
 *
 * Only the holder of the growth lock pins, so threads that miss together share what it gets, and
 * the budget needs no other guard.
 */
#ifndef PINPOOL_BACKING_BACKING_H
#define PINPOOL_BACKING_BACKING_H

#include "arena/fit.h"
#include "arena/range.h"
#include "config/options.h"
#include "trace/trace.h"

struct backing {
    struct lock growth_lock; /* RANK_GROWTH: guards pinning, and so every rise of pinned_bytes */
    _Atomic unsigned growers_waiting;
    const struct backing_ops *ops;
    struct source source;
    struct heap *heap;
    struct trace *trace;    /* the pool's, or NULL */
    struct backing *lender; /* which has adopted this one's bytes, and hears of each unpin */
    size_t max_pinned;
    size_t ceiling;     /* max_pinned; or the host's memory, if live demand may overdraw that */
    size_t peak_in_use; /* of the heap, when it grew; the growth lock guards it */
    bool shrink_before_growth;
    bool debug;
    _Atomic size_t pinned_bytes;
    _Atomic size_t peak_bytes;
    _Atomic size_t reserved_bytes;
    _Atomic size_t adopted_bytes; /* among the pinned, but not in the heap */
    _Atomic uint64_t total_bytes;
    _Atomic uint64_t pin_calls;
    _Atomic uint64_t unpin_calls;
    struct range range; /* open from the first pin on, if the source maps granules */
};

/* One request's progress toward more memory. */
struct growth {
    struct shape shape;      /* of a block; or only the size of a reserve or a channel */
    struct earmark *earmark; /* a waiter's, or NULL */
    size_t limit;            /* on pinned_bytes: max_pinned, or more in an overdraft */
    bool may_unpin;
    bool is_exact; /* it pins no room for later requests */
    bool gpu_may_be_busy;
    int64_t waited; /* in nanoseconds, and how long it may in all; 0 if nothing is pending */
    int64_t may_wait;
    size_t largest_released;
    bool pinned;         /* by the last step */
    struct list surplus; /* the chunks that the last step wants unpinned before the next */
};

/* Needs the growth lock. Pins, or names a surplus, or does neither: that is the budget. */
typedef pinpool_status growth_step(struct backing *backing, struct growth *growth);

struct backing_ops {
    growth_step *grow;
    growth_step *reserve;
    /* Pins nothing, but unpins idle memory if that gives the headroom. */
    growth_step *make_headroom;
    /* keep_bytes is beside the reserve. */
    pinpool_status (*trim)(struct backing *backing, size_t keep_bytes);
    /* Takes what pp_heap_take_withheld gave. After a failure that is in the heap again. */
    pinpool_status (*unpin_withheld)(struct backing *backing, struct extent *unit);
    pinpool_status (*release)(struct backing *backing);
};

extern const struct backing_ops pp_chunk_backing;
extern const struct backing_ops pp_range_backing;

pinpool_status pp_backing_init(struct backing *backing, const struct settings *settings,
                               const struct host_facts *host, struct heap *heap);
/* Unpins everything. What the driver refuses to unpin is reported and abandoned. */
pinpool_status pp_backing_destroy(struct backing *backing);

/* What the heap may have. */
static inline size_t backing_own_budget(const struct backing *backing)
{
    return less(backing->max_pinned, backing->adopted_bytes);
}

static inline bool backing_may_overdraw(const struct backing *backing)
{
    return backing->ceiling > backing->max_pinned;
}

static inline size_t backing_overdraft(const struct backing *backing)
{
    return less(backing->pinned_bytes, backing->max_pinned);
}

static inline void backing_lock_for_growth(struct backing *backing)
{
    backing->growers_waiting++;
    lock_acquire(&backing->growth_lock);
    backing->growers_waiting--;
}

/* Lets the threads that wait for the growth lock have it first. */
void pp_backing_yield(const struct backing *backing);

/* For a range. Unmaps a few idle granules of that age. Lowers *wanted, to 0 if none is left. */
pinpool_status pp_backing_unmap_batch(struct backing *backing, size_t *wanted, unsigned age);
/* Empties chunks. One that the driver refuses to unpin is reported, and returns to the heap. */
pinpool_status pp_backing_unpin(struct backing *backing, struct list *chunks);

/* For an elastic channel's pools, which never grow by themselves. */
pinpool_status pp_backing_add_chunk(struct backing *backing, size_t size);

pinpool_status pp_backing_trim(struct backing *backing, size_t keep_bytes);
/* Counts memory that is pinned elsewhere, and ends that. For a range it is whole granules. */
growth_step pp_backing_adopt;
void pp_backing_disown(struct backing *backing, size_t bytes);
/* What must yet be pinned for a reserve of that size. */
size_t pp_backing_reserve_lacks(struct backing *backing, size_t bytes);
void pp_backing_reset_peak(struct backing *backing);
/* BUDGET, with a message, if size alone is more than the ceiling. */
pinpool_status pp_backing_check_size(const struct backing *backing, size_t size);

/* For the two kinds of backing. */

/* What the budget and earlier waiters leave to be pinned. */
static inline size_t backing_headroom(const struct backing *backing, const struct growth *growth)
{
    return pp_heap_open_headroom(backing->heap, less(growth->limit, backing->pinned_bytes),
                                 growth->shape.arrival);
}

/* started is when the call to the source began. */
void pp_backing_count_pin(struct backing *backing, size_t size, int64_t started);
void pp_backing_count_unpin(struct backing *backing, size_t size, int64_t started);
/* Before the heap gets memory, and before it is unpinned, when its addresses are still ours. */
void pp_backing_begin_use(const struct backing *backing, char *base, size_t size);
void pp_backing_end_use(const struct backing *backing, char *base, size_t size);

#endif
