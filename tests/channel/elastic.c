/* A channel that grows and shrinks. One process is its own producer, unless a test forks. */
#include "channel/channel.h"
#include "channel/support.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static size_t resident_in_channel(void)
{
    struct stat file;
    REQUIRE(fstat(channel->memory.file, &file) == 0);
    return (size_t)file.st_blocks * 512;
}

static bool is_pinned(const void *block)
{
    struct cudaPointerAttributes attributes;
    CUDA(cudaPointerGetAttributes(&attributes, block));
    return attributes.type == cudaMemoryTypeHost;
}

static void *claim_pinned(pinpool_token token, size_t size, int value)
{
    void *block = claim(token, size, value);
    OK(pinpool_channel_pin(channel, &block));
    REQUIRE(is_pinned(block) && all_bytes_are(block, size, value));
    return block;
}

static const size_t sizes[] = {1, 100, 4 * KIB, 300001, 4 * MIB, 9 * MIB + 5};

static void make_every_size(pinpool_producer *producer)
{
    for (size_t round = 0; round < 30; round++)
        send_token(make_token(producer, sizes[round % ARRAY_LENGTH(sizes)], (int)round));
}

static const char *const pools[] = {"source=hostalloc", "source=vmm", "debug=on", "max_pinned=24M"};

TEST_EACH(another_process_never_waits_and_its_blocks_reach_the_device, pools)
{
    set_up_elastic(pools[_i], 0);
    ck_assert(stats_of(pool).pinned_bytes == 0 && resident_in_channel() == 0);
    expect_success(fork_producer(make_every_size));
    void *device = new_device_memory(10 * MIB);
    cudaStream_t stream = new_stream();
    for (size_t round = 0; round < 30; round++) {
        pinpool_token token;
        size_t size = sizes[round % ARRAY_LENGTH(sizes)];
        REQUIRE(next_token(&token, 20000));
        void *block = claim_pinned(token, size, (int)round);
        CUDA(cudaMemcpyAsync(device, block, size, cudaMemcpyHostToDevice, stream));
        OK(pinpool_free_async(block, stream));
        CUDA(cudaStreamSynchronize(stream));
        REQUIRE(device_bytes_are(device, size, (int)round));
    }
    ck_assert_uint_eq(channel_stats().total_waits, 0);
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, channel_stats().pinned_bytes);
}

enum { STEPS = 120, UNDER_WAY = 8 };

static size_t even(size_t step, uint64_t *seed)
{
    (void)step, (void)seed;
    return 5 * MIB + 1;
}

static size_t uneven(size_t step, uint64_t *seed)
{
    (void)step;
    size_t least = MIB << random_below(seed, 4);
    return least + random_below(seed, least);
}

static size_t outlying(size_t step, uint64_t *seed)
{
    (void)seed;
    return step % 20 == 19 ? 40 * MIB + step * 100 * KIB : MIB;
}

static size_t growing(size_t step, uint64_t *seed)
{
    (void)seed;
    return (step + 1) * 100 * KIB;
}

static size_t (*const patterns[])(size_t step, uint64_t *seed) = {even, uneven, outlying, growing};

TEST_EACH(memory_follows_the_blocks_under_way, patterns)
{
    set_up_elastic(NULL, 0);
    pinpool_producer *producer = new_producer();
    void *blocks[UNDER_WAY] = {0};
    size_t lengths[UNDER_WAY] = {0};
    size_t in_use = 0, peak = 0, largest = 0;
    uint64_t seed = 7;
    for (size_t step = 0; step < STEPS; step++) {
        size_t slot = step % UNDER_WAY, size = patterns[_i](step, &seed);
        OK(pinpool_producer_free(producer, blocks[slot]));
        blocks[slot] = must_take(producer, size);
        in_use += size - lengths[slot];
        lengths[slot] = size;
        peak = max_size(peak, in_use);
        largest = max_size(largest, size);
    }
    size_t halves = patterns[_i] == growing ? 6 : 3;
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, peak / 2 * halves + largest + 16 * MIB);
    ck_assert_uint_eq(resident_in_channel(), stats_of(pool).pinned_bytes);
    if (patterns[_i] == even || patterns[_i] == growing)
        ck_assert_uint_eq(channel_stats().unpin_calls, 0);
    if (patterns[_i] == even)
        ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, peak + peak / 4);
}

