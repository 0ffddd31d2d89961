#include "stage/host_copy.h"
#include "stage/support.h"

static const enum copy_method methods[] = {COPY_PLAINLY, COPY_BY_STREAMING, COPY_BY_PAGE_GROUPS};

TEST_EACH(a_method_copies_its_bytes_and_no_others, methods)
{
    const char *from = new_bytes(400, 1);
    _Alignas(64) char to[400];
    for (size_t skew = 0; skew < 70; skew++) {
        for (size_t size = 0; size < 300; size++) {
            pp_host_copy_by(methods[_i], (char *)memset(to, 7, sizeof to) + 1 + skew,
                            from + skew % 5, size);
            REQUIRE(memcmp(to + 1 + skew, from + skew % 5, size) == 0);
            REQUIRE(to[skew] == 7 && to[1 + skew + size] == 7);
        }
    }
}

TEST_EACH(a_method_copies_whole_pages_and_what_is_left, methods)
{
    enum { ROOM = 14 * PAGE_BYTES };
    const char *from = new_bytes(ROOM, 1);
    char *to = new_bytes(ROOM, 0);
    for (size_t skew = 1; skew <= 64; skew += 21) {
        for (size_t pages = 1; pages <= 13; pages++) {
            for (size_t size = pages * PAGE_BYTES - 1; size < pages * PAGE_BYTES + 130; size++) {
                pp_host_copy_by(methods[_i], (char *)memset(to, 7, ROOM) + skew, from + 3, size);
                REQUIRE(memcmp(to + skew, from + 3, size) == 0);
                REQUIRE(to[skew - 1] == 7 && to[skew + size] == 7);
            }
        }
    }
}

TEST(a_fill_is_right_during_its_trials_and_after_them)
{
    char *to = memset(new_bytes(MIB, 0), 0, MIB);
    for (int i = 0; i < COPIES_PER_ROUND + 10; i++) {
        char from[2 * PAGE_BYTES];
        size_t size = i % 64 ? PAGE_BYTES + (size_t)i : (size_t)i;
        pinpool_host_copy(to + 1, memset(from, i % 100 + 1, size), size);
        REQUIRE(memcmp(to + 1, from, size) == 0 && to[0] == 0);
    }
    ck_assert_int_eq(to[1 + PAGE_BYTES + COPIES_PER_ROUND + 9], 0);
}

static void copy_a_round(struct copier *copier, size_t whole)
{
    char from[PAGE_BYTES] = {1}, to[PAGE_BYTES] = {0};
    for (int i = 0; i < COPIES_PER_ROUND; i++)
        pp_host_copy(copier, to, from, sizeof to, whole);
    ck_assert_int_eq(to[0], 1);
}

TEST(every_method_is_tried_on_the_pieces_of_a_large_whole_and_the_fastest_is_kept)
{
    struct copier copier = {0};
    copy_a_round(&copier, MIB - 1);
    ck_assert_uint_eq(copier.copies, 0);
    copy_a_round(&copier, MIB);
    for (size_t i = 0; i < ARRAY_LENGTH(methods); i++)
        ck_assert_uint_gt(copier.speeds[methods[i]], 0);
    for (size_t i = 0; i < ARRAY_LENGTH(methods); i++) {
        for (size_t other = 0; other < ARRAY_LENGTH(methods); other++)
            copier.speeds[methods[other]] = other == i ? 2 : 1;
        ck_assert_int_eq(pp_copier_choice(&copier), methods[i]);
    }
}

TEST(a_wrong_first_choice_does_not_last)
{
    const uint64_t impossible = UINT64_MAX / 2;
    struct copier copier = {0};
    copy_a_round(&copier, MIB);
    copier.speeds[COPY_PLAINLY] = impossible;
    copy_a_round(&copier, MIB);
    ck_assert_uint_eq(copier.speeds[COPY_PLAINLY], impossible);
    copy_a_round(&copier, MIB);
    ck_assert_uint_lt(copier.speeds[COPY_PLAINLY], impossible);
}
