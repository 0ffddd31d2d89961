/* Staged copies, beside CUDA's own from the same memory. Every time is to completion. */
#include "bench.h"

#include <pinpool/stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TOTAL (2048 * MIB)

static pinpool_pool *pool;
static char *host;
static char *pinned;
static char *device;
static int file;

static void cuda_upload(size_t at, size_t size)
{
    CUDA(cudaMemcpyAsync(device + at, host + at, size, cudaMemcpyHostToDevice, stream_number(0)));
}

static void cuda_download(size_t at, size_t size)
{
    CUDA(cudaMemcpyAsync(host + at, device + at, size, cudaMemcpyDeviceToHost, stream_number(0)));
}

static void staged_upload(size_t at, size_t size)
{
    POOL(pinpool_upload(pool, device + at, host + at, size, stream_number(0)));
}

static void staged_download(size_t at, size_t size)
{
    POOL(pinpool_download(pool, host + at, device + at, size, stream_number(0)));
}

static void staged_file(size_t at, size_t size)
{
    POOL(pinpool_upload_file(pool, device + at, file, at, size, 0, stream_number(0), NULL));
}

static void read_and_copy(size_t at, size_t size)
{
    for (size_t end = at + size; at < end; at += 64 * MIB) {
        if (pread(file, host, 64 * MIB, (off_t)at) != 64 * MIB)
            die("pread", "failed");
        CUDA(cudaMemcpy(device + at, host, 64 * MIB, cudaMemcpyHostToDevice));
    }
}

static void pinned_upload(size_t at, size_t size)
{
    CUDA(cudaMemcpyAsync(device, pinned + at, size, cudaMemcpyHostToDevice, stream_number(0)));
}

static void pinned_download(size_t at, size_t size)
{
    CUDA(cudaMemcpyAsync(pinned + at, device, size, cudaMemcpyDeviceToHost, stream_number(0)));
}

typedef void (*mover)(size_t at, size_t size);

/* The same memory each time, which is the best case for CUDA's own copy. */
static double seconds_of(mover move, size_t size, size_t rounds)
{
    bool is_complete = move == staged_download || (move == staged_upload && host == pinned);
    double started = seconds_now();
    for (size_t i = 0; i < rounds; i++) {
        move(0, size);
        if (!is_complete) /* those two have waited for the stream themselves */
            CUDA(cudaStreamSynchronize(stream_number(0)));
    }
    return (seconds_now() - started) / (double)rounds;
}

static double rate_of(mover move, size_t size)
{
    double rates[1 + REPEATS];
    for (int i = 0; i <= REPEATS; i++)
        rates[i] = (double)size / seconds_of(move, size, 1) / 1e9;
    return quantile(rates + 1, REPEATS, 0.5);
}

static void fill_host(void)
{
    for (size_t i = 0; i < TOTAL / 8; i++)
        ((uint64_t *)(void *)host)[i] = i;
}

static void check_host(const char *what)
{
    for (size_t i = 0; i < TOTAL / 8; i++) {
        if (((const uint64_t *)(void *)host)[i] != i)
            die(what, "a byte differs");
    }
}

static void check_device(const char *what)
{
    CUDA(cudaMemcpy(memset(host, 0, TOTAL), device, TOTAL, cudaMemcpyDeviceToHost));
    check_host(what);
}

static void set_up(void)
{
    POOL(pinpool_default(NULL, &pool));
    CUDA(cudaMalloc((void **)&device, TOTAL));
    CUDA(cudaHostAlloc((void **)&pinned, 256 * MIB, cudaHostAllocDefault));
    host = malloc(TOTAL);
    if (!host)
        die("malloc", "failed");
    fill_host();
}

static void tear_down(void)
{
    free(host);
    CUDA(cudaFreeHost(pinned));
    CUDA(cudaFree(device));
    POOL(pinpool_trim(pool, 0));
}

static void race(const char *name, mover ours, mover peer, mover ceiling, double must)
{
    double theirs = rate_of(peer, TOTAL);
    double limit = rate_of(ceiling, 256 * MIB);
    if (ours == staged_download)
        memset(host, 0, TOTAL);
    else
        CUDA(cudaMemset(device, 0, TOTAL));
    CUDA(cudaDeviceSynchronize());
    double rate = rate_of(ours, TOTAL);
    (ours == staged_download ? check_host : check_device)(name);
    FIGURE(name, "GB/s", {STOCK, theirs}, {OURS, rate});
    judge_at_least("times faster", rate / theirs, must, 0.9 * limit / theirs);
}

static void time_large_copies(void)
{
    race("2 GiB up", staged_upload, cuda_upload, pinned_upload, 4);
    race("2 GiB down", staged_download, cuda_download, pinned_download, 2.5);
    char path[] = "/var/tmp/pinpool-bench-XXXXXX";
    file = mkstemp(path);
    if (file < 0 || unlink(path) != 0 || write(file, host, TOTAL / 2) != TOTAL / 2 ||
        write(file, host + TOTAL / 2, TOTAL / 2) != TOTAL / 2 || fsync(file) != 0)
        die(path, "cannot be written");
    race("A cached file of 2 GiB", staged_file, read_and_copy, pinned_upload, 8);
    close(file);
}

/* The two take turns, so that a change in the host's load falls on both. */
static double time_ratio(mover ours, mover peer, size_t size)
{
    enum { TURNS = 11 };
    size_t rounds = 1 + 16 * MIB / (size + 128 * KIB);
    double ratios[1 + TURNS];
    for (int i = 0; i <= TURNS; i++)
        ratios[i] = seconds_of(ours, size, rounds) / seconds_of(peer, size, rounds);
    return quantile(ratios + 1, TURNS, 0.5);
}

static double print_ratios(const char *name, size_t size)
{
    double up = time_ratio(staged_upload, cuda_upload, size);
    double down = time_ratio(staged_download, cuda_download, size);
    printf("%-8s %10zu bytes  upload %.2f  download %.2f\n", name, size, up, down);
    return up > down ? up : down;
}

static void time_every_size(void)
{
    static const size_t sizes[] = {1,       4 * KIB, 64 * KIB, 512 * KIB, MIB,     2 * MIB,
                                   4 * MIB, 8 * MIB, 12 * MIB, 16 * MIB,  64 * MIB};
    printf("\npinpool's time over cudaMemcpyAsync's\n");
    char *ordinary = host;
    double worst = 0;
    for (size_t i = 0; i < 2 * sizeof sizes / sizeof *sizes; i++) {
        host = i % 2 ? pinned : ordinary;
        double ratio = print_ratios(i % 2 ? "pinned" : "ordinary", sizes[i / 2]);
        worst = ratio > worst ? ratio : worst;
    }
    FIGURE("The worst staged call from 1 byte to 64 MiB", "times", {STOCK, 1}, {OURS, worst});
    judge_at_most("the worst", worst, 1.1, 1.1);
    host = ordinary;
}

void bench_staging(void)
{
    set_up();
    time_large_copies();
    time_every_size();
    tear_down();
}
