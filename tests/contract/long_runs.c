/* Events, metadata and pinned bytes stay flat. */
#include "support/fixtures.h"

static void expect_flat(pinpool_pool *pool)
{
    pinpool_stats stats = stats_of(pool);
    ck_assert_uint_le(stats.events, 2000);
    ck_assert_uint_le(stats.metadata_bytes, MIB);
    ck_assert_uint_eq(stats.peak_pinned_bytes, 2 * MIB);
}

TEST(one_block_recorded_ten_million_times_costs_a_few_events)
{
    pinpool_pool *pool = new_pool("decay=off"); /* another thread's poll would borrow one more */
    void *block = new_block(pool, KIB);
    cudaStream_t streams[] = {new_stream(), new_stopped_stream()};
    for (int i = 0; i < 10000000; i++)
        OK(pinpool_record(block, streams[i % 1000 == 0]));
    ck_assert_uint_le(stats_of(pool).events, 4);
    expect_flat(pool);
}

TEST(short_lived_streams_leave_nothing_behind)
{
    pinpool_pool *pool = new_pool(NULL);
    for (int i = 0; i < 100000; i++) {
        cudaStream_t stream;
        CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        free_one_on(pool, KIB, stream);
        CUDA(cudaStreamDestroy(stream));
    }
    CUDA(cudaDeviceSynchronize());
    ck_assert_uint_eq(stats_of(pool).streams, 0);
    expect_flat(pool);
}

static void *use_pool_briefly(void *pool)
{
    OK(pinpool_free(must_alloc(pool, 300 * KIB)));
    return must_alloc(pool, 100);
}

TEST(short_lived_threads_leave_nothing_behind)
{
    pinpool_pool *pool = new_pool(NULL);
    for (int i = 0; i < 10000; i++)
        OK(pinpool_free(join_thread(start_thread(use_pool_briefly, pool))));
    pinpool_stats stats = stats_of(pool);
    ck_assert(stats.live_bytes == 0 && stats.total_blocks == 20000);
    expect_flat(pool);
}

TEST(a_steady_cycle_polls_less_than_once_in_16_records)
{
    enum { RECORDS = 20000 };
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    for (int i = 0; i < RECORDS; i++)
        free_one_on(pool, 4 * KIB, stream);
    ck_assert_uint_le(stats_of(pool).event_queries, RECORDS / 16);
    expect_flat(pool);
}
