/* A trace, reduced to one value for each kind in each column of pixels. */
#ifndef PINPOOL_CLI_CHART_H
#define PINPOOL_CLI_CHART_H

#include "trace.h"

enum { COLUMNS = 780 };

struct chart {
    double span; /* microseconds, at least 1 */
    double highest;
    /* The top of each counter's band in the stack, at its highest. Pinned stands on nothing. */
    double tops[COUNTERS][COLUMNS];
    double peaks[COUNTERS];
    /* For the other kinds. */
    bool marked[KINDS][COLUMNS];
    double counts[KINDS];
    bool omits[KINDS]; /* some are counted, but have no mark and no duration */
    double durations[KINDS];
};

/* Starts from a zeroed chart. */
void chart_reduce(struct chart *chart, const struct trace *trace);

#endif
