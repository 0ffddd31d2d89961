/* Pinning on each source: its rate, what it does to other threads, and giving memory back. */
#include "bench.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define GIB (1024 * MIB)

const char *const source_options[SOURCES] = {"source=hostalloc", "source=register", "source=shared",
                                             "source=vmm"};

/* Pins through a pool's reserve, or with no options through bare cudaHostAlloc. */
struct pin {
    pinpool_pool *pool;
    void *memory;
};

static struct pin pin(const char *options, size_t size)
{
    struct pin made = {0};
    if (!options) {
        CUDA(cudaHostAlloc(&made.memory, size, cudaHostAllocDefault));
        return made;
    }
    POOL(pinpool_create(options, &made.pool));
    POOL(pinpool_reserve(made.pool, size));
    POOL(pinpool_alloc(made.pool, size, &made.memory));
    return made;
}

static void unpin(struct pin made)
{
    if (!made.pool) {
        CUDA(cudaFreeHost(made.memory));
        return;
    }
    POOL(pinpool_free(made.memory));
    POOL(pinpool_destroy(made.pool));
}

static const char *options_of(size_t row)
{
    return row < SOURCES ? source_options[row] : NULL;
}

static const char *name_of(size_t row)
{
    return row < SOURCES ? source_options[row] : "bare cudaHostAlloc";
}

static double seconds_to_fork(void)
{
    double started = seconds_now();
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    double seconds = seconds_now() - started;
    if (child < 0 || waitpid(child, NULL, 0) != child)
        die("fork", "failed");
    return seconds;
}

/* The first round is the warm-up. It alone also writes and forks, outside the timing of the pin. */
static double print_pin_rate(size_t row)
{
    const size_t size = 4 * GIB;
    double rates[1 + REPEATS];
    double write_rate = 0;
    double fork_seconds = 0;
    for (int i = 0; i <= REPEATS; i++) {
        double started = seconds_now();
        struct pin made = pin(options_of(row), size);
        double pinned = seconds_now();
        rates[i] = (double)size / (pinned - started) / 1e9;
        if (i == 0) {
            memset(made.memory, 1, size);
            write_rate = (double)size / (seconds_now() - pinned) / 1e9;
            fork_seconds = seconds_to_fork();
        }
        unpin(made);
    }
    double rate = quantile(rates + 1, REPEATS, 0.5);
    printf("%-20s  %.2f; then the first write runs at %.1f, and a fork takes %.0f ms\n",
           name_of(row), rate, write_rate, fork_seconds * 1e3);
    return rate;
}

void bench_reserve(void)
{
    printf("\nGB/s of pinning 4 GiB\n");
    double rates[SOURCES + 1];
    for (size_t row = 0; row <= SOURCES; row++)
        rates[row] = print_pin_rate(row);
    judge_at_least("register over cudaHostAlloc", rates[ON_REGISTER] / rates[SOURCES], 5, 8);
    judge_at_least("shared over cudaHostAlloc", rates[ON_SHARED] / rates[SOURCES], 5, 8);
}

/* A thread that keeps launching a kernel and waiting for it. */
static struct {
    pthread_t thread;
    atomic_bool stopping;
    _Atomic double worst;
} bystander;

static void *stand_by(void *unused)
{
    void *device;
    CUDA(cudaMalloc(&device, 4 * KIB));
    while (!bystander.stopping) {
        double started = seconds_now();
        CUDA(cudaMemsetAsync(device, 0, 4 * KIB, stream_number(1)));
        CUDA(cudaStreamSynchronize(stream_number(1)));
        double seconds = seconds_now() - started;
        if (seconds > bystander.worst)
            bystander.worst = seconds;
    }
    CUDA(cudaFree(device));
    return unused;
}

static void start_bystander(void)
{
    bystander.stopping = false;
    if (pthread_create(&bystander.thread, NULL, stand_by, NULL) != 0)
        die("pthread_create", "failed");
    usleep(100000);
    bystander.worst = 0;
}

/* Gives its worst round, in milliseconds. */
static double stop_bystander(void)
{
    bystander.stopping = true;
    pthread_join(bystander.thread, NULL);
    return bystander.worst * 1e3;
}

static double stall_of(size_t row)
{
    start_bystander();
    unpin(pin(options_of(row), GIB));
    return stop_bystander();
}

void bench_stall(void)
{
    printf("\nAnother thread's worst launch and wait, in ms, while 1 GiB is pinned and released\n");
    double medians[SOURCES + 1];
    for (size_t row = 0; row <= SOURCES; row++) {
        double stalls[1 + REPEATS];
        for (int i = 0; i <= REPEATS; i++)
            stalls[i] = stall_of(row);
        medians[row] = quantile(stalls + 1, REPEATS, 0.5);
        printf("%-20s  %.3f\n", name_of(row), medians[row]);
    }
    judge_at_least("times shorter on vmm", medians[SOURCES] / medians[ON_VMM], 100, 1000);
}

/* From a file with lines such as "VmRSS: 5 kB". */
static double mebibytes_in(const char *path, const char *key)
{
    char line[256];
    double value = 0;
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) == 0)
            value = strtod(line + strlen(key), NULL) / 1024;
    }
    if (!file || fclose(file) != 0)
        die(path, "cannot be read");
    return value;
}

static double resident(void)
{
    return mebibytes_in("/proc/self/status", "VmRSS:");
}

static double available(void)
{
    return mebibytes_in("/proc/meminfo", "MemAvailable:");
}

static void burst(pinpool_pool *pool, void *device)
{
    void *blocks[64];
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) {
        POOL(pinpool_alloc(pool, 64 * MIB, &blocks[i]));
        memset(blocks[i], 1, 64 * MIB);
    }
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) {
        CUDA(
            cudaMemcpyAsync(device, blocks[i], 64 * MIB, cudaMemcpyHostToDevice, stream_number(0)));
        POOL(pinpool_free_async(blocks[i], stream_number(0)));
    }
}

/* Watches the resident size, because any call of the pool would do some of the work. */
void bench_decay(void)
{
    printf("\nA burst of 4 GiB on vmm that ends in pinpool_free_async, with the default decay\n");
    void *device;
    pinpool_pool *pool;
    CUDA(cudaMalloc(&device, 64 * MIB));
    POOL(pinpool_create("source=vmm", &pool));
    double reference = stall_of(SOURCES);
    start_bystander();
    double before = resident();
    burst(pool, device);
    double ended = seconds_now();
    double peak = resident() - before;
    double least_available = available();
    CUDA(cudaStreamSynchronize(stream_number(0)));
    bystander.worst = 0;
    while (resident() - before > 32 && seconds_now() < ended + 40)
        usleep(20000);
    double seconds = seconds_now() - ended;
    double stall = stop_bystander();
    pinpool_stats stats;
    POOL(pinpool_get_stats(pool, &stats, sizeof stats));
    printf("%.0f MiB resident at its end; the host has %.0f MiB more available now\n", peak,
           available() - least_available);
    printf("another thread's worst launch and wait meanwhile: %.3f ms\n", stall);
    judge_at_most("seconds until it was back", seconds, 30, 30);
    judge_at_most("MiB still pinned", (double)stats.pinned_bytes / (double)MIB, 63, 63);
    judge_at_least("times shorter than beside cudaHostAlloc", reference / stall, 100, 1000);
    POOL(pinpool_destroy(pool));
    CUDA(cudaFree(device));
}
