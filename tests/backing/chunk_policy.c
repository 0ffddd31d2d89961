#include "backing/chunk_policy.h"
#include "support/harness.h"

static size_t size_for(size_t request, size_t pinned, size_t released, size_t stranded)
{
    return pp_chunk_size_for(request,
                             (struct chunk_history){pinned, released, .stranded = stranded});
}

TEST(chunks_double_from_2_to_64_mib)
{
    size_t pinned = 0;
    for (size_t expected = 2 * MIB; expected <= 64 * MIB; expected *= 2) {
        ck_assert_uint_eq(size_for(100 * KIB, pinned, 0, 0), expected);
        pinned += expected;
    }
    ck_assert_uint_eq(size_for(100 * KIB, 10 * GIB, 0, 0), 64 * MIB);
}

TEST(only_a_buffer_that_outgrew_its_chunk_gets_headroom)
{
    ck_assert_uint_eq(size_for(99 * MIB, 0, 0, 0), 100 * MIB);
    ck_assert_uint_eq(size_for(100 * MIB, 0, 78 * MIB, 0), 100 * MIB);
    ck_assert_uint_eq(size_for(100 * MIB, 0, 80 * MIB, 0), 126 * MIB);
    ck_assert_uint_eq(size_for(100 * MIB, 0, 0, 78 * MIB), 100 * MIB);
    ck_assert_uint_eq(size_for(100 * MIB, 0, 0, 80 * MIB), 160 * MIB);
}
