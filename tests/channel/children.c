/* A claimed block that a forked child has inherited keeps its bytes, whatever the channel does. */
#include "channel/support.h"
#include "support/reader.h"

#include <pinpool/lazy.h>

static pinpool_producer *producer;

static struct reader leave_a_block_to_a_child(size_t size)
{
    void *block = claim(make_token(producer, size, 5), size, 5);
    OK(pinpool_lazy_adopt(block, 0));
    struct reader reader = start_reader(block, size);
    OK(pinpool_lazy_free(block, NULL, 0));
    return reader;
}

static void churn(size_t size)
{
    for (int i = 0; i < 4; i++)
        OK(pinpool_free(claim(make_token(producer, size, 6), size, 6)));
}

static const char *const pools[] = {NULL, "source=pageable", "debug=on"};

TEST_EACH(it_is_neither_refilled_nor_kept_pinned, pools)
{
    set_up_elastic(pools[_i], 0);
    producer = new_producer();
    struct reader reader = leave_a_block_to_a_child(3 * MIB);
    churn(3 * MIB);
    ck_assert_uint_eq(channel_stats().held_bytes, 3 * MIB);
    OK(pinpool_channel_trim(channel, 0));
    ck_assert_uint_eq(channel_stats().held_bytes + channel_stats().pinned_bytes, 0);
    churn(3 * MIB);
    ck_assert(saw_its_bytes(reader));
    churn(3 * MIB);
}

TEST(a_fixed_channel_keeps_it_until_the_child_exits)
{
    set_up(NULL, 4 * MIB);
    producer = new_producer();
    struct reader reader = leave_a_block_to_a_child(3 * MIB);
    churn(MIB);
    ck_assert(saw_its_bytes(reader));
    churn(4 * MIB);
}

TEST(the_pool_gets_its_whole_budget_back)
{
    set_up_elastic("max_pinned=32M", 0);
    producer = new_producer();
    struct reader reader = leave_a_block_to_a_child(3 * MIB);
    ck_assert_uint_gt(channel_stats().pinned_bytes, 0);
    OK(pinpool_free(memset(must_alloc(pool, 32 * MIB), 6, 32 * MIB)));
    ck_assert(saw_its_bytes(reader));
}

TEST_EACH(it_outlasts_the_channel, pools)
{
    pool = new_pool(pools[_i]);
    OK(pinpool_channel_create_elastic(pool, 0, &channel));
    OK(pinpool_producer_connect(pinpool_channel_address(channel), &producer));
    churn(256 * KIB); /* with debug=on, these stay in the segment */
    struct reader reader = leave_a_block_to_a_child(256 * KIB);
    OK(pinpool_producer_close(producer));
    OK(pinpool_channel_destroy(channel));
    ck_assert(saw_its_bytes(reader));
}
