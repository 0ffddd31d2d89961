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

#endif
