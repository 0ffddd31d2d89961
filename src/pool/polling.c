#include "pool/polling.h"

#include "base/interrupt.h"
#include "pool/pool.h"

struct polling pp_polling_begin(pinpool_pool *pool, const char *what, int64_t deadline)
{
    uint64_t cancellations = pool->budget.queue.cancellations;
    pool->long_calls++;
    return (struct polling){pool, what, deadline, true, .cancellations = cancellations};
}

void pp_polling_end(const struct polling *polling)
{
    polling->pool->long_calls--;
}

pinpool_status pp_polling_check(const struct polling *polling)
{
    if (polling->what && polling->pool->budget.queue.cancellations != polling->cancellations)
        return FAIL(PINPOOL_ERR_CANCELLED, "%s was ended by pinpool_cancel_waits", polling->what);
    if (pp_clock_now() >= polling->deadline)
        return PINPOOL_ERR_TIMEOUT;
    return polling->is_interruptible ? pp_interrupt_poll() : PINPOOL_OK;
}

pinpool_status pp_polling_pause(struct polling *polling)
{
    pinpool_status status = pp_polling_check(polling);
    if (status == PINPOOL_OK)
        (polling->spins ? pp_backoff_spin : pp_backoff_pause)(&polling->backoff, polling->deadline);
    return status;
}
