/* The cost of a call, in nanoseconds for each round on each thread. */
#include "bench.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SECONDS_PER_REPEAT 0.05
#define BLOCK (4 * KIB)

enum { RING = 256, MANY_STREAMS = 1000 };

struct trial {
    void (*work)(void *trial, int thread);
    int threads;
    size_t size;
    bool records;
    size_t streams; /* for one thread to go round */
    const struct allocator *allocator;
    size_t rounds;
};

static void *device;
static void *fixed_block;

static void hit(void *shared, int thread)
{
    (void)thread;
    const struct trial trial = *(struct trial *)shared;
    const struct allocator allocator = *trial.allocator;
    for (size_t i = 0; i < trial.rounds; i++)
        allocator.free(allocator.alloc(trial.size));
}

static void cycle(void *shared, int thread)
{
    const struct trial trial = *(struct trial *)shared;
    for (size_t i = 0, turn = 0; i < trial.rounds; i++) {
        cudaStream_t stream = stream_number((size_t)thread + turn);
        trial.allocator->free_async(trial.allocator->alloc(trial.size), stream);
        turn = turn + 1 < trial.streams ? turn + 1 : 0;
    }
}

static void copy_block(void *block, size_t round, cudaStream_t stream)
{
    memset(block, (int)round, BLOCK);
    CUDA(cudaMemcpyAsync(device, block, BLOCK, cudaMemcpyHostToDevice, stream));
}

static void cycle_with_copy(void *shared, int thread)
{
    const struct trial *trial = shared;
    cudaStream_t stream = stream_number((size_t)thread);
    for (size_t i = 0; i < trial->rounds; i++) {
        struct buffer buffer = trial->allocator->alloc(BLOCK);
        copy_block(buffer.data, i, stream);
        trial->allocator->free_async(buffer, stream);
    }
    CUDA(cudaStreamSynchronize(stream));
}

/* Neither writes nor protects its one block, so this is the least that a copy can cost. */
static void copy_alone(void *shared, int thread)
{
    const struct trial *trial = shared;
    cudaStream_t stream = stream_number((size_t)thread);
    for (size_t i = 0; i < trial->rounds; i++)
        CUDA(cudaMemcpyAsync(device, fixed_block, BLOCK, cudaMemcpyHostToDevice, stream));
    CUDA(cudaStreamSynchronize(stream));
}

static struct {
    _Alignas(64) atomic_bool full;
    struct buffer buffer;
} ring[RING];

/* Thread 0 allocates, and thread 1 frees. */
static void hand_over(void *shared, int thread)
{
    const struct trial trial = *(struct trial *)shared;
    for (size_t i = 0; i < trial.rounds; i++) {
        struct buffer *buffer = &ring[i % RING].buffer;
        /* Acquire and release: the flag hands the buffer over, and a fence would be timed too. */
        while (atomic_load_explicit(&ring[i % RING].full, memory_order_acquire) != thread) {
        }
        if (thread == 0)
            *buffer = trial.allocator->alloc(trial.size);
        else if (trial.records)
            trial.allocator->free_async(*buffer, stream_number(0));
        else
            trial.allocator->free(*buffer);
        atomic_store_explicit(&ring[i % RING].full, !thread, memory_order_release);
    }
}

static double time_rounds(struct trial trial)
{
    return run_threads(trial.threads, trial.work, &trial) * 1e9 / (double)trial.rounds;
}

/* The warm-up also finds how many rounds fill a repeat. */
static struct trial warmed_up(struct trial trial)
{
    double seconds = 0;
    for (trial.rounds = 2; seconds < SECONDS_PER_REPEAT / 2;) {
        trial.rounds *= 2;
        seconds = run_threads(trial.threads, trial.work, &trial);
        if (seconds >= SECONDS_PER_REPEAT / 2) /* or was that only the first pin? */
            seconds = run_threads(trial.threads, trial.work, &trial);
    }
    return trial;
}

static double one_repeat(struct trial trial)
{
    return time_rounds(warmed_up(trial));
}

static double nanoseconds(struct trial trial)
{
    double results[REPEATS];
    trial = warmed_up(trial);
    for (int i = 0; i < REPEATS; i++)
        results[i] = time_rounds(trial);
    return quantile(results, REPEATS, 0.5);
}

/* A row's figure is 0 for a contender that cannot take part. */
struct row {
    double of[CONTENDERS];
};

/* The contenders take turns within each repeat, so that a busy spell of the host hits them all. */
static struct row print_row(const char *name, double (*repeat)(struct trial), struct trial trial)
{
    double results[CONTENDERS][REPEATS] = {{0}};
    for (int i = 0; i < REPEATS; i++) {
        for (enum contender who = 0; who < CONTENDERS; who++) {
            trial.allocator = allocators[who];
            if (!trial.allocator || (trial.records && !trial.allocator->free_async))
                continue;
            trial.allocator->reset();
            results[who][i] = repeat(trial);
            trial.allocator->reset();
        }
    }
    struct row row;
    struct entry entries[CONTENDERS + 1] = {{0}};
    for (enum contender who = 0; who < CONTENDERS; who++) {
        row.of[who] = quantile(results[who], REPEATS, 0.5);
        entries[who] = (struct entry){allocators[who] ? allocators[who]->name : "", row.of[who]};
    }
    print_figure(name, "ns", entries);
    return row;
}

