/* Where the picture goes. A file is replaced whole, or not at all. */
#ifndef PINPOOL_CLI_OUTPUT_H
#define PINPOOL_CLI_OUTPUT_H

#include "input.h"

#include <limits.h>
#include <stdio.h>

struct output {
    FILE *file;
    const char *name;
    char target[PATH_MAX];
    char draft[PATH_MAX + 16]; /* renamed to target at the end; empty when writing in place */
};

/* In both, a path that is NULL or "-" is standard output. */
enum outcome output_check(const char *path, const struct input *input);
enum outcome output_open(struct output *output, const char *path);
enum outcome output_close(struct output *output);

#endif
