/*
 * The fit search: where a request would fit once blocks have come back. It may visit every block,
 * so it is for requests that have met the budget.
 */
#ifndef PINPOOL_ARENA_FIT_H
#define PINPOOL_ARENA_FIT_H

#include "arena/earmark.h"

/* As staying: only free runs count, and not even a block that lies in a cache. */
#define ALL_BLOCKS UINT64_MAX

struct need {
    struct shape shape;
    bool headroom_only; /* it pins its own memory, so no slot or run can serve it */
    size_t spared;      /* it may not unpin a range's granules below this offset */
    size_t budget;
    bool cannot_grow; /* so nothing that could be unpinned helps it */
};

/*
 * Whether the need could be met, outside earlier earmarks, if every block came back except those
 * with one of the state bits in staying. If so, and earmark is not NULL, that room replaces what it
 * kept. The search prefers room that is in use to room that others could have now.
 */
bool pp_fit_find(struct heap *heap, const struct need *need, uint64_t staying,
                 struct earmark *earmark);
/* Sets BLOCK_OVERDUE in every block that is in use. */
void pp_fit_mark_overdue(struct heap *heap);

#endif
