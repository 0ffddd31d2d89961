/* How much is pinned: chunks, reserve and trim. */
#include "support/fixtures.h"

static const size_t odd_sizes[] = {129 * MIB + MIB / 2, 8 * GIB + GIB / 10};

TEST_EACH(a_large_block_pins_at_most_2_mib_more, odd_sizes)
{
    pinpool_pool *pool = new_pool("max_pinned=16G");
    /* These sources touch their memory, of which a host without a GPU may not have so much. */
    size_t size = odd_sizes[_i] % (sim && !source_is("hostalloc") ? GIB : SIZE_MAX);
    char *block = new_block(pool, size);
    block[0] = block[size - 1] = 1;
    ck_assert_uint_le(stats_of(pool).pinned_bytes, size + 2 * MIB);
}

static const uint64_t seeds[] = {1, 2, 3, 4, 5, 6, 7, 8};

TEST_EACH(a_repeated_step_stops_pinning, seeds)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    uint64_t pins_after_five = 0;
    for (int step = 1; step <= 30; step++) {
        uint64_t seed = seeds[_i];
        void *blocks[155];
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
            size_t limit = (size_t)256 << random_below(&seed, 18);
            blocks[i] = must_alloc(pool, 1 + random_below(&seed, limit));
        }
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
            OK(pinpool_free_async(blocks[i], stream));
        CUDA(cudaStreamSynchronize(stream));
        if (step == 5)
            pins_after_five = stats_of(pool).pin_calls;
    }
    ck_assert_uint_eq(stats_of(pool).pin_calls, pins_after_five);
}

static const char *const sources[] = {"max_pinned=2G", "max_pinned=2G,source=pageable"};

TEST_EACH(trim_gives_the_host_its_memory_back, sources)
{
    pinpool_pool *pool = new_pool(sources[_i]);
    OK(pinpool_free(memset(must_alloc(pool, GIB), 1, GIB)));
    size_t before = resident_bytes();
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
    ck_assert_uint_le(resident_bytes() + GIB / 10 * 9, before);
}

TEST(trim_keeps_what_it_is_asked_to_and_what_is_in_use)
{
    pinpool_pool *pool = new_pool("source=pageable");
    void *blocks[4];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        blocks[i] = must_alloc(pool, 64 * MIB);
    for (size_t i = 1; i < ARRAY_LENGTH(blocks); i++)
        OK(pinpool_free(blocks[i]));
    OK(pinpool_trim(pool, SIZE_MAX));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 256 * MIB);
    OK(pinpool_trim(pool, 130 * MIB));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 192 * MIB);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 64 * MIB);
    OK(pinpool_free(blocks[0]));
}

static pthread_barrier_t barrier;

static void *stock_a_cache_and_stay(void *pool)
{
    OK(pinpool_free(must_alloc(pool, 100)));
    OK(pinpool_free(must_alloc(pool, MIB)));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return NULL;
}

static const bool by_trim[] = {true, false};

TEST_EACH(another_threads_cache_is_taken_back, by_trim)
{
    pinpool_pool *pool = new_pool(NULL);
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t thread = start_thread(stock_a_cache_and_stay, pool);
    pthread_barrier_wait(&barrier);
    if (by_trim[_i])
        OK(pinpool_trim(pool, 0));
    else
        new_block(pool, 2 * MIB);
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, by_trim[_i] ? 0 : 2 * MIB);
    pthread_barrier_wait(&barrier);
    join_thread(thread);
}

TEST(a_reserve_is_one_chunk_that_outlasts_trim)
{
    pinpool_pool *pool = new_pool("reserve=100M");
    OK(pinpool_free(must_alloc(pool, 100 * MIB)));
    OK(pinpool_reserve(pool, 10 * MIB));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pin_calls, 1);
    OK(pinpool_reserve(pool, 120 * MIB));
    OK(pinpool_trim(pool, 0));
    pinpool_stats stats = stats_of(pool);
    ck_assert(stats.pinned_bytes == 120 * MIB && stats.reserved_bytes == 120 * MIB);
}

TEST_WITH(CHUNKS, a_reserve_replaces_idle_chunks_but_not_live_ones)
{
    pinpool_pool *pool = new_pool("max_pinned=32M");
    void *block = must_alloc(pool, MIB);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_reserve(pool, 33 * MIB));
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_reserve(pool, 32 * MIB));
    OK(pinpool_free(block));
    OK(pinpool_reserve(pool, 32 * MIB));
    ck_assert_uint_eq(stats_of(pool).largest_free_bytes, 32 * MIB);
}

static const struct shrink_case {
    const char *options;
    bool use_in_flight;
    size_t unpins;
} shrink_cases[] = {{NULL, false, 1}, {NULL, true, 0}, {"shrink_before_growth=off", false, 0}};

TEST_EACH_WITH(CHUNKS, idle_chunks_go_before_growth_unless_that_could_stall, shrink_cases)
{
    pinpool_pool *pool = new_pool(shrink_cases[_i].options);
    void *small = new_block(pool, KIB);
    OK(pinpool_free(must_alloc(pool, 70 * MIB)));
    if (shrink_cases[_i].use_in_flight)
        OK(pinpool_record(small, new_stopped_stream()));
    new_block(pool, 200 * MIB);
    ck_assert_uint_eq(stats_of(pool).unpin_calls, shrink_cases[_i].unpins);
}

TEST(a_growing_buffer_stays_modest_when_nothing_can_be_unpinned)
{
    pinpool_pool *pool = new_pool(NULL);
    OK(pinpool_record(new_block(pool, KIB), new_stopped_stream()));
    for (size_t size = MIB; size <= 256 * MIB; size += MIB)
        OK(pinpool_free(must_alloc(pool, size)));
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 512 * MIB);
}

TEST(stats_follow_a_block_round_its_loop)
{
    pinpool_pool *pool = new_pool("max_pinned=1G");
    cudaStream_t stream = new_stopped_stream();
    void *block = must_alloc(pool, MIB - 5);
    pinpool_stats stats = stats_of(pool);
    ck_assert(stats.live_bytes == MIB - 5 && stats.live_blocks == 1 && stats.total_blocks == 1);
    ck_assert(stats.cached_bytes == MIB && stats.largest_free_bytes == MIB);
    ck_assert(stats.pinned_bytes == 2 * MIB && stats.max_pinned_bytes == GIB);
    OK(pinpool_free_async(block, stream));
    stats = stats_of(pool);
    ck_assert(stats.live_bytes == 0 && stats.pending_bytes == MIB - 5 && stats.cached_bytes == MIB);
    ck_assert(stats.streams == 1 && stats.events == 1);
    resume_and_finish(stream);
    stats = stats_of(pool);
    ck_assert(stats.pending_bytes == 0 && stats.largest_free_bytes == 2 * MIB &&
              stats.streams == 0);
    OK(pinpool_trim(pool, 0));
    stats = stats_of(pool);
    ck_assert(stats.pinned_bytes == 0 && stats.peak_pinned_bytes == 2 * MIB && stats.events == 0);
    ck_assert(stats.total_pinned_bytes == 2 * MIB && stats.pin_calls == 1 &&
              stats.unpin_calls == 1);
    OK(pinpool_reset_peak(pool));
    ck_assert_uint_eq(stats_of(pool).peak_pinned_bytes, 0);
}
