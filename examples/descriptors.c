/* Sends many small pinned descriptors to the GPU, from jemalloc arenas over a pool. */
#include <cuda_runtime_api.h>
#include <pinpool-jemalloc.h>
#include <stdio.h>

struct descriptor {
    int request;
    int tokens[31];
};

int main(void)
{
    pinpool_pool *pool;
    pinpool_jemalloc *allocator;
    void *device;
    struct descriptor last;
    if (cudaMalloc(&device, sizeof last) || pinpool_default("max_pinned=64M", &pool) ||
        pinpool_jemalloc_create(pool, 1, &allocator))
        goto failed;
    for (int request = 1; request <= 10000; request++) {
        void *descriptor;
        if (pinpool_jemalloc_alloc(allocator, sizeof last, &descriptor))
            goto failed;
        *(struct descriptor *)descriptor = (struct descriptor){.request = request};
        if (cudaMemcpyAsync(device, descriptor, sizeof last, cudaMemcpyHostToDevice, NULL) ||
            pinpool_jemalloc_free_async(descriptor, NULL))
            goto failed;
    }
    if (cudaMemcpy(&last, device, sizeof last, cudaMemcpyDeviceToHost) || cudaFree(device) ||
        pinpool_jemalloc_destroy(allocator) || pinpool_shutdown())
        goto failed;
    printf("request %d arrived last\n", last.request);
    return 0;

failed:
    (void)fprintf(stderr, "pinpool: %s; CUDA: %s\n", pinpool_last_error(),
                  cudaGetErrorString(cudaGetLastError()));
    return 1;
}
