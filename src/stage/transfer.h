/*
 * One staged copy. The run of its pieces is cut into parts of a slice's size, which the workers
 * take in order.
 *
 * Each worker has two slices, and works on one while the GPU copies the other. All copies go on one
 * copy stream, which first waits for the caller's stream, and which that stream then waits for. So
 * helpers never name the caller's stream, which may be one that only the caller's thread can name.
 */
#ifndef PINPOOL_STAGE_TRANSFER_H
#define PINPOOL_STAGE_TRANSFER_H

#include "stage/pieces.h"
#include "stage/staging.h"

struct transfer;

/* Puts a part at the start of a slice, and shortens it to what it got if it fails. */
typedef pinpool_status (*part_filler)(struct transfer *transfer, char *slice, struct part *part);

/* The caller sets the first group, and zeroes the rest. */
struct transfer {
    pinpool_pool *pool;
    part_filler fill; /* NULL for a download */
    void *source;     /* the filler's own */
    struct pieces pieces;
    bool is_batch;       /* then ordinary memory stands in for slices that the pool refuses */
    size_t failed_piece; /* NO_PIECE, until one is to blame for a failure */

    struct polling polling; /* spans the whole call */
    struct device_state *device_state;
    struct copy_stream *copy_stream;
    struct slices slices;
    _Atomic size_t parts_taken;
    atomic_bool copies_have_begun;

    /* The earliest failure. Every byte of the run before arrived is on its way. */
    struct spinlock lock; /* RANK_TRANSFER: guards writes to the rest */
    _Atomic size_t arrived;
    pinpool_status status;
    char message[400];
};

/* The part_filler for pieces in memory. */
pinpool_status pp_transfer_fill_from_memory(struct transfer *transfer, char *slice,
                                            struct part *part);
/*
 * Waits for the stream if this thread has an interrupt check. A wait inside CUDA cannot be
 * interrupted, and after this one those are all short.
 */
pinpool_status pp_transfer_await_earlier_work(const struct transfer *transfer, gpu_stream stream);
/* The stream is not capturing, and the thread has a context if the stream needs one. */
pinpool_status pp_transfer_run(struct transfer *transfer, gpu_stream stream);

#endif
