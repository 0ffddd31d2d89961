/* Runs the manual's fragments of C, each of which manual.tap has put in a file PAGE-N.inc. */
#include <cuda_runtime_api.h>
#include <pinpool/channel.h>
#include <pinpool/stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef WITH_JEMALLOC
#include <pinpool-jemalloc.h>
#endif

#define REQUIRE(condition) ((condition) ? (void)0 : (puts("false: " #condition), exit(1)))

static const size_t size = 1 << 16;
static pinpool_pool *pool;
static cudaStream_t stream;
static void *device;
static char host[1 << 16];

static void fill(void *memory)
{
    memset(memory, 7, size);
}

static void *filled_block(void)
{
    void *block;
    REQUIRE(pinpool_alloc(pool, size, &block) == PINPOOL_OK);
    fill(block);
    return block;
}

/* Also requires that no block is left, and clears the device for the next fragment. */
static void require_arrival(size_t count)
{
    pinpool_stats stats;
    REQUIRE(!cudaDeviceSynchronize() && !cudaMemcpy(host, device, size, cudaMemcpyDeviceToHost));
    REQUIRE(host[0] == 7 && host[count - 1] == 7);
    REQUIRE(!pinpool_get_stats(pool, &stats, sizeof stats) && stats.live_bytes == 0);
    REQUIRE(!cudaMemcpy(device, memset(host, 0, size), size, cudaMemcpyHostToDevice));
    REQUIRE(!cudaDeviceSynchronize());
}

static void usage(void)
{
    void *batch = filled_block(), *table = filled_block(), *on_gpu_0, *on_gpu_1 = device;
    cudaStream_t stream_0 = NULL, stream_1 = stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    REQUIRE(!cudaMalloc(&on_gpu_0, size));
#include "usage-1.inc"
#include "usage-2.inc"
    require_arrival(size);
    REQUIRE(!cudaGraphInstantiate(&executable, graph, 0) && !cudaGraphLaunch(executable, stream));
    require_arrival(size);
}

static void launch_kernels(void *memory, cudaStream_t on)
{
    REQUIRE(!cudaMemsetAsync(memory, 7, size, on));
}

static void staging(void)
{
#include "staging-1.inc"
    REQUIRE(host[size - 1] == 7);
    FILE *file = tmpfile();
    REQUIRE(file && fwrite(host, 1, size, file) == size && !fflush(file));
    require_arrival(size);
    int descriptor = fileno(file);
    uint64_t offset = 0;
#include "staging-3.inc"
    REQUIRE(arrived == size);
    require_arrival(size);
    fill(host);
    size_t bias_bytes = 10, weight_bytes = size - bias_bytes;
    char *weights = device, *bias = weights + weight_bytes;
    const char *host_weights = host, *host_bias = host;
#include "staging-2.inc"
    require_arrival(size);
}

static void channels(void)
{
    pinpool_channel *channel;
    pinpool_producer *producer;
    pinpool_token token;
    void *batch;
    size_t size = sizeof host;
    int64_t timeout_ms = 10000;
#include "staging-4.inc"
    require_arrival(size);
    REQUIRE(!pinpool_producer_close(producer) && !pinpool_channel_destroy(channel));
}

static void jemalloc(void)
{
#ifdef WITH_JEMALLOC
    const char sevens[8] = {7, 7, 7, 7, 7, 7, 7, 7};
    const char(*descriptor)[8] = &sevens;
    void *object;
#include "usage-3.inc"
    REQUIRE(!cudaDeviceSynchronize() && !pinpool_jemalloc_destroy(allocator));
    require_arrival(sizeof sevens);
#endif
}

int main(void)
{
#include "options-1.inc"
    REQUIRE(pool && !cudaStreamCreate(&stream) && !cudaMalloc(&device, size));
    usage();
    staging();
    channels();
    jemalloc();
    return 0;
}
