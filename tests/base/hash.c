#include "base/hash.h"
#include "support/harness.h"

TEST(nodes_are_found_until_they_are_removed)
{
    static struct hash_node nodes[5000];
    struct hash_table table;
    pp_hash_init(&table);
    for (size_t i = 0; i < ARRAY_LENGTH(nodes); i++) {
        nodes[i].key = i * 4096;
        pp_hash_insert(&table, &nodes[i]);
    }
    for (size_t i = 0; i < ARRAY_LENGTH(nodes); i += 2)
        pp_hash_remove(&table, &nodes[i]);
    for (size_t i = 0; i < ARRAY_LENGTH(nodes); i++)
        REQUIRE(pp_hash_find(&table, i * 4096) == (i % 2 ? &nodes[i] : NULL));
    ck_assert_uint_eq(table.count, ARRAY_LENGTH(nodes) / 2);
    pp_hash_clear(&table);
    ck_assert_ptr_null(pp_hash_find(&table, 4096));
}
