/* An intrusive hash table with 64-bit keys. Insertion cannot fail: at worst, chains get longer. */
#ifndef PINPOOL_BASE_HASH_H
#define PINPOOL_BASE_HASH_H

#include "base/util.h"

enum { HASH_INLINE_BITS = 3 };

struct hash_node {
    struct hash_node *next;
    uint64_t key;
};

struct hash_table {
    struct hash_node **buckets;
    unsigned bits;
    size_t count;
    struct hash_node *inline_buckets[1 << HASH_INLINE_BITS];
};

/* Spreads key over the high bits of the result, also when keys differ only by a stride. */
static inline uint64_t hash_mix(uint64_t key)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15U;
    key *= golden_ratio;
    return (key ^ (key >> 32)) * golden_ratio;
}

void pp_hash_init(struct hash_table *table);
/* Forgets the nodes and frees the buckets. The table can be used again. */
void pp_hash_clear(struct hash_table *table);
struct hash_node *pp_hash_find(const struct hash_table *table, uint64_t key);
/* node->key is set, and not in the table yet. */
void pp_hash_insert(struct hash_table *table, struct hash_node *node);
void pp_hash_remove(struct hash_table *table, struct hash_node *node);

#endif
