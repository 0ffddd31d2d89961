/* Either side may die at any moment, and a producer may write anything. */
#include "channel/support.h"
#include "support/child.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static void hold_some_and_publish_some(pinpool_producer *producer)
{
    must_take(producer, MIB);
    pinpool_token tokens[] = {make_token(producer, 100, 1), make_token(producer, 200, 2)};
    /* A child of its own must not keep it alive in the channel's eyes. */
    if (fork() == 0) {
        void *block;
        EXPECT(PINPOOL_ERR_FORKED, pinpool_producer_alloc(producer, 1, 0, &block));
        send_token(tokens[0]);
        send_token(tokens[1]);
        sleep_ms(1000);
        _exit(0);
    }
    must_take(producer, 2 * MIB);
}

TEST(a_dead_producers_tokens_stay_until_it_is_discarded)
{
    set_up(NULL, 2 * MIB);
    pinpool_token others = make_token(new_producer(), 300, 3);
    pid_t child = fork_producer(hold_some_and_publish_some);
    pinpool_token tokens[2];
    ck_assert(next_token(&tokens[0], 20000) && next_token(&tokens[1], 20000));
    kill_and_reap(child);
    for (int waited = 0; channel_stats().live_bytes != 600; waited++, sleep_ms(1))
        REQUIRE(waited < 800);
    OK(pinpool_free(claim(tokens[0], 100, 1)));
    OK(pinpool_channel_discard(channel, child));
    void *block;
    EXPECT(PINPOOL_ERR_INVALID, pinpool_channel_claim(channel, tokens[1], &block, NULL));
    OK(pinpool_free(claim(others, 300, 3)));
    ck_assert(channel_stats().live_bytes == 0 && channel_stats().waiters == 0);
}

/* A block's first byte says what all are, so one that two producers share shows. */
static void produce_for_ever(pinpool_producer *producer)
{
    for (uint64_t seed = (uint64_t)getpid();;) {
        size_t size = 1 + random_below(&seed, (size_t)64 << random_below(&seed, 15));
        if (random_below(&seed, 4) == 0)
            OK(pinpool_producer_free(producer, memset(must_take(producer, size), 0, size)));
        else
            send_token(make_token(producer, size, (int)random_below(&seed, 256)));
    }
}

/* A discarded producer's tokens are still in the pipe. */
static size_t consume(int most, void *device, cudaStream_t stream)
{
    size_t claimed = 0;
    pinpool_token token;
    for (; most > 0 && next_token(&token, 1); most--) {
        unsigned char *block;
        size_t size;
        if (pinpool_channel_claim(channel, token, (void **)&block, &size) == PINPOOL_ERR_INVALID)
            continue;
        REQUIRE(all_bytes_are(block, size, block[0]));
        CUDA(cudaMemcpyAsync(device, block, size, cudaMemcpyHostToDevice, stream));
        OK(pinpool_free_async(block, stream));
        claimed++;
    }
    return claimed;
}

/* A sanitizer's malloc is not safe to use after a fork beside other threads. */
TEST_WITH(NO_SANITIZER, a_thousand_kills_hang_nothing_and_lose_no_space)
{
    set_up(NULL, 2 * MIB);
    void *device = new_device_memory(2 * MIB);
    cudaStream_t stream = new_stream();
    pid_t children[4];
    for (size_t i = 0; i < ARRAY_LENGTH(children); i++)
        children[i] = fork_producer(produce_for_ever);
    uint64_t seed = 1;
    size_t claimed = 0;
    for (int kills = 0; kills < 1000 + (int)ARRAY_LENGTH(children); kills++) {
        claimed += consume((int)random_below(&seed, 40), device, stream);
        usleep((useconds_t)random_below(&seed, 500));
        pid_t *victim = &children[kills < 1000 ? random_below(&seed, 4) : (size_t)kills % 4];
        kill_and_reap(*victim);
        OK(pinpool_channel_discard(channel, *victim));
        *victim = kills < 1000 ? fork_producer(produce_for_ever) : 0;
    }
    printf("# %zu blocks arrived between the kills\n", claimed);
    ck_assert_uint_gt(claimed, 1000);
    await_live_bytes(0);
    must_take(new_producer(), 2 * MIB);
}

static void scribble_everywhere(pinpool_producer *producer)
{
    uint64_t *everything = must_take(producer, 2 * MIB);
    OK(pinpool_producer_free(producer, everything));
    send_token((pinpool_token){{0}});
    for (uint64_t seed = 1;;)
        everything[random_below(&seed, 2 * MIB / 8)] = seed;
}

