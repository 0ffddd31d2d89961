/*
 * A transfer's ring: slices of one size, from the pool, which its bytes go round. Slices come back
 * by themselves, so the pool counts them as pending from the start, and requests wait for them.
 */
#ifndef PINPOOL_STAGE_SLICES_H
#define PINPOOL_STAGE_SLICES_H

#include "gpu/copy.h"
#include "pool/pool.h"

enum { SLICES_PER_THREAD = 2, MAX_SLICES = MAX_STAGE_THREADS * SLICES_PER_THREAD };

/* Starts as {0}. */
struct slices {
    struct block *blocks[MAX_SLICES];
    char *bases[MAX_SLICES];
    char *ordinary; /* in place of blocks */
    bool is_pinned;
    unsigned count;
    size_t size; /* a power of two */
};

/* Where a byte of the run passes through. */
static inline char *ring_at(const struct slices *slices, size_t offset)
{
    return slices->bases[offset / slices->size % slices->count] + offset % slices->size;
}

/*
 * For so many bytes. Waits only for the first: with fewer slices, a transfer is merely slower. An
 * optional one does not wait, and refuses slices so small that CUDA's own copy would be faster.
 */
pinpool_status pp_slices_take(struct slices *slices, pinpool_pool *pool, size_t bytes,
                              bool is_optional);
/* Two slices of ordinary memory. Giving those back waits for the stream. */
pinpool_status pp_slices_take_ordinary(struct slices *slices, size_t bytes);
/* Gives them back: behind the stream's copies, or at once. There may be none. */
void pp_slices_give_back(struct slices *slices, pinpool_pool *pool, gpu_stream stream,
                         bool are_in_use);

#endif
