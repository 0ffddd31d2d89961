#include "base/clock.h"

#include "base/cancel.h"
#include "base/util.h"

#include <sched.h>

int64_t pp_clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

struct timespec pp_clock_timespec(int64_t time)
{
    return (struct timespec){.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
}

int64_t pp_clock_deadline(int64_t timeout_ms)
{
    return deadline_after(pp_clock_now(), timeout_ms);
}

void pp_clock_sleep_until(int64_t time)
{
    struct timespec until = pp_clock_timespec(time);
    DEFER_CANCELLATION();
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

int64_t pp_backoff_next(struct backoff *backoff)
{
    int64_t now = pp_clock_now();
    if (backoff->started == 0)
        backoff->started = now;
    int64_t waited = now - backoff->started;
    /* The kernel's timer slack alone is 50 microseconds. */
    if (waited < 100 * MICROSECOND) {
        sched_yield();
        return 0;
    }
    return now + earlier(waited / 16, MILLISECOND);
}

void pp_backoff_pause(struct backoff *backoff, int64_t deadline)
{
    int64_t next = pp_backoff_next(backoff);
    if (next != 0)
        pp_clock_sleep_until(earlier(next, deadline));
}

void pp_backoff_spin(struct backoff *backoff, int64_t deadline)
{
    int64_t now = pp_clock_now();
    if (backoff->started == 0)
        backoff->started = now;
    if (now - backoff->started >= MILLISECOND)
        pp_backoff_pause(backoff, deadline);
    else
        relax_processor();
}
