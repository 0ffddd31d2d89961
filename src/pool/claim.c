#include "pool/claim.h"

#include "base/clock.h"

#define FIRST_STAY (20 * MILLISECOND)
#define LONGEST_STAY (640 * MILLISECOND)

static bool claim_next_place(struct claim_schedule *schedule, struct heap *heap,
                             const struct shape *shape, size_t budget)
{
    uint64_t staying = schedule->among_live ? BLOCK_HELD : BLOCK_HELD | BLOCK_LIVE;
    bool claimed = pp_forecast_claim(heap, shape, staying, budget, schedule->next_place);
    schedule->next_place = claimed ? schedule->next_place + 1 : 0;
    return claimed;
}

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
    bool claimed = claim_next_place(schedule, heap, shape, budget);
    if (!claimed && patient && !schedule->among_live) {
        schedule->among_live = true;
        claimed = claim_next_place(schedule, heap, shape, budget);
    }
    schedule->among_live &= claimed;
}
