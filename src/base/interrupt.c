#include "base/interrupt.h"

#include "base/clock.h"
#include "base/error.h"

/* A short wait never pays for the check, which may have to take an interpreter's lock. */
#define PERIOD (20 * MILLISECOND)

static _Thread_local struct interrupt {
    int (*check)(void *argument);
    void *argument;
    int64_t due; /* 0 before the first poll */
} interrupt;

void pinpool_set_interrupt(int (*check)(void *argument), void *argument)
{
    interrupt = (struct interrupt){check, argument, 0};
}

bool pp_interrupt_is_set(void)
{
    return interrupt.check != NULL;
}

pinpool_status pp_interrupt_poll(void)
{
    if (!interrupt.check)
        return PINPOOL_OK;
    int64_t now = pp_clock_now();
    if (interrupt.due == 0)
        interrupt.due = now + PERIOD;
    if (now < interrupt.due)
        return PINPOOL_OK;
    /* The check may make calls of its own, with checks of their own. */
    struct interrupt outer = interrupt;
    interrupt.check = NULL;
    bool ends = outer.check(outer.argument);
    interrupt = outer;
    interrupt.due = now + PERIOD;
    return ends ? FAIL(PINPOOL_ERR_CANCELLED, "the wait was interrupted") : PINPOOL_OK;
}
