/* Peak pinned bytes over peak live bytes, on four workloads and on blocks that are kept. */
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

enum { WORKLOADS = sizeof workloads / sizeof *workloads };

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

static struct ratios measure_on(enum source source, const struct workload *workload, void *device)
{
    pool_source = source;
    struct ratios ours = measure(workload, allocators[PINPOOL], device);
    pool_source = ON_HOSTALLOC;
    return ours;
}

static struct ratios measure_pytorch(const struct workload *workload, void *device)
{
    const struct allocator *pytorch = allocators[PYTORCH];
    return pytorch ? measure(workload, pytorch, device) : (struct ratios){0};
}

static void print_ratios(const char *what, const struct workload *workload, double stock,
                         double ours)
{
    char work[80];
    (void)snprintf(work, sizeof work, "%s: %s", what, workload->name);
    FIGURE(work, "times live", {STOCK, stock}, {OURS, ours});
}

static void judge(const struct workload *workload, struct ratios ours, double must)
{
    judge_at_most("peak", ours.peak, must, workload->goal);
    judge_at_most("metadata, in percent", ours.metadata_percent, 1, 1);
    if (workload->total_limit > 0)
        judge_at_most("ever pinned", ours.total, workload->total_limit, workload->total_limit);
}

/* shared and register have hostalloc's chunks, and so its figures. */
void bench_memory(void)
{
    for (const struct workload *each = workloads; each < workloads + WORKLOADS; each++) {
        struct ratios stock = measure_pytorch(each, NULL);
        struct ratios ours = measure_on(ON_HOSTALLOC, each, NULL);
        print_ratios("Peak pinned", each, stock.peak, ours.peak);
        print_ratios("Ever pinned", each, stock.total, ours.total);
        judge(each, ours, each->must);
        ours = measure_on(ON_VMM, each, NULL);
        print_ratios("Peak on vmm", each, stock.peak, ours.peak);
        judge(each, ours, each->must_on_vmm);
    }
}

/* Weights is left out, since it frees nothing before its peak. */
void bench_memory_with_copies(void)
{
    void *device;
    CUDA(cudaMalloc(&device, LARGEST));
    for (const struct workload *each = workloads + 1; each < workloads + WORKLOADS; each++)
        print_ratios("Peak in flight", each, measure_pytorch(each, device).peak,
                     measure_on(ON_HOSTALLOC, each, device).peak);
    CUDA(cudaFree(device));
}

void bench_jemalloc_memory(void)
{
    if (!allocators[PINPOOL_JEMALLOC])
        die("jemalloc-memory", "needs a build with jemalloc, and jemalloc preloaded");
    double worst = 0;
    for (const struct workload *each = workloads; each < workloads + WORKLOADS; each++)
        worst = fmax(worst, measure(each, allocators[PINPOOL_JEMALLOC], NULL).peak);
    FIGURE("pinpool-jemalloc, the worst of the four", "times live", {OURS, worst});
}

/* Gives the peak of pinned bytes. */
static double keep_blocks(enum source source, size_t size, size_t count)
{
    static void *blocks[GIB / MIB];
    pinpool_pool *pool;
    POOL(pinpool_create(source_options[source], &pool));
    for (size_t i = 0; i < count; i++)
        POOL(pinpool_alloc(pool, size, &blocks[i]));
    size_t peak = footprint_of(pool).peak_pinned;
    for (size_t i = 0; i < count; i++)
        POOL(pinpool_free(blocks[i]));
    POOL(pinpool_destroy(pool));
    return (double)peak;
}

/* The sizes that are hardest to fit. tests/contract has the sweep, which takes a GPU minutes. */
void bench_kept(void)
{
    static const size_t sizes[] = {MIB, 13 * MIB + 1, 22 * MIB, 33 * MIB, 65 * MIB + 1, 200 * MIB};
    double worst = 0;
    double over_bound = 0;
    for (enum source source = 0; source < SOURCES; source++) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            size_t count = (GIB + sizes[i] - 1) / sizes[i];
            double kept = (double)(count * sizes[i]);
            double peak = keep_blocks(source, sizes[i], count);
            worst = fmax(worst, peak / kept);
            over_bound = fmax(over_bound, peak / (1.05 * kept + 64.0 * MIB));
        }
    }
    FIGURE("A GiB of equal blocks, all kept, at worst", "times live", {OURS, worst});
    judge_at_most("over 1.05 times their size and 64 MiB", over_bound, 1, 1);
    printf("    the goal of 1.01 times their size is %s\n", worst <= 1.01 ? "met" : "missed");
}
