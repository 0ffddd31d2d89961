/*
 * Finding the memory that holds nothing but withheld blocks, in units that can be unpinned: a
 * chunk, or granules of a range. The caller owns every withheld block.
 */
#ifndef PINPOOL_ARENA_WITHHELD_UNITS_H
#define PINPOOL_ARENA_WITHHELD_UNITS_H

#include "arena/heap.h"

/* Needs the heap's lock. Whether no block but withheld ones is in use in a unit of the extent's. */
bool pp_heap_is_in_unused_unit(const struct heap *heap, const struct extent *extent);

/*
 * Makes one withheld extent of such a unit, with a use of the caller's, and detaches it if it is a
 * chunk. NULL if there is none. Adds to *added_bytes what the withheld blocks' sizes have gained.
 * For a range, the caller runs one change at a time.
 */
struct extent *pp_heap_take_withheld(struct heap *heap, size_t *added_bytes);

#endif
