/* A pool's trace, read into memory. Times are in microseconds. */
#ifndef PINPOOL_CLI_TRACE_H
#define PINPOOL_CLI_TRACE_H

#include "input.h"

/* The counters come first, in the order in which they are stacked. */
enum kind { LIVE, PENDING, HELD, CACHED, PINNED, WAIT, PIN, UNPIN, LIMIT, KINDS };
enum { COUNTERS = PINNED + 1 };

struct event {
    double time;
    double amount;  /* a counter's bytes, or how long anything else took */
    double omitted; /* more of its kind, which a thinned trace only counts */
    double process;
    uint64_t line;
    uint32_t order; /* in the file, which decides among events of one time */
    enum kind kind;
};

struct trace {
    struct event *events; /* by time */
    size_t count;
    double start;
    double budget; /* 0 if it is not known */
    char source[32];
    bool cut_short;
};

/* Starts from a zeroed trace. Free its events whatever the outcome. */
enum outcome trace_read(struct trace *trace, const struct input *input);

#endif
