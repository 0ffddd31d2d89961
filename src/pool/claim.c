#include "pool/claim.h"

#include "base/clock.h"

#define FIRST_STAY (20 * MILLISECOND)
#define LONGEST_STAY (640 * MILLISECOND)

void pp_claim_update(struct claim_schedule *schedule, struct heap *heap, const struct shape *shape,
                     bool patient, size_t budget)
{
    if (heap_claim_binds(heap, shape)) {
        schedule->until = 0; /* so that it claims as soon as the earlier waiter pauses */
        return;
    }
    int64_t now = pp_clock_now();
    if (now < schedule->until)
        return;
    schedule->stay = schedule->stay ? earlier(2 * schedule->stay, LONGEST_STAY) : FIRST_STAY;
    schedule->until = now + schedule->stay;
    unsigned place = schedule->next_place;
    bool claimed = pp_forecast_claim(heap, shape, BLOCK_LIVE | BLOCK_HELD, budget, place) ||
                   (patient && pp_forecast_claim(heap, shape, BLOCK_HELD, budget, place));
    schedule->next_place = claimed ? place + 1 : 0;
}
