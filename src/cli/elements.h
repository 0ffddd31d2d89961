/*
 * The elements of a Chrome trace's array, one at a time. Jansson parses every value; only the
 * punctuation between them is read here, so that a file that stops anywhere still gives those that
 * are whole, and a long one is never in memory as JSON.
 */
#ifndef PINPOOL_CLI_ELEMENTS_H
#define PINPOOL_CLI_ELEMENTS_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

struct ending {
    enum { COMPLETE, EMPTY, CUT_SHORT, MALFORMED, UNREADABLE, STOPPED } how;
    uint64_t line;
    char reason[JSON_ERROR_TEXT_LENGTH]; /* if MALFORMED or UNREADABLE */
};

/* Gives whether to go on. The element is an object, and is only lent. */
typedef bool element_visitor(const json_t *element, uint64_t line, void *context);

/* The array is the whole file, or the "traceEvents" of an object that is. */
struct ending elements_visit(int descriptor, element_visitor *visit, void *context);

#endif
