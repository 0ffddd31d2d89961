/* How large a new chunk should be, before the budget and the driver have their say. */
#ifndef PINPOOL_BACKING_CHUNK_POLICY_H
#define PINPOOL_BACKING_CHUNK_POLICY_H

#include "base/util.h"

#define MAX_SHARED_CHUNK (64 * MIB)
/* More idle memory than this is unpinned before the pool grows. */
#define MAX_IDLE_BEFORE_GROWTH (64 * MIB)

/* What a pool knows when it grows. A chunk that is named here was too small for the request. */
struct chunk_history {
    size_t pinned;
    size_t released; /* the largest chunk unpinned to make way for this request, or 0 */
    size_t stranded; /* the largest idle chunk that should go but must stay for now, or 0 */
    size_t leftover; /* the free bytes of the chunks that are in use */
    bool is_at_peak; /* more is in use than whenever it grew before, so blocks are being kept */
};

size_t pp_chunk_size_for(size_t request, struct chunk_history history);

#endif
