#include "base/error.h"
#include "support/harness.h"

TEST(sizes_read_well_in_messages)
{
    static const struct {
        uint64_t bytes;
        const char *text;
    } cases[] = {{0, "0 bytes"},       {1023, "1023 bytes"}, {1024, "1 KiB"},
                 {3 << 19, "1.5 MiB"}, {GIB + 1, "1.0 GiB"}, {UINT64_MAX, "15.9 EiB"}};
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        struct bytes_text actual = pp_bytes_text(cases[i].bytes);
        ck_assert_str_eq(actual.text, cases[i].text);
    }
}

TEST(the_latest_failure_wins_whether_or_not_it_was_formatted)
{
    pp_error_unknown_pointer("first", NULL);
    pp_error_set("second");
    ck_assert_str_eq(pinpool_last_error(), "second");
    pp_error_unknown_pointer("third", NULL);
    EXPECT_MESSAGE("third");
}
