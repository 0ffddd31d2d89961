/* Peak pinned bytes over peak live bytes, on four workloads. */
#include "bench.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST (768 * MIB)

enum { MAX_LIVE = 256, MAX_SEEDS = 9 };

/* The live blocks, oldest first. */
struct run {
    const struct allocator *allocator;
    void *device; /* NULL unless every block is written and copied */
    unsigned short seed[3];
    struct buffer buffers[MAX_LIVE];
    size_t sizes[MAX_LIVE];
    size_t taken;
    size_t released;
    size_t live_bytes;
    size_t peak_live_bytes;
};

static void take(struct run *run, size_t size)
{
    size_t slot = run->taken++ % MAX_LIVE;
    run->buffers[slot] = run->allocator->alloc(size);
    run->sizes[slot] = size;
    if (run->allocator == allocators[JEMALLOC])
        run->allocator->footprint(); /* it keeps no peak of its own */
    run->live_bytes += size;
    if (run->live_bytes > run->peak_live_bytes)
        run->peak_live_bytes = run->live_bytes;
    if (run->device)
        memset(run->buffers[slot].data, 1, size);
}

/* The copy is enqueued just before the free, so that it is still in flight then. */
static void release_down_to(struct run *run, size_t blocks)
{
    while (run->taken - run->released > blocks) {
        size_t slot = run->released++ % MAX_LIVE;
        run->live_bytes -= run->sizes[slot];
        if (!run->device) {
            run->allocator->free(run->buffers[slot]);
            continue;
        }
        CUDA(cudaMemcpyAsync(run->device, run->buffers[slot].data, run->sizes[slot],
                             cudaMemcpyHostToDevice, stream_number(0)));
        run->allocator->free_async(run->buffers[slot], stream_number(0));
    }
}

static void weights(struct run *run)
{
    static const size_t layer[] = {32 * MIB, 32 * MIB, 32 * MIB, 32 * MIB, 86 * MIB,
                                   86 * MIB, 86 * MIB, 8 * KIB,  8 * KIB};
    const size_t tensors = sizeof layer / sizeof *layer;
    take(run, 250 * MIB);
    for (size_t i = 0; i < 12 * tensors; i++)
        take(run, layer[i % tensors]);
}

static void batches(struct run *run)
{
    for (int i = 0; i < 2000; i++) {
        release_down_to(run, 7);
        take(run, (size_t)(exp2(6 * erand48(run->seed)) * (double)MIB));
    }
}

static void phases(struct run *run)
{
    for (size_t size = 3 * MIB; size <= LARGEST; size *= 2) {
        release_down_to(run, 0);
        while (run->live_bytes < LARGEST)
            take(run, size);
    }
}

static void growing(struct run *run)
{
    for (size_t size = MIB; size <= 256 * MIB; size += MIB) {
        release_down_to(run, 0);
        take(run, size);
    }
}

static const struct workload {
    const char *name;
    void (*run)(struct run *run);
    size_t seeds;
    double must;
    double must_on_vmm;
    double goal;
    double total_limit; /* on the bytes ever pinned, over the peak live bytes */
} workloads[] = {
    {"weights", weights, 1, 1.02, 1.01, 1.00, 0},
    {"batches", batches, MAX_SEEDS, 1.6, 1.5, 1.15, 3},
    {"phases", phases, 1, 1.6, 1.05, 1.00, 8},
    {"growing", growing, 1, 2.0, 1.05, 1.00, 8},
};

/* The median of the peaks, and the worst of the other two. */
struct ratios {
    double peak;
    double total;
    double metadata_percent;
};

static struct ratios measure(const struct workload *workload, const struct allocator *allocator,
                             void *device)
{
    size_t seeds = device && workload->seeds > 3 ? 3 : workload->seeds;
    double peaks[MAX_SEEDS];
    struct ratios ratios = {0};
    for (size_t seed = 0; seed < seeds; seed++) {
        struct run run = {
            .allocator = allocator, .device = device, .seed[2] = (unsigned short)seed};
        allocator->reset();
        workload->run(&run);
        struct footprint footprint = allocator->footprint();
        release_down_to(&run, 0);
        double live = (double)run.peak_live_bytes;
        peaks[seed] = (double)footprint.peak_pinned / live;
        ratios.total = fmax(ratios.total, (double)footprint.total_pinned / live);
        ratios.metadata_percent = fmax(ratios.metadata_percent, 100 * (double)footprint.metadata /
                                                                    (double)footprint.peak_pinned);
    }
    allocator->reset();
    ratios.peak = quantile(peaks, seeds, 0.5);
    return ratios;
}

static void run_on(enum source source, const struct workload *workload, void *device)
{
    pool_source = source;
    struct ratios ours = measure(workload, allocators[PINPOOL], device);
    pool_source = ON_HOSTALLOC;
    printf("%-10s  %-16s  %.3f (ever pinned %.2f, metadata %.2f%%)\n", workload->name,
           source_options[source], ours.peak, ours.total, ours.metadata_percent);
    if (device)
        return;
    judge_at_most("peak", ours.peak, source == ON_VMM ? workload->must_on_vmm : workload->must,
                  workload->goal);
    judge_at_most("metadata, in percent", ours.metadata_percent, 1, 1);
    if (workload->total_limit > 0)
        judge_at_most("ever pinned", ours.total, workload->total_limit, workload->total_limit);
}

/* shared and register have hostalloc's chunks, and so its figures. */
static void run_workloads(void *device)
{
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++) {
        run_on(ON_HOSTALLOC, &workloads[i], device);
        run_on(ON_VMM, &workloads[i], device);
        if (allocators[PYTORCH])
            printf("%-10s  %-16s  %.3f\n", workloads[i].name, "PyTorch",
                   measure(&workloads[i], allocators[PYTORCH], device).peak);
    }
}

void bench_memory(void)
{
    printf("\nPeak pinned bytes over peak live bytes\n");
    run_workloads(NULL);
}

void bench_jemalloc_memory(void)
{
    printf("\nPeak pinned bytes (for mallocx, mapped bytes) over peak live bytes\n");
    static const enum contender contenders[] = {PINPOOL, PINPOOL_JEMALLOC, JEMALLOC};
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++) {
        printf("%-10s", workloads[i].name);
        for (size_t k = 0; k < sizeof contenders / sizeof *contenders; k++) {
            const struct allocator *allocator = allocators[contenders[k]];
            if (!allocator)
                die("jemalloc-memory", "needs a build with jemalloc, and jemalloc preloaded");
            printf("  %s %.3f", allocator->name, measure(&workloads[i], allocator, NULL).peak);
        }
        printf("\n");
    }
}

void bench_memory_with_copies(void)
{
    printf("\nThe same, with every block written, and freed with its copy in flight\n");
    void *device;
    CUDA(cudaMalloc(&device, LARGEST));
    run_workloads(device);
    CUDA(cudaFree(device));
}
