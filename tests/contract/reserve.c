/* A large reserve does not stop the program. */
#include "support/fixtures.h"

#include <pinpool/channel.h>

static pinpool_pool *pool;
static pinpool_status outcome;

TEST_WITH(CHUNKS, no_pin_of_a_reserve_is_larger_than_reserve_chunk)
{
    pool = new_pool("reserve=21M,reserve_chunk=5M");
    pinpool_stats stats = stats_of(pool);
    ck_assert(stats.reserved_bytes == 21 * MIB && stats.pinned_bytes == 21 * MIB);
    ck_assert(stats.pin_calls == 6 && stats.largest_free_bytes == 4 * MIB);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 21 * MIB);
}

TEST_WITH(CHUNKS, a_refusal_names_the_reserve_that_is_in_the_way)
{
    void *block;
    pool = new_pool("max_pinned=16M,reserve=16M,reserve_chunk=2M");
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 15 * MIB, &block));
    EXPECT_MESSAGE("reserve less or in larger steps (reserve_chunk)");
}

TEST(a_channel_is_one_pin_all_the_same)
{
    pinpool_channel *channel;
    OK(pinpool_channel_create(new_pool("reserve_chunk=2M"), 8 * MIB, &channel));
    OK(pinpool_channel_destroy(channel));
}

static void *reserve_more(void *unused)
{
    outcome = pinpool_reserve(pool, 16 * MIB);
    return unused;
}

SIM_TEST(others_allocate_during_a_step_and_can_cancel_the_rest)
{
    pool = new_pool("reserve=4M,reserve_chunk=4M");
    sim->hang(call_on_source("cudaHostAlloc"));
    pthread_t reserver = start_thread(reserve_more, NULL);
    sim->await_hang();
    OK(pinpool_free(must_alloc(pool, 3 * MIB)));
    OK(pinpool_cancel_waits(pool));
    sim->resume();
    join_thread(reserver);
    EXPECT(PINPOOL_ERR_CANCELLED, outcome);
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 8 * MIB);
    OK(pinpool_reserve(pool, 16 * MIB));
    ck_assert_uint_eq(stats_of(pool).total_pinned_bytes, 16 * MIB);
}

static int use_a_step_and_stop(void *block)
{
    OK(pinpool_alloc(pool, 2 * MIB, block));
    return 1;
}

TEST(an_interrupt_ends_it_and_its_steps_serve_at_once)
{
    pool = new_pool("max_pinned=128G,reserve_chunk=2M");
    void *block = NULL;
    pinpool_set_interrupt(use_a_step_and_stop, (void *)&block);
    EXPECT(PINPOOL_ERR_CANCELLED, pinpool_reserve(pool, 128 * GIB));
    pinpool_set_interrupt(NULL, NULL);
    pinpool_stats stats = stats_of(pool);
    ck_assert(block && stats.pinned_bytes == stats.reserved_bytes);
    OK(pinpool_free(block));
}
