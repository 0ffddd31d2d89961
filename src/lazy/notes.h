/* The streams named for each lazy block, and the blocks whose free waits for a capture's end. */
#ifndef PINPOOL_LAZY_NOTES_H
#define PINPOOL_LAZY_NOTES_H

#include "base/hash.h"

#include <pinpool/lazy.h>

enum { INLINE_STREAMS = 2 };

/* In the table while its block is live; from the free on, one thread's or the waiting list's. */
struct note {
    struct hash_node by_block;
    struct note *next_waiting;
    void *block;
    size_t count;
    size_t capacity;
    pinpool_device_stream *streams;
    pinpool_device_stream inline_streams[INLINE_STREAMS];
};

/* NULL if memory ran out. */
struct note *pp_note_create(void *block);
void pp_note_destroy(struct note *note);
/* False if memory ran out. */
bool pp_note_add(struct note *note, pinpool_device_stream stream);

/* Adds to the block's note in the table. False if memory ran out. */
bool pp_notes_name(void *block, pinpool_device_stream stream);
/* Removes the block's note from the table. NULL if it has none. */
struct note *pp_notes_take(const void *block);

void pp_notes_put_off(struct note *note);
/* Gives them all, linked by next_waiting. Cheap if there are none. */
struct note *pp_notes_take_waiting(void);

#endif
