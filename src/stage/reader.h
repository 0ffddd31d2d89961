/* Reading a file's bytes into slices, from several threads. */
#ifndef PINPOOL_STAGE_READER_H
#define PINPOOL_STAGE_READER_H

#include "stage/transfer.h"

/* One of direct and buffered is the program's descriptor. The other is opened, which may be -1. */
struct reader {
    uint64_t offset;
    int direct;
    int buffered;
    int opened;
    atomic_bool direct_was_refused;
};

pinpool_status pp_reader_open(struct reader *reader, int file, uint64_t offset, bool wants_direct);
void pp_reader_close(struct reader *reader);
/* A part_filler. The transfer's source is a reader, and its skew is the offset in a page. */
pinpool_status pp_reader_fill(struct transfer *transfer, char *slice, struct part *part,
                              size_t *start);

#endif
