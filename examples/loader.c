/* Sends standard input to the GPU, reading each batch while the ones before it are copied. */
#include <cuda_runtime_api.h>
#include <pinpool.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static void check(bool failed, const char *(*reason)(void))
{
    if (failed) {
        (void)fprintf(stderr, "loader: %s\n", reason());
        exit(1);
    }
}

static const char *cuda_error(void)
{
    return cudaGetErrorString(cudaGetLastError());
}

int main(void)
{
    enum { BATCH = 4 << 20 };
    pinpool_pool *pool;
    cudaStream_t stream;
    void *device, *batch;
    check(pinpool_default("max_pinned=64M", &pool), pinpool_last_error);
    check(cudaStreamCreate(&stream) || cudaMalloc(&device, BATCH), cuda_error);

    size_t total = 0;
    for (size_t size = BATCH; size == BATCH; total += size) {
        check(pinpool_alloc(pool, BATCH, &batch), pinpool_last_error); /* waits at the budget */
        size = fread(batch, 1, BATCH, stdin);
        check(cudaMemcpyAsync(device, batch, size, cudaMemcpyHostToDevice, stream), cuda_error);
        check(pinpool_free_async(batch, stream), pinpool_last_error); /* reused after the copy */
        /* Launch the kernels that read device on stream here. */
    }

    check(cudaStreamSynchronize(stream) || cudaFree(device), cuda_error);
    check(pinpool_shutdown(), pinpool_last_error);
    printf("%zu bytes%s\n", total, ferror(stdin) ? ", then a read error" : "");
    return ferror(stdin);
}
