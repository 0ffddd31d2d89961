/*
 * Faults in a download's targets that were never touched, on several threads. One fault at a time,
 * inside the copy, would be most of its cost. The program's bytes stay as they are.
 */
#ifndef PINPOOL_STAGE_POPULATE_H
#define PINPOOL_STAGE_POPULATE_H

#include "stage/pieces.h"
#include "stage/thread_pool.h"

/* It leaves out a piece that is small, or whose middle is resident. */
void pp_populate(struct thread_pool *threads, unsigned helpers, const struct pieces *pieces);

#endif