static const char *const kinds[] = {NULL, "source=pageable"};

TEST_EACH(a_trim_leaves_a_kept_block_its_own_segment, kinds)
{
    set_up_elastic(kinds[_i], 0);
    pinpool_producer *producer = new_producer();
    void *blocks[6];
    for (int i = 0; i < 6; i++)
        blocks[i] = claim(make_token(producer, 4 * MIB, i), 4 * MIB, i);
    for (int i = 0; i < 6; i++)
        OK(pinpool_free(i == 3 ? NULL : blocks[i]));
    OK(pinpool_channel_trim(channel, 13 * MIB));
    ck_assert_uint_eq(resident_in_channel(), 12 * MIB);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(resident_in_channel(), 4 * MIB);
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, kinds[_i] ? 0 : 4 * MIB);
    OK(pinpool_free(claim(make_token(producer, 10 * MIB, 9), 10 * MIB, 9)));
    ck_assert(all_bytes_are(blocks[3], 4 * MIB, 3));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_channel_destroy(channel));
    OK(pinpool_free(blocks[3]));
}

TEST(small_blocks_do_not_keep_a_giants_segment)
{
    set_up_elastic(NULL, 0);
    pinpool_producer *producer = new_producer();
    OK(pinpool_producer_free(producer, must_take(producer, 63 * MIB)));
    must_take(producer, 100);
    must_take(producer, MIB);
    OK(pinpool_channel_trim(channel, 0));
    ck_assert_uint_eq(resident_in_channel(), 2 * MIB);
}

TEST(a_pending_block_is_neither_refilled_nor_released)
{
    set_up_elastic(NULL, 0);
    pinpool_producer *producer = new_producer();
    void *device = new_device_memory(2 * MIB);
    void *block = claim(make_token(producer, 2 * MIB, 5), 2 * MIB, 5);
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemcpyAsync(device, block, 2 * MIB, cudaMemcpyHostToDevice, stream));
    OK(pinpool_free_async(block, stream));
    OK(pinpool_channel_trim(channel, 0));
    make_token(producer, 2 * MIB, 6);
    resume_and_finish(stream);
    ck_assert(device_bytes_are(device, 2 * MIB, 5));
    make_token(producer, 2 * MIB, 7);
    ck_assert_uint_eq(channel_stats().pinned_bytes, 4 * MIB);
}

TEST(the_pool_and_the_channel_take_each_others_idle_memory)
{
    set_up_elastic("max_pinned=32M", 0);
    pinpool_producer *producer = new_producer();
    for (int round = 0; round < 3; round++) {
        OK(pinpool_free(must_alloc(pool, 32 * MIB)));
        void *block = claim(make_token(producer, 8 * MIB, round), 8 * MIB, round);
        ck_assert(is_pinned(block));
        void *refused;
        EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 32 * MIB, &refused));
        OK(pinpool_free(block));
    }
    ck_assert_uint_eq(stats_of(pool).peak_pinned_bytes, 32 * MIB);
}

TEST(unclaimed_blocks_leave_the_pool_half_of_its_budget)
{
    set_up_elastic("max_pinned=32M", 0);
    pinpool_producer *producer = new_producer();
    for (int i = 0; i < 40; i++)
        make_token(producer, MIB, i);
    ck_assert_uint_eq(channel_stats().pinned_bytes, 16 * MIB);
    ck_assert_uint_eq(channel_stats().live_bytes, 40 * MIB);
    OK(pinpool_free(must_alloc(pool, 16 * MIB)));
}

/* Claimed from the last to the first, so the pinned ones are in the way for as long as can be. */
TEST(blocks_beyond_the_cap_are_moved_to_room_within_it)
{
    set_up_elastic(NULL, 16 * MIB);
    pinpool_producer *producer = new_producer();
    pinpool_token tokens[20];
    for (int i = 0; i < 20; i++)
        tokens[i] = make_token(producer, 2 * MIB, i);
    void *last = NULL;
    for (int i = 19; i >= 0; i--) {
        void *block = claim_pinned(tokens[i], 2 * MIB, i);
        OK(pinpool_free(last));
        last = block;
    }
    OK(pinpool_free(last));
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 16 * MIB);
    OK(pinpool_channel_trim(channel, SIZE_MAX));
    ck_assert_uint_eq(resident_in_channel(), channel_stats().pinned_bytes);
}

