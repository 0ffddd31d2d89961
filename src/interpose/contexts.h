/*
 * A pool for each of the program's contexts, which ends with it, as CUDA's own pinned memory does.
 * Only a thread that may use a context uses its pool, so no pool is destroyed under a call.
 */
#ifndef PINPOOL_INTERPOSE_CONTEXTS_H
#define PINPOOL_INTERPOSE_CONTEXTS_H

#include "interpose/driver.h"

#include <pinpool.h>

/* CUDA cuts an allocation of this size from memory that it has pinned already. */
enum { SMALL_BYTES = 64 };

/* The pool of the thread's context. NULL if it has none, or none can be made. */
pinpool_pool *current_pool(void);
/* Destroys the pools of primary contexts that were reset or released. */
void drop_ended_pools(void);

/* Remembers the flags of a block that the program gets. False if memory ran out. */
bool note_block(const pinpool_block *block, unsigned flags);
/* Gives a noted block's flags and context, and forgets it if told to. NULL if it is not noted. */
CUcontext find_note(const pinpool_block *block, bool forgets, unsigned *flags);

#endif
