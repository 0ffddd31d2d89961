/* What "pinpool run" and the libraries that it puts beneath a command agree on. */
#ifndef PINPOOL_INTERPOSE_SETTINGS_H
#define PINPOOL_INTERPOSE_SETTINGS_H

#include <stdbool.h>
#include <stdlib.h>

/* Both are in a folder named pinpool-run, beside libpinpool. */
#define INTERPOSER "libpinpool-interposer.so"
#define REPORTER "libpinpool-report.so"

/* The name under which the interposer needs the driver, in the folders driver-0 and so on. */
#define REAL_DRIVER "libpinpool-driver.so"
/* Only the interposer has this symbol. */
#define COUNTS_SYMBOL "pinpool_interposer_counts"

#define REPORT_VARIABLE "PINPOOL_RUN_REPORT" /* the command's process id */
#define ALLOCATIONS_VARIABLE "PINPOOL_RUN_ALLOCATIONS"

static inline bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value;
}

#endif
