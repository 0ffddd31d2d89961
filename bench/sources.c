/* Pinning on each source: its rate, and what it does to a fork and to other threads. */
#include "bench.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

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

struct pinning {
    double rate;  /* GB/s */
    double fork;  /* milliseconds */
    double stall; /* the same */
};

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

/* The first round is the warm-up. It alone also writes and forks, outside the timing of the pin. */
static struct pinning measure(const char *options)
{
    double rates[1 + REPEATS];
    double stalls[1 + REPEATS];
    double fork_seconds = 0;
    for (int i = 0; i <= REPEATS; i++) {
        if (i > 0)
            start_bystander();
        double started = seconds_now();
        struct pin made = pin(options, GIB);
        rates[i] = (double)GIB / (seconds_now() - started) / 1e9;
        if (i == 0) {
            memset(made.memory, 1, GIB);
            fork_seconds = seconds_to_fork();
        }
        unpin(made);
        stalls[i] = i > 0 ? stop_bystander() : 0;
    }
    return (struct pinning){quantile(rates + 1, REPEATS, 0.5), fork_seconds * 1e3,
                            quantile(stalls + 1, REPEATS, 0.5)};
}

/* Bare cudaHostAlloc stands for source=hostalloc too, which only calls it. */
void bench_sources(void)
{
    struct pinning stock = measure(NULL);
    for (enum source source = ON_REGISTER; source < SOURCES; source++) {
        struct pinning ours = measure(source_options[source]);
        char work[80];
        (void)snprintf(work, sizeof work, "%s: pinning", source_options[source]);
        FIGURE(work, "GB/s", {STOCK, stock.rate}, {OURS, ours.rate});
        if (source != ON_VMM)
            judge_at_least("times cudaHostAlloc", ours.rate / stock.rate, 5, 8);
        (void)snprintf(work, sizeof work, "%s: a fork, for each GiB", source_options[source]);
        FIGURE(work, "ms", {STOCK, stock.fork}, {OURS, ours.fork});
        (void)snprintf(work, sizeof work, "%s: the stall for 1 GiB", source_options[source]);
        FIGURE(work, "ms", {STOCK, stock.stall}, {OURS, ours.stall});
        if (source == ON_VMM)
            judge_at_least("times shorter", stock.stall / ours.stall, 100, 1000);
    }
}
