#include "lazy/deferred.h"

#include "base/lock.h"

#include <stdlib.h>
#include <string.h>

enum { SHARD_BITS = 6 };

static struct shard {
    _Alignas(CACHE_LINE) struct spinlock lock; /* RANK_DEFERRED: guards the table and its entries */
    struct hash_table table;
    _Atomic size_t count; /* the table's, for a look without the lock */
} shards[1 << SHARD_BITS];

static _Atomic(struct deferred_streams *) waiting;

/* A child forgets its parent's entries: it cannot record on those blocks. */
static void start_afresh(void)
{
    for (size_t i = 0; i < ARRAY_LENGTH(shards); i++) {
        spin_init(&shards[i].lock, RANK_DEFERRED);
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
static struct deferred_streams *find(struct shard *shard, const void *block)
{
    struct hash_node *node = pp_hash_find(&shard->table, (uintptr_t)block);
    return node ? CONTAINER_OF(node, struct deferred_streams, by_block) : NULL;
}

struct deferred_streams *pp_deferred_create(void *block)
{
    struct deferred_streams *entry = malloc(sizeof *entry);
    if (entry)
        *entry = (struct deferred_streams){.by_block.key = (uintptr_t)block,
                                           .block = block,
                                           .capacity = INLINE_STREAMS,
                                           .streams = entry->inline_streams};
    return entry;
}

void pp_deferred_destroy(struct deferred_streams *entry)
{
    if (entry && entry->streams != entry->inline_streams)
        free(entry->streams);
    free(entry);
}

bool pp_deferred_add(struct deferred_streams *entry, pinpool_device_stream stream)
{
    for (size_t i = 0; i < entry->count; i++) {
        if (entry->streams[i].stream == stream.stream && entry->streams[i].device == stream.device)
            return true;
    }
    if (entry->count == entry->capacity) {
        pinpool_device_stream *streams = malloc(4 * (entry->count + 1) * sizeof *streams);
        if (!streams)
            return false;
        memcpy(streams, entry->streams, entry->count * sizeof *streams);
        if (entry->streams != entry->inline_streams)
            free(entry->streams);
        entry->streams = streams;
        entry->capacity = 4 * (entry->count + 1);
    }
    entry->streams[entry->count++] = stream;
    return true;
}

bool pp_deferred_name(void *block, pinpool_device_stream stream)
{
    struct shard *shard = shard_of(block);
    spin_acquire(&shard->lock);
    struct deferred_streams *entry = find(shard, block);
    if (!entry && (entry = pp_deferred_create(block)))
        pp_hash_insert(&shard->table, &entry->by_block);
    STORE_RELAXED(&shard->count, shard->table.count);
    bool added = entry && pp_deferred_add(entry, stream);
    spin_release(&shard->lock);
    return added;
}

struct deferred_streams *pp_deferred_copy(void *block)
{
    struct shard *shard = shard_of(block);
    struct deferred_streams *copy = pp_deferred_create(block);
    bool is_whole = copy;
    spin_acquire(&shard->lock);
    const struct deferred_streams *entry = find(shard, block);
    for (size_t i = 0; entry && i < entry->count && is_whole; i++)
        is_whole = pp_deferred_add(copy, entry->streams[i]);
    spin_release(&shard->lock);
    if (is_whole)
        return copy;
    pp_deferred_destroy(copy);
    return NULL;
}

struct deferred_streams *pp_deferred_take(const void *block)
{
    struct shard *shard = shard_of(block);
    /* The program orders a naming before its free, and the count stays above 0 in between. */
    if (LOAD_RELAXED(&shard->count) == 0)
        return NULL;
    spin_acquire(&shard->lock);
    struct deferred_streams *entry = find(shard, block);
    if (entry)
        pp_hash_remove(&shard->table, &entry->by_block);
    if (shard->table.count == 0)
        pp_hash_clear(&shard->table);
    STORE_RELAXED(&shard->count, shard->table.count);
    spin_release(&shard->lock);
    return entry;
}

void pp_deferred_put_off(struct deferred_streams *entry)
{
    entry->next_waiting = waiting;
    while (!atomic_compare_exchange_weak(&waiting, &entry->next_waiting, entry)) {
    }
}

struct deferred_streams *pp_deferred_take_waiting(void)
{
    return waiting ? atomic_exchange(&waiting, NULL) : NULL;
}
