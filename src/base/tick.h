/* The cheapest reading of time that Linux offers, for paths where nanoseconds count. */
#ifndef PINPOOL_BASE_TICK_H
#define PINPOOL_BASE_TICK_H

#include <stdint.h>
#include <time.h>

extern int (*pp_tick_clock)(clockid_t, struct timespec *) __attribute__((visibility("hidden")));

/* A number that is not negative, and rises every 1 to 10 ms. */
static inline int64_t current_tick(void)
{
    struct timespec now;
    pp_tick_clock(CLOCK_MONOTONIC_COARSE, &now);
    return (now.tv_sec << 10) + (now.tv_nsec >> 20);
}

/* The nanoseconds from one tick to a later one. */
static inline int64_t time_between_ticks(int64_t first, int64_t last)
{
    return ((last >> 10) - (first >> 10)) * 1000000000 +
           ((last & 1023) - (first & 1023)) * (1 << 20);
}

#endif
