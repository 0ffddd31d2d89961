/*
 * Copies between a slice and the program's memory.
 *
 * Streaming stores save reading the target first, but lose what a cache would have kept. Streaming
 * from several pages at once gains a fifth on a Xeon, and loses a third on an EPYC. So the first
 * large copies try each method in turn, on the real work, and the rest use the fastest.
 */
#ifndef PINPOOL_STAGE_HOST_COPY_H
#define PINPOOL_STAGE_HOST_COPY_H

#include "base/util.h"

enum copy_method { COPY_PLAINLY, COPY_BY_STREAMING, COPY_BY_PAGE_GROUPS, COPY_METHODS };
enum { TRIALS_PER_RUN = 64, COPY_TRIALS = 3 * COPY_METHODS * TRIALS_PER_RUN };

/* One for each direction. Starts as {0}. */
struct copier {
    _Atomic unsigned trials;
    _Atomic uint64_t nanoseconds[COPY_METHODS];
    _Atomic uint64_t bytes[COPY_METHODS];
};

void pp_host_copy(struct copier *copier, char *to, const char *from, size_t size);
/* The fastest so far. */
enum copy_method pp_copier_choice(const struct copier *copier);
/* Where the processor has no streaming stores, every method is memcpy. */
void pp_host_copy_by(enum copy_method method, char *to, const char *from, size_t size);

#endif
