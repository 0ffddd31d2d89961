#include "source/source.h"
#include "support/fixtures.h"

static const enum source_kind kinds[] = {SOURCE_HOSTALLOC, SOURCE_PAGEABLE};

TEST_EACH(a_mapping_is_aligned_and_writable_to_its_end, kinds)
{
    static const size_t sizes[] = {1, 5000, MIB, 2 * MIB, 5 * MIB + 1};
    struct source source;
    OK(pp_source_open(&source, kinds[_i], GPU_ANY_DEVICE));
    for (size_t i = 0; i < 2 * ARRAY_LENGTH(sizes); i++) {
        size_t alignment = i % 2 ? PAGE_BYTES : GRANULE_BYTES;
        struct mapping mapping;
        OK(source.ops->pin(&source, sizes[i / 2], alignment, &mapping));
        ck_assert_uint_eq(padding_to(mapping.base, alignment), 0);
        ck_assert_uint_eq(mapping.size, sizes[i / 2]);
        ck_assert(mapping.base + sizes[i / 2] <= (char *)mapping.raw + mapping.raw_size);
        ck_assert_int_eq(mapping.device_base != NULL, kinds[_i] == SOURCE_HOSTALLOC);
        memset(mapping.base, 1, sizes[i / 2]);
        OK(source.ops->unpin(&source, &mapping));
    }
    pp_source_close(&source);
}

TEST(more_than_the_address_space_is_no_memory)
{
    struct source source;
    struct mapping mapping;
    OK(pp_source_open(&source, SOURCE_PAGEABLE, GPU_ANY_DEVICE));
    EXPECT(PINPOOL_ERR_NO_MEMORY, source.ops->pin(&source, (size_t)1 << 60, PAGE_BYTES, &mapping));
    EXPECT_MESSAGE("host memory");
}
