/*
 * Times synchronous copies of ordinary memory, and prints a line for each row. copies.py compares.
 * Usage: copies MOVER GROUP...  MOVER is "cuda", or the path of a libpinpool whose calls to use.
 * It is linked to the static runtime and not to pinpool, as a user's program would be.
 */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pinpool/stage.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define TOTAL (1024 * MIB)
#define CHECK(call) check((call) == 0, #call)

enum { REPEATS = 5, CALLERS = 4 };

static pinpool_pool *pool;
static __typeof__(&pinpool_upload) upload;
static __typeof__(&pinpool_download) download;
static char *host;
static char *pinned;
static char *device;
static cudaStream_t streams[CALLERS];

static void check(bool holds, const char *what)
{
    if (holds)
        return;
    (void)fprintf(stderr, "copies: %s failed\n", what);
    exit(2);
}

static double seconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void move(bool is_up, char *memory, size_t at, size_t size, cudaStream_t stream)
{
    if (pool && memory != pinned)
        CHECK(is_up ? upload(pool, device + at, memory, size, stream)
                    : download(pool, memory, device + at, size, stream));
    else if (is_up)
        CHECK(cudaMemcpyAsync(device + at, memory, size, cudaMemcpyHostToDevice, stream));
    else
        CHECK(cudaMemcpyAsync(memory, device + at, size, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
}

/* One repeat of a row. Gives its seconds, and sets the bytes that it moved. */
typedef double (*work)(bool is_up, size_t size, size_t *bytes);

/* Each repeat goes on where the last stopped, so no cache holds its half of the memory. */
static double in_sequence(bool is_up, size_t size, size_t *bytes)
{
    static size_t first;
    first = TOTAL / 2 - first;
    double started = seconds_on(CLOCK_MONOTONIC);
    for (*bytes = 0; *bytes < TOTAL / 2; *bytes += size)
        move(is_up, host + first + *bytes, first + *bytes, size, NULL);
    return seconds_on(CLOCK_MONOTONIC) - started;
}

static double from_pinned(bool is_up, size_t size, size_t *bytes)
{
    double started = seconds_on(CLOCK_MONOTONIC);
    for (*bytes = 0; *bytes < TOTAL / 4; *bytes += size)
        move(is_up, pinned, TOTAL, size, NULL);
    return seconds_on(CLOCK_MONOTONIC) - started;
}

/* The worst case for staging: the memory is in the cache, and the helpers have gone to sleep. */
static double now_and_then(bool is_up, size_t size, size_t *bytes)
{
    double seconds = 0;
    for (*bytes = 0; *bytes < 30 * size; *bytes += size) {
        for (double until = seconds_on(CLOCK_MONOTONIC) + 1e-3;
             seconds_on(CLOCK_MONOTONIC) < until;) {
        }
        seconds -= seconds_on(CLOCK_MONOTONIC);
        move(is_up, host, 0, size, NULL);
        seconds += seconds_on(CLOCK_MONOTONIC);
    }
    return seconds;
}

static double into_fresh(bool is_up, size_t size, size_t *bytes)
{
    double seconds = 0;
    for (*bytes = 0; *bytes < TOTAL / 8; *bytes += size) {
        char *fresh =
            mmap(NULL, size + 64, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        check(fresh != MAP_FAILED, "mmap");
        seconds -= seconds_on(CLOCK_MONOTONIC);
        move(is_up, fresh + 64, *bytes, size, NULL);
        seconds += seconds_on(CLOCK_MONOTONIC);
        CHECK(memcmp(fresh + 64, host + *bytes, size));
        CHECK(munmap(fresh, size + 64));
    }
    return seconds;
}

struct caller {
    pthread_t thread;
    size_t index;
    size_t size;
    bool is_up;
};

static void *call(void *argument)
{
    const struct caller *caller = argument;
    for (size_t at = caller->index * caller->size; at < TOTAL; at += CALLERS * caller->size)
        move(caller->is_up, host + at, at, caller->size, streams[caller->index]);
    return NULL;
}

static double on_many_threads(bool is_up, size_t size, size_t *bytes)
{
    struct caller callers[CALLERS];
    double started = seconds_on(CLOCK_MONOTONIC);
    for (size_t i = 0; i < CALLERS; i++) {
        callers[i] = (struct caller){.index = i, .size = size, .is_up = is_up};
        CHECK(pthread_create(&callers[i].thread, NULL, call, &callers[i]));
    }
    for (size_t i = 0; i < CALLERS; i++)
        CHECK(pthread_join(callers[i].thread, NULL));
    *bytes = TOTAL;
    return seconds_on(CLOCK_MONOTONIC) - started;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

/* Prints GB/s, and the process's CPU seconds for each GB. */
static void row(const char *name, work run, bool is_up, size_t size)
{
    double rates[1 + REPEATS];
    double costs[1 + REPEATS];
    for (size_t i = 0, bytes; i <= REPEATS; i++) {
        double cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
        double seconds = run(is_up, size, &bytes);
        rates[i] = (double)bytes / 1e9 / seconds;
        costs[i] = (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu) * 1e9 / (double)bytes;
    }
    printf("%s %s %zu %.2f %.4f\n", name, is_up ? "up" : "down", size / KIB,
           median(rates + 1, REPEATS), median(costs + 1, REPEATS));
}

static void rows(const char *name, work run, size_t smallest, size_t largest, size_t factor)
{
    for (size_t size = smallest; size <= largest; size *= factor) {
        row(name, run, true, size);
        row(name, run, false, size);
    }
}

typedef int (*drivers_copy)(void *to, const void *from, size_t size, cudaStream_t stream);

/* A call that only enqueues, behind few others. */
static double nanoseconds_for(drivers_copy copy, char *memory, size_t size)
{
    enum { CALLS = 8 };
    double started = seconds_on(CLOCK_MONOTONIC);
    for (size_t i = 0; i < CALLS; i++)
        CHECK(copy(device + TOTAL, memory, size, streams[0]));
    double seconds = seconds_on(CLOCK_MONOTONIC) - started;
    CHECK(cudaStreamSynchronize(streams[0]));
    return seconds * 1e9 / CALLS;
}

/* Under pinpool run: what the hook adds to the driver's own call. Two processes differ by more. */
static void time_calls(const char *name, char *memory, size_t size)
{
    enum { ROUNDS = 3001 };
    static double more[ROUNDS];
    drivers_copy hook, own;
    *(void **)&hook = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemcpyHtoDAsync_v2");
    *(void **)&own = dlsym(dlopen("libpinpool-driver.so", RTLD_LAZY), "cuMemcpyHtoDAsync_v2");
    check(hook && own && hook != own, "finding the interposer");
    for (size_t round = 0; round < ROUNDS; round++)
        more[round] = nanoseconds_for(hook, memory, size) - nanoseconds_for(own, memory, size);
    printf("%s up %zu %.0f 0\n", name, size / KIB, median(more, ROUNDS));
}

/* Once, since a pool would serve a second round from its cache. */
static void time_pinning(void)
{
    void *blocks[8];
    double started = seconds_on(CLOCK_MONOTONIC);
    for (size_t i = 0; i < 8; i++)
        CHECK(cudaMallocHost(&blocks[i], 1024 * MIB));
    printf("pin up 0 %.2f 0\n", 8192.0 * MIB / 1e9 / (seconds_on(CLOCK_MONOTONIC) - started));
}

static void time_idling(void)
{
    move(true, host, 0, 64 * MIB, NULL);
    usleep(10000);
    double cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    usleep(200000);
    printf("idle up 0 0 %.4f\n", (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu) / 0.2);
}

static void run_group(const char *group)
{
    if (strcmp(group, "sizes") == 0) {
        rows("sizes", in_sequence, MIB, 64 * MIB, 4);
        time_idling();
    } else if (strcmp(group, "pinned") == 0) {
        rows("pinned", from_pinned, MIB, 64 * MIB, 4);
    } else if (strcmp(group, "break-even") == 0) {
        rows("cold", in_sequence, 256 * KIB, 512 * KIB, 2);
        rows("cached", now_and_then, 256 * KIB, 8 * MIB, 2);
    } else if (strcmp(group, "fresh") == 0) {
        row("fresh", into_fresh, false, 2 * MIB);
        row("fresh", into_fresh, false, 32 * MIB);
    } else if (strcmp(group, "callers") == 0) {
        rows("callers", on_many_threads, 8 * MIB, 8 * MIB, 2);
    } else if (strcmp(group, "pin") == 0) {
        time_pinning();
    } else {
        check(strcmp(group, "calls") == 0, "finding that group");
        time_calls("small", host, 64);
        time_calls("large-pinned", pinned, MIB);
    }
}

static void load_pinpool(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    check(library, path);
    __typeof__(&pinpool_default) get_default;
    *(void **)&get_default = dlsym(library, "pinpool_default");
    *(void **)&upload = dlsym(library, "pinpool_upload");
    *(void **)&download = dlsym(library, "pinpool_download");
    CHECK(get_default(NULL, &pool));
}

/* Both sides hold the same bytes throughout, so a copy that went wrong shows at the end. */
static void check_bytes(void)
{
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < TOTAL / 8; i++)
            check(((const size_t *)(void *)host)[i] == i, "comparing the bytes");
        move(false, memset(host, 0, TOTAL), 0, TOTAL, NULL);
    }
}

int main(int argc, char **argv)
{
    check(argc > 2, "reading the arguments");
    CHECK(cudaMalloc((void **)&device, TOTAL + 64 * MIB));
    CHECK(cudaMallocHost((void **)&pinned, 64 * MIB));
    for (size_t i = 0; i < CALLERS; i++)
        CHECK(cudaStreamCreateWithFlags(&streams[i], cudaStreamNonBlocking));
    if (strcmp(argv[1], "cuda") != 0)
        load_pinpool(argv[1]);
    host = malloc(TOTAL);
    check(host, "malloc");
    for (size_t i = 0; i < TOTAL / 8; i++)
        ((size_t *)(void *)host)[i] = i;
    move(true, host, 0, TOTAL, NULL);
    for (int i = 2; i < argc; i++)
        run_group(argv[i]);
    check_bytes();
    return 0;
}
