/*
 * Copies between a slice and the program's memory.
 *
 * Streaming stores save reading the target first, but lose what a cache would have kept. Streaming
 * from several pages at once gains a fifth on a Xeon, and loses a third on an EPYC. So some rounds
 * of large copies try each method in turn, on the real work, and the rest use the fastest.
 */
#ifndef PINPOOL_STAGE_HOST_COPY_H
#define PINPOOL_STAGE_HOST_COPY_H

#include "base/util.h"

enum copy_method { COPY_PLAINLY, COPY_BY_STREAMING, COPY_BY_PAGE_GROUPS, COPY_METHODS };
enum { COPIES_PER_RUN = 64, COPIES_PER_ROUND = 3 * COPY_METHODS * COPIES_PER_RUN };

/* One for each direction. Starts as {0}. */
struct copier {
    _Atomic unsigned copies;
    /* Of the last trial. Unlike a sum of times, a sum of speeds hardly feels one stalled copy. */
    _Atomic uint64_t speeds[COPY_METHODS];
};

/* The copy is one of several that move whole bytes together. */
void pp_host_copy(struct copier *copier, char *to, const char *from, size_t size, size_t whole);
/* The fastest so far. */
enum copy_method pp_copier_choice(const struct copier *copier);
/* Where the processor has no streaming stores, every method is memcpy. */
void pp_host_copy_by(enum copy_method method, char *to, const char *from, size_t size);

#endif
