/*
 * The input, a window at a time. Loading a window gives the bytes to verify against, and leaves it
 * in the page cache, so that no method pays for the disk. A pipe can be read only once, so its
 * window is read again from a memory file.
 */
#ifndef PINPOOL_CLI_INPUT_H
#define PINPOOL_CLI_INPUT_H

#include "cli.h"

struct input {
    const char *name;
    int descriptor;
    bool rereadable;
    uint64_t start;         /* standard input may be a file that is partly read */
    uint64_t expected_size; /* 0 if unknown */

    int memory_file;
    char *window; /* the memory file, mapped */
    size_t capacity;
    uint64_t window_offset;
    size_t window_size; /* 0 at the end */
};

/* "-" is standard input. Call input_close whatever the outcome. */
enum outcome input_open(struct input *input, const char *path);
enum outcome input_set_capacity(struct input *input, size_t capacity);
enum outcome input_next_window(struct input *input);

/* Where a byte of the window can be read again. */
struct place {
    int descriptor;
    uint64_t position;
};

struct place input_place(const struct input *input, size_t offset);
/* Reads a part of the window again, with a system call, as a loader would. */
enum outcome input_read(const struct input *input, size_t offset, void *to, size_t size);
void input_close(struct input *input);

#endif