TEST(a_move_waits_for_pending_blocks_but_not_for_kept_ones)
{
    set_up_elastic(NULL, 2 * MIB);
    pinpool_producer *producer = new_producer();
    void *device = new_device_memory(2 * MIB);
    void *first = claim_pinned(make_token(producer, 2 * MIB, 1), 2 * MIB, 1);
    void *second = claim(make_token(producer, 2 * MIB, 2), 2 * MIB, 2);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_channel_pin(channel, &second));
    EXPECT_MESSAGE("the channel may pin only 2 MiB");
    ck_assert(all_bytes_are(second, 2 * MIB, 2));
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemcpyAsync(device, first, 2 * MIB, cudaMemcpyHostToDevice, stream));
    OK(pinpool_free_async(first, stream));
    pthread_t resumer = resume_later();
    OK(pinpool_channel_pin(channel, &second));
    join_thread(resumer);
    ck_assert(all_bytes_are(second, 2 * MIB, 2) && device_bytes_are(device, 2 * MIB, 1));
    OK(pinpool_free(second));
}

static const char *const refusals[] = {"cudaHostRegister", "cudaHostRegister", "host memory"};

SIM_TEST_EACH(blocks_still_arrive_where_the_driver_will_not_pin, refusals)
{
    if (_i == 0)
        setenv("PINPOOL_SIM_LACKS", "register", 1);
    set_up_elastic("source=hostalloc", 0);
    if (_i == 1)
        sim->fail_call("cudaHostRegister", 1, cudaErrorNotPermitted);
    if (_i == 2)
        sim->limit_pins(0, 0);
    void *block = claim(make_token(new_producer(), 4 * MIB, 1), 4 * MIB, 1);
    EXPECT(_i < 2 ? PINPOOL_ERR_UNSUPPORTED : PINPOOL_ERR_NO_MEMORY,
           pinpool_channel_pin(channel, &block));
    EXPECT_MESSAGE(refusals[_i]);
    ck_assert(stats_of(pool).pinned_bytes == 0 && resident_in_channel() == 4 * MIB);
    sim->limit_pins(SIZE_MAX, SIZE_MAX);
    OK(pinpool_channel_trim(channel, 0));
    EXPECT(_i == 0 ? PINPOOL_ERR_UNSUPPORTED : PINPOOL_OK, pinpool_channel_pin(channel, &block));
    OK(pinpool_free(block));
}

TEST_WITH(NO_SANITIZER, a_producer_under_a_limit_on_address_space_maps_only_its_blocks)
{
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){(rlim_t)1 << 46, RLIM_INFINITY}) == 0);
    set_up_elastic("source=pageable", 0);
    pinpool_producer *producer = new_producer();
    void *blocks[12];
    for (int i = 0; i < 12; i++)
        blocks[i] = memset(must_take(producer, 2 * MIB), i, 2 * MIB);
    for (int i = 0; i < 12; i++) {
        pinpool_token token;
        OK(pinpool_producer_publish(producer, blocks[i], &token));
        ck_assert_int_eq(msync(blocks[i], 1, MS_ASYNC), -1);
        OK(pinpool_free(claim(token, 2 * MIB, i)));
    }
}

TEST(an_unpinned_block_takes_nothing_of_the_budget)
{
    set_up_elastic("", 0);
    pinpool_producer *producer = new_producer();
    void *block;
    pinpool_token token;
    EXPECT(PINPOOL_ERR_INVALID, pinpool_producer_alloc_unpinned(producer, 0, &block));
    OK(pinpool_producer_alloc_unpinned(producer, 3 * MIB, &block));
    OK(pinpool_producer_publish(producer, memset(block, 7, 3 * MIB), &token));
    block = claim(token, 3 * MIB, 7);
    ck_assert(!is_pinned(block) && stats_of(pool).pinned_bytes == 0);
    OK(pinpool_free(block));
    pinpool_channel *fixed;
    OK(pinpool_channel_create(pool, MIB, &fixed));
    OK(pinpool_producer_connect(pinpool_channel_address(fixed), &producer));
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_producer_alloc_unpinned(producer, 1, &block));
    OK(pinpool_producer_close(producer));
    OK(pinpool_channel_destroy(fixed));
}

