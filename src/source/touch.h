/* Faulting fresh memory in, on several threads if it is large. */
#ifndef PINPOOL_SOURCE_TOUCH_H
#define PINPOOL_SOURCE_TOUCH_H

#include <stddef.h>

/* Cannot fail: the caller does the work of any thread that does not start. */
void pp_touch(char *base, size_t size);
/*
 * The same for a shared file, which most hosts give huge pages only on this request. With them a
 * producer maps and unmaps a channel some sixty times faster.
 */
void pp_touch_shared(char *base, size_t size);

#endif
