/* Reads a trace back, and holds each line to the format. */
#ifndef PINPOOL_TESTS_EVENTS_H
#define PINPOOL_TESTS_EVENTS_H

#include "support/fixtures.h"

#define TRACE "trace.json"

/* What a trace says under one name. The values are a counter's, or a span's bytes. */
struct events {
    size_t count;
    size_t omitted;
    uint64_t sum;
    uint64_t peak;
    uint64_t last;
    uint64_t microseconds; /* of all the spans */
    char last_line[256];
    bool closed; /* the file ends with ] */
};

/* Makes an empty folder the current one, for the rest of the test. */
void enter_scratch(void);
/* Enters it, and makes a pool that writes TRACE. The caller destroys the pool. */
pinpool_pool *traced_pool(const char *options);

struct events events_in(const char *path, const char *name);
/* In TRACE. */
struct events events_named(const char *name);
void await_value(const char *name, uint64_t value);
size_t size_of_file(const char *path);
/* The number after "key": in text, which must have it. */
uint64_t number_after(const char *text, const char *key);

#endif
