/* Runs the named benchmarks. Use bench/run, which builds this and the PyTorch peer. */
#include "bench.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct benchmark {
    const char *name;
    void (*run)(void);
    bool needs_gpu;
} benchmarks[] = {
    {"calls", bench_calls, true},
    {"jemalloc", bench_jemalloc, true},
    {"jemalloc-memory", bench_jemalloc_memory, false},
    {"scaling", bench_scaling, true},
    {"sources", bench_sources, true},
    {"staging", bench_staging, true},
    {"channel", bench_channel, true},
    {"replacements", bench_replacements, true},
    {"overlap", bench_overlap, true},
    {"memory", bench_memory, false},
    {"kept", bench_kept, false},
    {"memory-copies", bench_memory_with_copies, true},
};

static const struct benchmark *find_benchmark(const char *name)
{
    for (size_t i = 0; i < sizeof benchmarks / sizeof *benchmarks; i++) {
        if (strcmp(benchmarks[i].name, name) == 0)
            return &benchmarks[i];
    }
    die(name, "no such benchmark; see bench/run --help");
}

int main(int argc, char **argv)
{
    bool simulated = dlsym(RTLD_DEFAULT, "pinpool_sim") != NULL;
    for (int i = 1; i < argc; i++) {
        if (find_benchmark(argv[i])->needs_gpu && simulated)
            die(argv[i], "this benchmark means nothing on the simulator");
    }
    struct cudaDeviceProp properties;
    CUDA(cudaGetDeviceProperties(&properties, 0));
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    printf("pinpool %s on %s\n", pinpool_version(), properties.name);
    for (size_t i = 0; i < MAX_THREADS; i++)
        stream_number(i);
    find_allocators(getenv("PINPOOL_BENCH_PYTORCH"), simulated);
    if (!allocators[PYTORCH])
        printf("PyTorch is not loaded: the targets that are relative to it are skipped.\n");
    for (int i = 1; i < argc; i++)
        find_benchmark(argv[i])->run();
    printf("\n%d targets missed\n", targets_missed);
    return targets_missed > 0;
}
