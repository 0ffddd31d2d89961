/* Faulting fresh memory in, on several threads if it is large. */
#ifndef PINPOOL_SOURCE_TOUCH_H
#define PINPOOL_SOURCE_TOUCH_H

#include <stddef.h>

/* A write makes the pages; a read is enough to map those that the driver has made. */
enum touch { TOUCH_BY_READING, TOUCH_BY_WRITING };

/* Cannot fail: the caller does the work of any thread that does not start. */
void pp_touch(char *base, size_t size, enum touch how);

#endif
