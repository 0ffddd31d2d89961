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

/* Keeps a GiB of these sizes in turn. With has_scratch, a block as large comes and goes each time.
 */
static void check_kept(const char *options, const size_t *sizes, size_t count, bool has_scratch)
{
    static void *blocks[4096];
    pinpool_pool *pool;
    OK(pinpool_create(on_source(options), &pool));
    size_t kept = 0, taken = 0, largest = 0;
    for (; kept < GIB && taken < ARRAY_LENGTH(blocks); taken++) {
        size_t size = sizes[taken % count];
        void *scratch = has_scratch ? must_alloc(pool, size) : NULL;
        blocks[taken] = must_alloc(pool, size);
        OK(pinpool_free(scratch));
        kept += size;
        largest = has_scratch && size > largest ? size : largest;
    }
    size_t peak = stats_of(pool).peak_pinned_bytes;
    ck_assert_msg(peak <= kept + kept / 20 + largest + 64 * MIB, "%zu bytes, from %zu on, pin %zu",
                  kept, sizes[0], peak);
    while (taken > 0)
        OK(pinpool_free(blocks[--taken]));
    OK(pinpool_destroy(pool));
}

TEST(kept_blocks_pin_their_own_size)
{
    check_kept(NULL, &(size_t){33 * MIB}, 1, false);
}

/* pageable has the same chunks as any source but vmm, and is not touched. */
TEST(kept_blocks_of_every_size_and_mixture_do)
{
    for (size_t size = MIB / 4; size <= 200 * MIB; size += size < 4 * MIB ? MIB / 4 : MIB) {
        for (size_t odd = 0; odd < 3; odd++)
            check_kept("source=pageable", &(size_t){size + odd * odd * 99999}, 1, odd == 2);
    }
    uint64_t seed = 1;
    for (size_t round = 0; round < 100; round++) {
        size_t sizes[7];
        for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++)
            sizes[i] = 1 + random_below(&seed, MIB << random_below(&seed, 8));
        check_kept("source=pageable", sizes, 2 + round % 6, false);
    }
}

/* A layer's width, and those of its keys and its feed-forward part. */
static const size_t models[][3] = {{4096, 4096, 11008}, {4096, 1024, 14336}, {2048, 256, 5632},
                                   {3584, 512, 18944},  {1536, 256, 8960},   {896, 128, 4864},
                                   {2304, 1024, 9216},  {3072, 3072, 8192},  {5120, 1024, 13824}};

TEST_EACH(a_real_models_weights_do, models)
{
    size_t row = 2 * models[_i][0], whole = row * models[_i][0];
    size_t keys = row * models[_i][1], wide = row * models[_i][2];
    size_t layer[] = {whole, keys, keys, whole, wide, wide, wide, row, row};
    check_kept("source=pageable", layer, ARRAY_LENGTH(layer), false);
}

/* Exact chunks would be outgrown at each step, and cannot be unpinned beside a busy stream. */
TEST(steps_that_grow_do_not_strand_their_chunks)
{
    pinpool_pool *pool = new_pool("source=pageable,shrink_before_growth=off");
    size_t live = 0;
    for (size_t size = 5 * MIB; size < 30 * MIB; size += size / 50) {
        void *blocks[40];
        live = 0;
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); live += size << i++ % 2)
            blocks[i] = must_alloc(pool, size << i % 2);
        for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
            OK(pinpool_free(blocks[i]));
    }
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 2 * live);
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
