#include "arena/size_class.h"
#include "arena/slab.h"
#include "support/harness.h"

TEST(each_size_gets_the_smallest_class_that_holds_it)
{
    for (size_t size = 1; size <= MAX_SMALL_SIZE; size++) {
        unsigned size_class = size_class_of(size);
        size_t rounded = size_of_class(size_class);
        REQUIRE(size_class < SMALL_CLASSES && rounded >= size);
        REQUIRE(size_class == 0 || size_of_class(size_class - 1) < size);
        REQUIRE(size > PAGE_BYTES || rounded - size < max_size(64, rounded / 5 + 1));
    }
    ck_assert_uint_eq(size_class_of(MAX_SMALL_SIZE + 1), LARGE_CLASS);
    ck_assert_uint_eq(size_class_of(SIZE_MAX), LARGE_CLASS);
}

TEST(a_class_is_a_multiple_of_the_alignment_asked_for)
{
    for (size_t alignment = 1; alignment <= PAGE_BYTES; alignment *= 2) {
        for (size_t size = 1; size <= MAX_SMALL_SIZE; size++) {
            size_t rounded = size_of_class(shape_of(size, alignment).size_class);
            REQUIRE(rounded >= size && rounded % alignment == 0);
        }
    }
}

TEST(slabs_are_whole_pages)
{
    for (unsigned size_class = 0; size_class < SMALL_CLASSES; size_class++)
        ck_assert_uint_eq(pp_slab_bytes(size_class) % PAGE_BYTES, 0);
}
