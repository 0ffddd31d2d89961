/* The replacements for cudaMallocHost and cudaFreeHost beside CUDA's own, on an idle GPU. */
#include "bench.h"

#include <pinpool/compat.h>

enum { PAIRS = 10 };

static double microseconds_per_pair(cudaError_t (*allocate)(void **, size_t),
                                    cudaError_t (*release)(void *))
{
    double started = seconds_now();
    for (int i = 0; i < PAIRS; i++) {
        void *block;
        CUDA(allocate(&block, 64 * MIB));
        CUDA(release(block));
    }
    return (seconds_now() - started) * 1e6 / PAIRS;
}

void bench_replacements(void)
{
    double ours[REPEATS + 1], cudas[REPEATS + 1]; /* the first is the warm-up */
    for (size_t i = 0; i <= REPEATS; i++) {
        ours[i] = microseconds_per_pair(pinpool_malloc_host, pinpool_free_host);
        cudas[i] = microseconds_per_pair(cudaMallocHost, cudaFreeHost);
    }
    FIGURE("cudaMallocHost and cudaFreeHost, 64 MiB", "µs",
           {STOCK, quantile(cudas + 1, REPEATS, 0.5)}, {OURS, quantile(ours + 1, REPEATS, 0.5)});
}
