/*
 * A report on a pool: where its memory is, and what is keeping it.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_REPORT_H
#define PINPOOL_REPORT_H

#include <pinpool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum pinpool_report_format {
    PINPOOL_REPORT_TEXT = 0, /* for people; its layout may change */
    PINPOOL_REPORT_JSON = 1  /* one object, whose keys are only ever added to */
} pinpool_report_format;

/*
 * Describes a pool's statistics, arenas, size classes and chunks, and how much each stream, the
 * graphs and failures are holding, and for how long. Like pinpool_get_stats it first retires
 * completed uses, and is exact whenever no other call is running. *text is ASCII and ends with a
 * line break; release it with free. On failure *text is NULL.
 */
PINPOOL_API pinpool_status pinpool_report(pinpool_pool *pool, pinpool_report_format format,
                                          char **text);

#ifdef __cplusplus
}
#endif

#endif
