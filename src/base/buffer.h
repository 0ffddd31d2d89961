/* Text that grows as it is written. */
#ifndef PINPOOL_BASE_BUFFER_H
#define PINPOOL_BASE_BUFFER_H

#include "base/util.h"

/* Starts as {0}. Release text with free(). */
struct buffer {
    char *text;
    size_t length;
    size_t capacity;
    bool failed; /* memory ran out, and nothing has been added since */
};

/* Appends as printf would. Give it no floating point, which would follow the program's locale. */
void pp_buffer_print(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
