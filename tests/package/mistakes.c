/* Makes the mistake that its argument names, for ASan and Valgrind to find, or else none. */
#include <cuda_runtime_api.h>
#include <pinpool.h>
#include <stdlib.h>
#include <string.h>

static pinpool_pool *pool;

static char *filled_block(size_t size)
{
    void *block;
    if (pinpool_alloc(pool, size, &block) != PINPOOL_OK)
        exit(2);
    return memset(block, 1, size);
}

/* Goes through the quarantine, a graph, a trim and new chunks, and must raise no alarm. */
static int behave(void)
{
    cudaStream_t stream;
    cudaGraph_t graph;
    void *device;
    int failed = cudaStreamCreate(&stream) || cudaMalloc(&device, 1 << 20);
    for (size_t i = 0; i < 100 && !failed; i++) {
        size_t size = (size_t)3 << i % 18;
        char *block = filled_block(size);
        failed = cudaMemcpyAsync(device, block, size, cudaMemcpyHostToDevice, stream) ||
                 pinpool_free_async(block, stream) || (i % 40 == 0 && pinpool_trim(pool, 0));
    }
    return failed || cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) ||
           pinpool_free_async(filled_block(100), stream) || cudaStreamEndCapture(stream, &graph) ||
           cudaGraphDestroy(graph) || cudaStreamDestroy(stream) || cudaFree(device);
}

int main(int count, char **arguments)
{
    const char *mistake = count > 1 ? arguments[1] : "";
    /* A mistake comes alone: Valgrind names any earlier block that lay at its address. */
    if (pinpool_default(NULL, &pool) != PINPOOL_OK || (!*mistake && behave()))
        return 2;
    char *block = filled_block(100);
    if (strcmp(mistake, "overrun") == 0)
        block[100] = 1;
    pinpool_free(block);
    if (strcmp(mistake, "stale") == 0)
        block[0] = 1;
    return pinpool_shutdown() == PINPOOL_OK ? 0 : 2;
}
