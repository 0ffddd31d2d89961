#include "pool/chunk_policy.h"
#include "support/harness.h"

TEST(chunks_double_from_2_to_64_mib)
{
    size_t pinned = 0;
    for (size_t expected = 2 * MIB; expected <= 64 * MIB; expected *= 2) {
        ck_assert_uint_eq(pp_chunk_size_for(100 * KIB, pinned, 0), expected);
        pinned += expected;
    }
    ck_assert_uint_eq(pp_chunk_size_for(100 * KIB, 10 * GIB, 0), 64 * MIB);
}

TEST(only_a_buffer_that_outgrew_its_chunk_gets_headroom)
{
    ck_assert_uint_eq(pp_chunk_size_for(99 * MIB, 0, 0), 100 * MIB);
    ck_assert_uint_eq(pp_chunk_size_for(100 * MIB, 0, 78 * MIB), 100 * MIB);
    ck_assert_uint_eq(pp_chunk_size_for(100 * MIB, 0, 80 * MIB), 126 * MIB);
}
