// nvcc links its own runtime statically, so this program has a second one beside the library's.
#include <cstdio>
#include <cstdlib>
#include <pinpool.h>

static void require(bool holds, const char *what)
{
    if (!holds) {
        printf("failed: %s (%s)\n", what, pinpool_last_error());
        exit(1);
    }
}

// Reads the block in place, and late: a block that was reused too soon gives the wrong value.
__global__ void read_slowly(const volatile int *block, int *result)
{
    for (long long started = clock64(); clock64() - started < 200000;) {
    }
    *result = *block;
}

static void run(pinpool_pool *pool, cudaStream_t stream)
{
    enum { BATCHES = 500 };
    int *device;
    int results[BATCHES];
    require(!cudaMalloc(&device, sizeof results), "cudaMalloc");
    for (int i = 0; i < BATCHES; i++) {
        void *data;
        pinpool_block block;
        require(!pinpool_alloc(pool, 1 << 20, &data), "alloc");
        require(!pinpool_lookup(data, &block, sizeof block), "lookup");
        *static_cast<int *>(data) = i;
        read_slowly<<<1, 1, 0, stream>>>(static_cast<int *>(block.device_ptr), device + i);
        require(!pinpool_free_async(data, stream), "free_async");
    }
    require(!cudaStreamSynchronize(stream), "synchronize");
    require(!cudaMemcpy(results, device, sizeof results, cudaMemcpyDeviceToHost), "read back");
    for (int i = 0; i < BATCHES; i++)
        require(results[i] == i, "the kernel read its own batch");
    require(!cudaFree(device), "cudaFree");
}

int main()
{
    pinpool_pool *pool;
    cudaStream_t stream;
    require(!pinpool_default("max_pinned=8M", &pool), "default");
    require(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "stream");
    for (cudaStream_t each : {stream, cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread})
        run(pool, each);
    require(!pinpool_shutdown() && !cudaGetLastError(), "shutdown");
    puts("intact");
}
