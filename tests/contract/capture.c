/* No call breaks a stream capture, and a captured use keeps its block. */
#include "support/fixtures.h"

#include <unistd.h>

static void *grow_poll_and_trim(void *stream)
{
    pinpool_pool *pool;
    OK(pinpool_create(NULL, &pool));
    for (int i = 0; i < 100; i++)
        free_one_on(pool, 100 * KIB, stream);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_gt(stats_of(pool).event_queries, 0);
    OK(pinpool_destroy(pool));
    return NULL;
}

static void replay(cudaStream_t stream, cudaGraph_t graph)
{
    cudaGraphExec_t executable;
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphLaunch(executable, stream));
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaGraphExecDestroy(executable));
    CUDA(cudaGraphDestroy(graph));
}

static const bool on_another_thread[] = {true, false};

TEST_EACH(a_global_capture_survives_a_pools_whole_life, on_another_thread)
{
    void *device = new_device_memory(KIB);
    cudaStream_t other = new_stream();
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CUDA(cudaMemsetAsync(device, 3, KIB, stream));
    if (on_another_thread[_i])
        join_thread(start_thread(grow_poll_and_trim, other));
    else
        grow_poll_and_trim(other);
    cudaGraph_t graph;
    CUDA(cudaStreamEndCapture(stream, &graph));
    replay(stream, graph);
    ck_assert(device_bytes_are(device, KIB, 3));
}

/* The legacy stream cannot be asked anything while a blocking stream captures. */
TEST(destroying_a_pool_with_a_held_block_spares_a_capture)
{
    pinpool_pool *pool;
    OK(pinpool_create(NULL, &pool));
    cudaStream_t stream;
    CUDA(cudaStreamCreate(&stream));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT(PINPOOL_ERR_CUDA, pinpool_free_async(must_alloc(pool, MIB), NULL));
    ck_assert_uint_eq(stats_of(pool).held_bytes, MIB);
    OK(pinpool_destroy(pool));
    cudaGraph_t graph;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaStreamDestroy(stream));
}

TEST(a_use_recorded_under_capture_holds_its_block)
{
    pinpool_pool *pool = new_pool(NULL);
    void *device = new_device_memory(MIB);
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    void *block = memset(must_alloc(pool, MIB), 5, MIB);
    CUDA(cudaMemcpyAsync(device, block, MIB, cudaMemcpyHostToDevice, stream));
    OK(pinpool_record(block, stream));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_wait(block, PINPOOL_WAIT_FOREVER));
    OK(pinpool_free(block));
    cudaGraph_t graph;
    CUDA(cudaStreamEndCapture(stream, &graph));
    OK(pinpool_trim(pool, 0));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_destroy(pool));
    ck_assert_uint_eq(stats_of(pool).held_bytes, MIB);
    for (int i = 0; i < 8; i++)
        memset(must_alloc(pool, MIB), 6, MIB);
    replay(stream, graph);
    ck_assert(device_bytes_are(device, MIB, 5));
    _exit(0); /* the hold has no end, so the pool cannot be cleaned up */
}
