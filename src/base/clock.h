/* Monotonic time in nanoseconds, deadlines, and the pace of a polling loop. */
#ifndef PINPOOL_BASE_CLOCK_H
#define PINPOOL_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MICROSECOND ((int64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)
#define NO_DEADLINE INT64_MAX

/* Starts as {0}. */
struct backoff {
    int64_t started;
};

int64_t pp_clock_now(void);
struct timespec pp_clock_timespec(int64_t time);

/* A negative timeout, or one beyond the clock's range, gives NO_DEADLINE. */
static inline int64_t deadline_after(int64_t now, int64_t timeout_ms)
{
    if (timeout_ms < 0 || timeout_ms > (NO_DEADLINE - now) / MILLISECOND)
        return NO_DEADLINE;
    return now + timeout_ms * MILLISECOND;
}

int64_t pp_clock_deadline(int64_t timeout_ms); /* from now */
void pp_clock_sleep_until(int64_t time);

static inline int64_t earlier(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/*
 * When to look again: after a sixteenth of the time waited so far, and within a millisecond. For
 * the first 100 microseconds it yields the processor instead, and gives 0.
 */
int64_t pp_backoff_next(struct backoff *backoff);
/* Sleeps until then, or until the deadline. */
void pp_backoff_pause(struct backoff *backoff, int64_t deadline);
/*
 * The same, but for the first millisecond it keeps the processor. For waits that are mostly
 * microseconds: on a busy host, a yield costs a whole time slice.
 */
void pp_backoff_spin(struct backoff *backoff, int64_t deadline);

#endif
