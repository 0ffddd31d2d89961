/* No call breaks a stream capture. */
#include "support/fixtures.h"

static void *make_every_call(void *stream)
{
    pinpool_pool *pool;
    OK(pinpool_create(on_source("max_pinned=8M"), &pool));
    for (int i = 0; i < 100; i++)
        free_one_on(pool, 100 * KIB, stream);
    free_one_on(pool, 7 * MIB, stream); /* waits at the budget, and unpins */
    void *block = must_alloc(pool, 100);
    pinpool_block found;
    pinpool_fence fence;
    OK(pinpool_lookup(block, &found, sizeof found));
    OK(pinpool_fence_record(pool, stream, &fence));
    OK(pinpool_record(block, stream));
    OK(pinpool_wait(block, PINPOOL_WAIT_FOREVER));
    OK(pinpool_fence_query(pool, fence));
    OK(pinpool_free(block));
    OK(pinpool_trim(pool, 0));
    OK(pinpool_reserve(pool, 2 * MIB));
    ck_assert_uint_gt(stats_of(pool).event_queries, 0);
    OK(pinpool_destroy(pool));
    OK(pinpool_shutdown());
    return NULL;
}

static const struct {
    enum cudaStreamCaptureMode mode;
    bool on_another_thread;
} captures[] = {
    {cudaStreamCaptureModeGlobal, true},      {cudaStreamCaptureModeGlobal, false},
    {cudaStreamCaptureModeThreadLocal, true}, {cudaStreamCaptureModeThreadLocal, false},
    {cudaStreamCaptureModeRelaxed, true},     {cudaStreamCaptureModeRelaxed, false},
};

TEST_EACH(a_capture_survives_a_pools_whole_life, captures)
{
    void *device = new_device_memory(KIB);
    cudaStream_t other = new_stream();
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, captures[_i].mode));
    CUDA(cudaMemsetAsync(device, 3, KIB, stream));
    if (captures[_i].on_another_thread)
        join_thread(start_thread(make_every_call, other));
    else
        make_every_call(other);
    cudaGraphExec_t executable = instantiate(end_capture(stream));
    CUDA(cudaGraphLaunch(executable, stream));
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaGraphExecDestroy(executable));
    ck_assert(device_bytes_are(device, KIB, 3));
}

/* The legacy stream cannot be asked anything while a blocking stream captures. */
TEST(destroying_a_pool_with_a_held_block_spares_a_capture)
{
    pinpool_pool *pool;
    OK(pinpool_create(on_source(NULL), &pool));
    cudaStream_t stream;
    CUDA(cudaStreamCreate(&stream));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT(PINPOOL_ERR_CUDA, pinpool_free_async(must_alloc(pool, MIB), NULL));
    ck_assert_uint_eq(stats_of(pool).held_bytes, MIB);
    OK(pinpool_destroy(pool));
    CUDA(cudaGraphDestroy(end_capture(stream)));
    CUDA(cudaStreamDestroy(stream));
}
