/*
 * Faults in a download's target that was never touched, on several threads. One fault at a time,
 * inside the copy, would be most of its cost. The program's bytes stay as they are.
 */
#ifndef PINPOOL_STAGE_POPULATE_H
#define PINPOOL_STAGE_POPULATE_H

#include "stage/thread_pool.h"

/* Does nothing if the target is small, or its middle is resident. */
void pp_populate_if_fresh(struct thread_pool *threads, unsigned helpers, char *target, size_t size);

#endif