TEST(what_an_elastic_channel_cannot_do_is_a_clear_error)
{
    set_up_elastic("source=pageable,max_pinned=1G", 0);
    pinpool_channel *other;
    EXPECT(PINPOOL_ERR_INVALID, pinpool_channel_create_elastic(NULL, 0, &other));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_channel_create_elastic(pool, 0, NULL));
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_channel_create_elastic(pool, SIZE_MAX, &other));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_channel_trim(NULL, 0));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_channel_pin(channel, NULL));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_destroy(pool));
    void *block = new_block(pool, 100);
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_channel_pin(channel, &block));
    pinpool_producer *producer = new_producer();
    EXPECT(PINPOOL_ERR_NO_MEMORY, pinpool_producer_alloc(producer, SIZE_MAX, 0, &block));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_producer_free(producer, &block));
    block = claim(make_token(producer, 100, 1), 100, 1);
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_channel_pin(channel, &block));
    ck_assert_int_eq(write(channel->memory.file, "a log line\n", 11), -1);
    OK(pinpool_free(block));
    struct rlimit before;
    REQUIRE(getrlimit(RLIMIT_FSIZE, &before) == 0);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4 * MIB, before.rlim_max}) == 0);
    pinpool_status status = pinpool_producer_alloc(producer, 4 * MIB, 0, &block);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &before) == 0);
    EXPECT(PINPOOL_ERR_IO, status);
    EXPECT_MESSAGE("ulimit -f");
}

static atomic_bool is_over;

static void *squeeze(void *unused)
{
    for (uint64_t seed = 3; !is_over; sleep_ms(1)) {
        void *block;
        if (pinpool_alloc(pool, MIB + random_below(&seed, 8 * MIB), &block) == PINPOOL_OK)
            OK(pinpool_free(block));
        OK(random_below(&seed, 2) ? pinpool_trim(pool, 0) : pinpool_channel_trim(channel, 0));
    }
    return unused;
}

static void *produce_and_consume(void *argument)
{
    pinpool_producer *producer = argument;
    uint64_t seed = (uintptr_t)argument;
    for (int round = 0; round < 100; round++) {
        size_t size = 1 + random_below(&seed, (size_t)128 << random_below(&seed, 16));
        void *block = claim(make_token(producer, size, round), size, round);
        pinpool_status status = pinpool_channel_pin(channel, &block);
        REQUIRE(status == PINPOOL_ERR_BUDGET || (status == PINPOOL_OK && is_pinned(block)));
        REQUIRE(all_bytes_are(block, size, round));
        OK(pinpool_free(block));
    }
    return NULL;
}

TEST(growth_moves_and_trims_on_several_threads_keep_bytes_and_budget)
{
    set_up_elastic("max_pinned=16M", 0);
    pthread_t squeezer = start_thread(squeeze, NULL);
    pthread_t threads[3];
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        threads[i] = start_thread(produce_and_consume, new_producer());
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        join_thread(threads[i]);
    is_over = true;
    join_thread(squeezer);
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 16 * MIB);
    OK(pinpool_trim(pool, 0));
    ck_assert(stats_of(pool).pinned_bytes == 0 && resident_in_channel() == 0);
}

static void *cancel_until(void *is_done)
{
    for (; !*(atomic_bool *)is_done; sleep_ms(5))
        OK(pinpool_cancel_waits(pool));
    return NULL;
}

TEST(a_pin_that_waits_for_a_pending_block_can_be_cancelled)
{
    set_up_elastic("max_pinned=64M", 4 * MIB);
    pinpool_producer *producer;
    OK(pinpool_producer_connect(pinpool_channel_address(channel), &producer));
    void *first = claim_pinned(make_token(producer, 4 * MIB, 1), 4 * MIB, 1);
    void *second = claim(make_token(producer, 4 * MIB, 2), 4 * MIB, 2);
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_free_async(first, stream));
    atomic_bool is_done = false;
    pthread_t thread = start_thread(cancel_until, &is_done);
    pinpool_status status = pinpool_channel_pin(channel, &second);
    is_done = true;
    join_thread(thread);
    resume_and_finish(stream);
    ck_assert_int_eq(status, PINPOOL_ERR_CANCELLED);
    ck_assert(all_bytes_are(second, 4 * MIB, 2));
    OK(pinpool_free(second));
    OK(pinpool_producer_close(producer));
}
