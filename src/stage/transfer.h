/*
 * One staged copy. The run of its pieces goes round a ring of pinned slices.
 *
 * On the host's side the run is cut into grains, which the caller and its helpers fill or empty. On
 * the GPU's side it is cut into steps, which only the caller enqueues, on its own stream. Steps are
 * small at both ends of the run, where one side waits for the other, and large between.
 */
#ifndef PINPOOL_STAGE_TRANSFER_H
#define PINPOOL_STAGE_TRANSFER_H

#include "stage/pieces.h"
#include "stage/slices.h"
#include "stage/staging.h"

struct transfer;

/* Puts a part at a place in the ring, and shortens it to what it got if it fails. */
typedef pinpool_status (*part_filler)(struct transfer *transfer, char *place, struct part *part);

/* The caller sets the first group, and zeroes the rest. */
struct transfer {
    pinpool_pool *pool;
    part_filler fill; /* NULL for a download */
    void *file;       /* the filler's own, if it reads one */
    struct pieces pieces;
    bool is_batch;
    bool needs_no_budget; /* then ordinary memory stands in for slices that the pool refuses */
    bool stands_in;       /* for CUDA's own copy: it never waits at the budget */
    bool completes;       /* an upload returns only when it is on the device */
    size_t failed_piece;  /* NO_PIECE, until one is to blame for a failure */

    struct polling polling; /* spans the whole call */
    struct staging *staging;
    struct slices slices;
    size_t grain; /* 0 until the copy begins */

    /* The earliest failure. Every byte of the run before arrived is on its way. */
    struct spinlock lock; /* RANK_TRANSFER: guards writes to the rest */
    _Atomic size_t arrived;
    pinpool_status status;
    char message[400];
};

/* The part_filler for pieces in memory. */
pinpool_status pp_transfer_fill_from_memory(struct transfer *transfer, char *place,
                                            struct part *part);
/*
 * Waits for the stream if this thread has an interrupt check. The check could begin another copy,
 * so it never runs inside one, and after this the waits there are all short.
 */
pinpool_status pp_transfer_await_earlier_work(const struct transfer *transfer, gpu_stream stream);
/* Needs pp_gpu_enter_for. The stream is not capturing. */
pinpool_status pp_transfer_run(struct transfer *transfer, gpu_stream stream);

#endif
