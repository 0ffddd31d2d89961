/* What the interposer counts for the report. */
#ifndef PINPOOL_INTERPOSE_COUNTS_H
#define PINPOOL_INTERPOSE_COUNTS_H

#include <pinpool/stage.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* Nanoseconds are summed over threads. */
struct count {
    _Atomic uint64_t calls;
    _Atomic uint64_t bytes;
    _Atomic int64_t nanoseconds;
};

struct counts {
    struct count copies[PINPOOL_DECLINED_OTHER + 1]; /* by outcome */
    struct count waits;                              /* for the GPU */
    struct count pins;                               /* that the driver made for the program */
    struct count pooled;                             /* allocations that a pool served */
    char why_no_pool[256];                           /* empty, unless making one has failed */
};

extern __attribute__((visibility("default"))) struct counts pinpool_interposer_counts;
extern __attribute__((visibility("hidden"))) bool is_counting;

static inline int64_t count_begin(void)
{
    struct timespec now = {0};
    if (is_counting)
        clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void count_end(struct count *count, size_t bytes, int64_t begun)
{
    if (!is_counting)
        return;
    count->calls++;
    count->bytes += bytes;
    count->nanoseconds += count_begin() - begun;
}

#endif
