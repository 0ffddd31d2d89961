#include "lazy/notes.h"

#include "base/lock.h"

#include <stdlib.h>
#include <string.h>

enum { SHARD_BITS = 6 };

static struct shard {
    _Alignas(CACHE_LINE) struct spinlock lock; /* RANK_NOTES: guards the table and its notes */
    struct hash_table table;
    _Atomic size_t count; /* the table's, for a look without the lock */
} shards[1 << SHARD_BITS];

static _Atomic(struct note *) waiting;

/* A child forgets its parent's notes: it cannot record on those blocks. */
static void start_afresh(void)
{
    for (size_t i = 0; i < ARRAY_LENGTH(shards); i++) {
        spin_init(&shards[i].lock, RANK_NOTES);
        pp_hash_init(&shards[i].table);
        shards[i].count = 0;
    }
    waiting = NULL;
}

__attribute__((constructor)) static void set_up(void)
{
    start_afresh();
    (void)pthread_atfork(NULL, NULL, start_afresh);
}

/* By the middle bits of the hash, because the table uses the top ones. */
static struct shard *shard_of(const void *block)
{
    return &shards[(hash_mix((uintptr_t)block) >> 24) % ARRAY_LENGTH(shards)];
}

/* Needs the shard's lock. */
static struct note *find(struct shard *shard, const void *block)
{
    struct hash_node *node = pp_hash_find(&shard->table, (uintptr_t)block);
    return node ? CONTAINER_OF(node, struct note, by_block) : NULL;
}

struct note *pp_note_create(void *block)
{
    struct note *note = malloc(sizeof *note);
    if (note)
        *note = (struct note){.by_block.key = (uintptr_t)block,
                              .block = block,
                              .capacity = INLINE_STREAMS,
                              .streams = note->inline_streams};
    return note;
}

void pp_note_destroy(struct note *note)
{
    if (note && note->streams != note->inline_streams)
        free(note->streams);
    free(note);
}

bool pp_note_add(struct note *note, pinpool_device_stream stream)
{
    for (size_t i = 0; i < note->count; i++) {
        if (note->streams[i].stream == stream.stream && note->streams[i].device == stream.device)
            return true;
    }
    if (note->count == note->capacity) {
        pinpool_device_stream *streams = malloc(4 * (note->count + 1) * sizeof *streams);
        if (!streams)
            return false;
        memcpy(streams, note->streams, note->count * sizeof *streams);
        if (note->streams != note->inline_streams)
            free(note->streams);
        note->streams = streams;
        note->capacity = 4 * (note->count + 1);
    }
    note->streams[note->count++] = stream;
    return true;
}

bool pp_notes_name(void *block, pinpool_device_stream stream)
{
    struct shard *shard = shard_of(block);
    spin_acquire(&shard->lock);
    struct note *note = find(shard, block);
    if (!note && (note = pp_note_create(block)))
        pp_hash_insert(&shard->table, &note->by_block);
    STORE_RELAXED(&shard->count, shard->table.count);
    bool added = note && pp_note_add(note, stream);
    spin_release(&shard->lock);
    return added;
}

struct note *pp_notes_take(const void *block)
{
    struct shard *shard = shard_of(block);
    /* The program orders a naming before its free, and the count stays above 0 in between. */
    if (LOAD_RELAXED(&shard->count) == 0)
        return NULL;
    spin_acquire(&shard->lock);
    struct note *note = find(shard, block);
    if (note)
        pp_hash_remove(&shard->table, &note->by_block);
    if (shard->table.count == 0)
        pp_hash_clear(&shard->table);
    STORE_RELAXED(&shard->count, shard->table.count);
    spin_release(&shard->lock);
    return note;
}

void pp_notes_put_off(struct note *note)
{
    note->next_waiting = waiting;
    while (!atomic_compare_exchange_weak(&waiting, &note->next_waiting, note)) {
    }
}

struct note *pp_notes_take_waiting(void)
{
    return waiting ? atomic_exchange(&waiting, NULL) : NULL;
}