static void expect_inside(const char *block, size_t size, const char *base)
{
    REQUIRE(block >= base && block + size <= base + 2 * MIB);
}

TEST(nothing_in_the_mapping_steers_the_consumer)
{
    set_up(NULL, 2 * MIB);
    pinpool_producer *producer = new_producer();
    char *base = claim(make_token(producer, 2 * MIB, 1), 2 * MIB, 1);
    OK(pinpool_free(base));
    pid_t vandal = fork_producer(scribble_everywhere);
    pinpool_token token;
    ck_assert(next_token(&token, 20000));
    for (size_t size = 1; size <= 2 * MIB; size += size / 50 + 1) {
        void *block;
        size_t claimed;
        OK(pinpool_channel_claim(channel, make_token(producer, size, 0), &block, &claimed));
        expect_inside(block, claimed, base);
        REQUIRE(claimed == size);
        OK(pinpool_free(block));
    }
    kill_and_reap(vandal);
}

static int verdicts[2];

/* It outlives the consumer, and so does its sibling, which has a copy of all that was open. */
static void wait_for_room_in_vain(pinpool_producer *producer)
{
    prctl(PR_SET_PDEATHSIG, 0);
    void *block;
    EXPECT(PINPOOL_ERR_IO, pinpool_producer_alloc(producer, 2 * MIB, PINPOOL_WAIT_FOREVER, &block));
    EXPECT_MESSAGE("the channel is gone");
    EXPECT(PINPOOL_ERR_IO, pinpool_producer_alloc(producer, 1, PINPOOL_WAIT_FOREVER, &block));
    EXPECT(PINPOOL_ERR_IO, pinpool_producer_connect(pinpool_channel_address(channel), &producer));
    REQUIRE(write(verdicts[1], "", 1) == 1);
}

static void be_a_consumer_and_die(void *unused)
{
    (void)unused;
    set_up("source=pageable", 2 * MIB);
    make_token(new_producer(), 1, 0);
    for (uint64_t waiting = 1; waiting <= 2; waiting++) {
        fork_producer(wait_for_room_in_vain);
        while (channel_stats().waiters < waiting)
            sleep_ms(1);
    }
}

TEST(producers_get_an_error_when_their_consumer_dies)
{
    ck_assert_int_eq(pipe(verdicts), 0);
    run_in_child(be_a_consumer_and_die, NULL);
    close(verdicts[1]);
    char verdict;
    ck_assert(read(verdicts[0], &verdict, 1) == 1 && read(verdicts[0], &verdict, 1) == 1);
}

static pinpool_producer *late_producer;

static void produce_during_the_exit(void)
{
    void *block;
    EXPECT(PINPOOL_ERR_IO, pinpool_producer_alloc(late_producer, 1, PINPOOL_WAIT_FOREVER, &block));
    EXPECT_MESSAGE("exiting");
}

static void exit_with_a_channel(void *unused)
{
    (void)unused;
    REQUIRE(atexit(produce_during_the_exit) == 0);
    set_up(NULL, MIB);
    late_producer = new_producer();
    exit(0);
}

TEST(an_exit_handler_can_wait_for_its_producers)
{
    run_in_child(exit_with_a_channel, NULL);
}

static void exit_after_a_record_on_plain_memory(void *unused)
{
    (void)unused;
    REQUIRE(atexit(produce_during_the_exit) == 0);
    set_up("source=pageable", 2 * MIB);
    late_producer = new_producer();
    OK(pinpool_free_async(claim(make_token(late_producer, 2 * MIB, 1), 2 * MIB, 1), new_stream()));
    OK(pinpool_producer_free(late_producer, must_take(late_producer, 1)));
    exit(0);
}

TEST(a_pageable_channel_that_has_used_cuda_leaves_it_at_the_exit)
{
    run_in_child(exit_after_a_record_on_plain_memory, NULL);
}

static void use_inherited_channel(void *unused)
{
    void *block;
    EXPECT(PINPOOL_ERR_FORKED,
           pinpool_channel_claim(channel, (pinpool_token){{0}}, &block, unused));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_channel_discard(channel, 0));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_channel_destroy(channel));
}

TEST(a_forked_child_is_no_consumer)
{
    set_up(NULL, MIB);
    run_in_child(use_inherited_channel, NULL);
}
