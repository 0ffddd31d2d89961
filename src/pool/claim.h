/*
 * A waiter's claim on the room that it is waiting for.
 *
 * Without one, later and smaller requests could take each piece of that room as it came back, for
 * ever. But a claim may lie on a stream that is stuck, or on a block whose thread is itself waiting
 * for the claimed pages. So it moves on to the next place after a while, and after the last place
 * it pauses. Each stay, and each pause, is twice as long as the one before, up to a limit.
 */
#ifndef PINPOOL_POOL_CLAIM_H
#define PINPOOL_POOL_CLAIM_H

#include "arena/forecast.h"

/* Starts as {0}. */
struct claim_schedule {
    int64_t stay;
    int64_t until;
    bool among_live; /* it has been through the places that need no free */
    unsigned next_place;
};

/* Call after each failed attempt. Only a patient waiter claims live blocks. */
void pp_claim_update(struct claim_schedule *schedule, struct heap *heap, const struct shape *shape,
                     bool patient, size_t budget);

#endif
