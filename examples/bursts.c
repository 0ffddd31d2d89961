/* Three bursts of ever larger batches with pauses between, for a trace that is worth looking at.
 * It needs the driver of CUDA 12.2, for source=vmm. */
#include <cuda_runtime_api.h>
#include <pinpool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MIB = 1 << 20, LARGEST = 48 * MIB, KEPT = 3, BATCHES = 24 };

static void check(int failed)
{
    if (failed) {
        (void)fprintf(stderr, "bursts: %s; CUDA: %s\n", pinpool_last_error(),
                      cudaGetErrorString(cudaGetLastError()));
        exit(1);
    }
}

/* Stands for a training step, which is slower than filling a batch. */
static void compute(void *milliseconds)
{
    (void)nanosleep(&(struct timespec){.tv_nsec = *(long *)milliseconds * 1000000}, NULL);
}

static void burst(pinpool_pool *pool, size_t size, void *device, cudaStream_t stream)
{
    static long step_ms = 25;
    void *ready[KEPT];
    for (size_t i = 0; i < BATCHES + KEPT; i++) {
        if (i >= KEPT) {
            check(cudaMemcpyAsync(device, ready[i % KEPT], size, cudaMemcpyHostToDevice, stream));
            check(pinpool_free_async(ready[i % KEPT], stream));
            check(cudaLaunchHostFunc(stream, compute, &step_ms));
        }
        if (i < BATCHES) {
            check(pinpool_alloc(pool, size, &ready[i % KEPT]));
            memset(ready[i % KEPT], 1, size);
        }
    }
    check(cudaStreamSynchronize(stream));
}

int main(void)
{
    static long pause_ms = 400;
    pinpool_pool *pool;
    cudaStream_t stream;
    void *device;
    check(pinpool_default("source=vmm,max_pinned=320M,decay=150ms", &pool));
    check(cudaStreamCreate(&stream) || cudaMalloc(&device, LARGEST));
    for (size_t size = LARGEST / 16; size <= LARGEST; size *= 4) {
        burst(pool, size, device, stream);
        compute(&pause_ms);
    }
    check(cudaFree(device) || pinpool_shutdown());
    return 0;
}
