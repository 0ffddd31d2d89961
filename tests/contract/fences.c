/* Has this stream got this far? */
#include "support/fixtures.h"

static pinpool_fence fence_on(pinpool_pool *pool, cudaStream_t stream)
{
    pinpool_fence fence;
    OK(pinpool_fence_record(pool, stream, &fence));
    return fence;
}

TEST(a_fence_is_reached_when_its_own_stream_gets_there)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    cudaStream_t other = new_stream();
    pinpool_fence before = fence_on(pool, stream);
    CUDA(cudaStreamSynchronize(stream));
    stop_stream(stream);
    pinpool_fence after = fence_on(pool, stream);
    pinpool_fence elsewhere = fence_on(pool, other);
    CUDA(cudaStreamSynchronize(other));
    ck_assert(before.timeline == after.timeline && before.position < after.position);
    for (int i = 0; i < 3; i++) {
        OK(pinpool_fence_query(pool, elsewhere));
        EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_fence_query(pool, after));
        OK(pinpool_fence_query(pool, before));
        OK(pinpool_trim(pool, 0));
    }
    resume_and_finish(stream);
    OK(pinpool_fence_query(pool, after));
    ck_assert_uint_eq(stats_of(pool).pin_calls, 0);
}

TEST(a_fence_outlives_its_timeline)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    pinpool_fence old = fence_on(pool, stream);
    CUDA(cudaStreamSynchronize(stream));
    OK(pinpool_trim(pool, 0));
    stop_stream(stream);
    pinpool_fence new = fence_on(pool, stream);
    OK(pinpool_fence_query(pool, old));
    OK(pinpool_fence_query(pool, (pinpool_fence){0}));
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_fence_query(pool, new));
}

SIM_TEST(a_fence_whose_query_failed_is_not_reached_until_a_later_one_is)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    pinpool_fence fence = fence_on(pool, stream);
    sim->fail_call("cuEventQuery", 1, cudaErrorUnknown);
    OK(pinpool_trim(pool, 0));
    OK(pinpool_trim(pool, 0));
    EXPECT(PINPOOL_ERR_CUDA, pinpool_fence_query(pool, fence));
    fence_on(pool, stream);
    OK(pinpool_fence_query(pool, fence));
    fence_on(pool, stream);
    sim->fail_call("cuEventQuery", 1, cudaErrorUnknown); /* destroy must cope with a lost fence */
}

SIM_TEST(a_failed_query_does_not_lose_the_fences_before_it)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stopped_stream();
    pinpool_fence first = fence_on(pool, stream);
    fence_on(pool, stream);
    sim->fail_call("cuEventQuery", 1, cudaErrorUnknown);
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_fence_query(pool, first));
    resume_and_finish(stream);
    OK(pinpool_fence_query(pool, first));
}

TEST(a_fence_under_capture_is_reached_when_its_graph_is_gone)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    pinpool_fence in_graph;
    pinpool_fence after;
    OK(pinpool_fence_record(pool, stream, &in_graph));
    cudaGraph_t graph = end_capture(stream);
    OK(pinpool_fence_record(pool, stream, &after));
    CUDA(cudaStreamSynchronize(stream));
    OK(pinpool_fence_query(pool, after));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_fence_query(pool, in_graph));
    CUDA(cudaGraphDestroy(graph));
    while (pinpool_fence_query(pool, in_graph) == PINPOOL_ERR_BUSY)
        sleep_ms(1);
    OK(pinpool_fence_query(pool, in_graph));
}

TEST(a_graph_can_outlive_the_pool_of_its_fence)
{
    pinpool_pool *pool;
    OK(pinpool_create(on_source(NULL), &pool));
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    pinpool_fence fence;
    OK(pinpool_fence_record(pool, stream, &fence));
    OK(pinpool_destroy(pool));
    CUDA(cudaGraphDestroy(end_capture(stream)));
}
