/* Mapping a file that processes share. */
#ifndef PINPOOL_BASE_SHARED_MAP_H
#define PINPOOL_BASE_SHARED_MAP_H

#include <pinpool.h>

/*
 * As mmap with MAP_SHARED and flags, but on a granule where it can, which huge pages need. A file
 * of -1 gives new memory, which always is on one.
 */
void *pp_shared_map(int file, size_t offset, size_t size, int flags);
/* The error for an mmap that has failed. */
pinpool_status pp_refused_mapping(size_t size);

#endif
