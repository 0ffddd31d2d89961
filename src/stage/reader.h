/* Reading a file's bytes into slices, from several threads. */
#ifndef PINPOOL_STAGE_READER_H
#define PINPOOL_STAGE_READER_H

#include "stage/transfer.h"

#include <pinpool/stage.h>

/* One of direct and buffered is the program's descriptor. The other is opened, which may be -1. */
struct reader {
    int direct;
    int buffered;
    int opened;
    atomic_bool direct_was_refused;
};

pinpool_status pp_reader_open(struct reader *reader, int file, bool wants_direct);
void pp_reader_close(struct reader *reader);
/* Makes the reads the transfer's pieces, and runs it. The stream is not capturing. */
pinpool_status pp_reader_run(struct reader *reader, struct transfer *transfer,
                             const pinpool_read *reads, size_t count, gpu_stream stream);

#endif
