/* The streams named for each lazy block, and the blocks whose free waits for a capture's end. */
#ifndef PINPOOL_LAZY_DEFERRED_H
#define PINPOOL_LAZY_DEFERRED_H

#include "base/hash.h"

#include <pinpool/lazy.h>

enum { INLINE_STREAMS = 2 };

/* In the table while its block is live; from the free on, one thread's or the waiting list's. */
struct deferred_streams {
    struct hash_node by_block;
    struct deferred_streams *next_waiting;
    void *block;
    size_t count;
    size_t capacity;
    pinpool_device_stream *streams;
    pinpool_device_stream inline_streams[INLINE_STREAMS];
};

/* NULL if memory ran out. */
struct deferred_streams *pp_deferred_create(void *block);
void pp_deferred_destroy(struct deferred_streams *entry);
/* False if memory ran out. */
bool pp_deferred_add(struct deferred_streams *entry, pinpool_device_stream stream);

/* Adds to the block's entry in the table. False if memory ran out. */
bool pp_deferred_name(void *block, pinpool_device_stream stream);
/* Gives a copy of the block's entry, which is empty if it has none. NULL if memory ran out. */
struct deferred_streams *pp_deferred_copy(void *block);
/* Removes the block's entry from the table. NULL if it has none. */
struct deferred_streams *pp_deferred_take(const void *block);

void pp_deferred_put_off(struct deferred_streams *entry);
/* Gives them all, linked by next_waiting. Cheap if there are none. */
struct deferred_streams *pp_deferred_take_waiting(void);

#endif
