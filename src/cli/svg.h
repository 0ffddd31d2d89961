/* A chart as a picture that needs no other file. */
#ifndef PINPOOL_CLI_SVG_H
#define PINPOOL_CLI_SVG_H

#include "chart.h"

#include <stdio.h>

/* title may be any bytes. A failure is left in the file's error flag. */
void svg_write(FILE *file, const char *title, const struct trace *trace, const struct chart *chart);

#endif
