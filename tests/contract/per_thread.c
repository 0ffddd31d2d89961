/* Stream 0 in a file compiled for per-thread default streams. */
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "support/fixtures.h"

static void *free_two_on_stream_0(void *pool)
{
    CUDA(cudaSetDevice(0));
    void *block = must_alloc(pool, MIB);
    OK(pinpool_record(block, 0));
    OK(pinpool_wait(block, 5000));
    OK(pinpool_free_async(block, 0));
    CUDA(cudaStreamSynchronize(0));
    return NULL;
}

/* The legacy stream would wait for the stopped one. */
TEST(stream_0_is_the_calling_threads_own)
{
    pinpool_pool *pool = new_pool(NULL);
    stop_stream(cudaStreamPerThread);
    OK(pinpool_free_async(must_alloc(pool, 4 * KIB), 0));
    join_thread(start_thread(free_two_on_stream_0, pool));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 4 * KIB);
    resume_and_finish(cudaStreamPerThread);
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 0);
}
