/* Sends batches to the GPU, each from a pinned buffer of its own, and reads them back. */
#include <cuda_runtime_api.h>
#include <pinpool/compat.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 32, SIZE = 1 << 20, TOTAL = BATCHES * SIZE };

static void check(int error)
{
    if (error) {
        (void)fprintf(stderr, "failed with error %d\n", error);
        exit(1);
    }
}

static void check_pool(pinpool_status status)
{
    if (status != PINPOOL_OK) {
        (void)fprintf(stderr, "%s\n", pinpool_last_error());
        exit(1);
    }
}

int main(void)
{
    cudaStream_t stream;
    char *device, *batch, *all;
    check(cudaStreamCreate(&stream));
    check(cudaMalloc((void **)&device, TOTAL));

    for (size_t i = 0; i < BATCHES; i++) {
        check(pinpool_malloc_host((void **)&batch, SIZE));
        memset(batch, (int)i, SIZE);
        check(cudaMemcpyAsync(device + i * SIZE, batch, SIZE, cudaMemcpyHostToDevice, stream));
        check_pool(pinpool_free_async(batch, stream)); /* reused after the copy */
    }

    check(pinpool_malloc_host((void **)&all, TOTAL));
    check(cudaMemcpyAsync(all, device, TOTAL, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    for (int i = 0; i < TOTAL; i++)
        check(all[i] != i / SIZE);
    check_pool(pinpool_free(all)); /* its copy is over */
    printf("%d batches arrived intact\n", BATCHES);
    return 0;
}
