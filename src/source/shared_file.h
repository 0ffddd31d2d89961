/* A channel's memory: a file with no name, whose ranges the channel's pools map as their chunks. */
#ifndef PINPOOL_SOURCE_SHARED_FILE_H
#define PINPOOL_SOURCE_SHARED_FILE_H

#include "base/forks.h"
#include "base/list.h"
#include "base/lock.h"

#include <pinpool.h>

struct shared_file {
    int file;
    size_t fixed_size;             /* of its one range; 0 if it grows */
    bool lacks_holes;              /* as under gVisor: only the pages at its end can go back */
    _Atomic size_t withheld_count; /* of ranges that are unmapped, and kept for forked children */
    struct lock lock;              /* RANK_SHARED_FILE: guards the rest */
    struct list ranges;            /* that are mapped or withheld, in the file's order */
    size_t length;
};

/* Close it after a failure too. */
pinpool_status pp_shared_file_open(struct shared_file *shared, size_t fixed_size);
void pp_shared_file_close(struct shared_file *shared);

/* Maps the first unused range of that size, which is whole granules. */
pinpool_status pp_shared_file_map(struct shared_file *shared, size_t size, void **base);
/* A file that grows also gives the range's pages back, whoever else has it mapped. */
void pp_shared_file_unmap(struct shared_file *shared, void *base);
/* Once it is unmapped, the range keeps its pages for the children of that lifetime. */
void pp_shared_file_withhold(struct shared_file *shared, void *base, struct lifetime lifetime);
/* Gives back the withheld ranges whose children have exited. */
void pp_shared_file_review(struct shared_file *shared);
/* The bytes that no range has, and that cannot go back until a later range does. */
size_t pp_shared_file_stranded(struct shared_file *shared);
/* address is in a mapped range. */
uint64_t pp_shared_file_offset(struct shared_file *shared, const void *address);

#endif
