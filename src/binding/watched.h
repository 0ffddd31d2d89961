/* A framework's streams. While one is busy, an unpin that can be put off would wait for it. */
#ifndef PINPOOL_BINDING_WATCHED_H
#define PINPOOL_BINDING_WATCHED_H

#include <pinpool/lazy.h>
#include <stdbool.h>

pinpool_status pp_watched_add(const pinpool_device_stream *streams, size_t count);
bool pp_watched_exist(void);
bool pp_watched_are_busy(void);
/* No other call runs beside it. */
void pp_watched_release(void);

#endif
