#include "base/hash.h"

#include <stdlib.h>

static struct hash_node **bucket_of(const struct hash_table *table, uint64_t key)
{
    return &table->buckets[hash_mix(key) >> (64 - table->bits)];
}

static void link_node(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **bucket = bucket_of(table, node->key);
    node->next = *bucket;
    *bucket = node;
}

static void grow(struct hash_table *table)
{
    struct hash_node **old = table->buckets;
    size_t old_length = (size_t)1 << table->bits;
    struct hash_node **buckets = calloc(old_length * 2, sizeof(struct hash_node *));
    if (!buckets)
        return;
    table->buckets = buckets;
    table->bits++;
    for (size_t i = 0; i < old_length; i++) {
        while (old[i]) {
            struct hash_node *node = old[i];
            old[i] = node->next;
            link_node(table, node);
        }
    }
    if (old != table->inline_buckets)
        free(old);
}

void pp_hash_init(struct hash_table *table)
{
    *table = (struct hash_table){.buckets = table->inline_buckets, .bits = HASH_INLINE_BITS};
}

void pp_hash_clear(struct hash_table *table)
{
    if (table->buckets != table->inline_buckets)
        free(table->buckets);
    pp_hash_init(table);
}

struct hash_node *pp_hash_find(const struct hash_table *table, uint64_t key)
{
    struct hash_node *node = *bucket_of(table, key);
    while (node && node->key != key)
        node = node->next;
    return node;
}

void pp_hash_insert(struct hash_table *table, struct hash_node *node)
{
    if (++table->count > (size_t)1 << table->bits)
        grow(table);
    link_node(table, node);
}

void pp_hash_remove(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **link = bucket_of(table, node->key);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    table->count--;
}
