/*
 * Copies between a slice and the program's memory.
 *
 * Streaming stores save reading the target first, but lose what a cache would have kept. Which wins
 * depends on the processor, its C library and the load, so the first large copies try both in turn,
 * on the real work, and the rest use the faster.
 */
#ifndef PINPOOL_STAGE_HOST_COPY_H
#define PINPOOL_STAGE_HOST_COPY_H

#include "base/util.h"

enum copy_method { COPY_PLAINLY, COPY_BY_STREAMING, COPY_METHODS };
enum { COPY_TRIALS = 512 };

/* One for each direction. Starts as {0}. */
struct copier {
    _Atomic unsigned trials;
    _Atomic uint64_t nanoseconds[COPY_METHODS];
    _Atomic uint64_t bytes[COPY_METHODS];
};

void pp_host_copy(struct copier *copier, char *to, const char *from, size_t size);
/* The faster so far. */
enum copy_method pp_copier_choice(const struct copier *copier);
/* Where the processor has no streaming stores, both methods are memcpy. */
void pp_host_copy_by(enum copy_method method, char *to, const char *from, size_t size);

#endif