static void race_pytorch(const char *name, struct trial trial, double must, double goal)
{
    struct row row = print_row(name, one_repeat, trial);
    if (allocators[PYTORCH])
        judge_at_least("times faster than PyTorch", row.of[PYTORCH] / row.of[PINPOOL], must, goal);
}

/* Each sample includes one reading of the clock. */
static double slowest_thousandth(struct trial trial)
{
    static double samples[200000];
    size_t count = 0;
    trial.rounds = 1000;
    cycle(&trial, 0);
    trial.rounds = 1;
    double started = seconds_now();
    for (double last = started;
         count < sizeof samples / sizeof *samples && last < started + 0.25;) {
        cycle(&trial, 0);
        double now = seconds_now();
        samples[count++] = (now - last) * 1e9;
        last = now;
    }
    return quantile(samples, count, 0.999);
}

static void bench_copy(void)
{
    CUDA(cudaMalloc(&device, BLOCK));
    CUDA(cudaHostAlloc(&fixed_block, BLOCK, cudaHostAllocDefault));
    double alone = nanoseconds((struct trial){.work = copy_alone, .threads = 1});
    FIGURE("The copy alone", "ns", {STOCK, alone});
    struct row row =
        print_row("Allocate, fill, copy, record and free", one_repeat,
                  (struct trial){.work = cycle_with_copy, .threads = 1, .records = true});
    judge_at_most("times the copy alone", row.of[PINPOOL] / alone, 1.5, 1.3);
    CUDA(cudaFreeHost(fixed_block));
    CUDA(cudaFree(device));
}

static struct trial hits(int threads, size_t size)
{
    return (struct trial){.work = hit, .threads = threads, .size = size};
}

static struct trial cycles(int threads, size_t streams)
{
    return (struct trial){
        .work = cycle, .threads = threads, .size = BLOCK, .records = true, .streams = streams};
}

void bench_calls(void)
{
    race_pytorch("Allocate and free", hits(1, BLOCK), 5, 12);
    race_pytorch("Allocate and free 1 MiB", hits(1, MIB), 5, 12);
    race_pytorch("Allocate and free, 8 threads", hits(8, BLOCK), 100, 500);
    race_pytorch("Allocate and free 1 MiB, 8 threads", hits(8, MIB), 100, 500);
    race_pytorch("Allocate, record and free", cycles(1, 1), 3, 5);
    race_pytorch("Allocate, record and free, 8 threads", cycles(8, 1), 2, 5);
    bench_copy();
    struct trial across = {.work = hand_over, .threads = 2, .size = BLOCK};
    race_pytorch("Allocate, and free on another thread", across, 6, 15);
    across.records = true;
    race_pytorch("Allocate, record, and free on another thread", across, 5, 6);
    print_row("Allocate, record and free, 99.9th percentile", slowest_thousandth, cycles(1, 1));
}

void bench_jemalloc(void)
{
    if (!allocators[PINPOOL_JEMALLOC])
        die("jemalloc", "needs a build with jemalloc, and jemalloc preloaded");
    allocators[CUDA_POOL] = NULL;
    struct row row =
        print_row("Allocate and free, with jemalloc as malloc", one_repeat, hits(1, BLOCK));
    double ours = row.of[PINPOOL_JEMALLOC];
    judge_at_most("pinpool-jemalloc over mallocx", ours / row.of[JEMALLOC], 2, 2);
    FIGURE("pinpool-jemalloc's time over the core's", "times", {OURS, ours / row.of[PINPOOL]});
    row = print_row("Allocate, record and free, with jemalloc as malloc", one_repeat, cycles(1, 1));
    FIGURE("That ratio with a record", "times", {OURS, row.of[PINPOOL_JEMALLOC] / row.of[PINPOOL]});
}

/* Every other block is freed again, so that the free space is in many pieces too. */
static double beside_live_blocks(struct trial trial, size_t live)
{
    trial.allocator = allocators[PINPOOL];
    trial.allocator->reset();
    struct buffer *buffers = malloc(2 * live * sizeof *buffers);
    if (!buffers)
        die("malloc", "failed");
    for (size_t i = 0; i < 2 * live; i++)
        buffers[i] = trial.allocator->alloc(i % 202 < 2 ? 20 * KIB : 256);
    for (size_t i = 0; i < live; i++)
        trial.allocator->free(buffers[2 * i]);
    double result = nanoseconds(trial);
    for (size_t i = 0; i < live; i++)
        trial.allocator->free(buffers[2 * i + 1]);
    free(buffers);
    trial.allocator->reset();
    return result;
}

static void judge_flat(const char *name, double few, double many)
{
    printf("%-44s  %.1f, %.1f\n", name, few, many);
    judge_at_most("many over few", many / few, 2, 2);
}

static void judge_flat_in_blocks(const char *name, struct trial trial)
{
    double few = beside_live_blocks(trial, 1000);
    judge_flat(name, few, beside_live_blocks(trial, 1000000));
}

void bench_scaling(void)
{
    printf("\npinpool's nanoseconds for each round, with few and with many\n");
    judge_flat_in_blocks("hit, 1,000 and 1,000,000 live blocks", hits(1, BLOCK));
    judge_flat_in_blocks("the same at 8 MiB, which no thread caches", hits(1, 8 * MIB));
    judge_flat_in_blocks("cycle, 1,000 and 1,000,000 live blocks", cycles(1, 1));
    double one = beside_live_blocks(cycles(1, 1), 1);
    judge_flat("cycle, 1 and 1,000 streams", one, beside_live_blocks(cycles(1, MANY_STREAMS), 1));
}
