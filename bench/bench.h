/* What the benchmarks share. */
#ifndef PINPOOL_BENCH_BENCH_H
#define PINPOOL_BENCH_BENCH_H

#include "allocator.h"

#include <pinpool.h>
#include <pthread.h>
#include <stdbool.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

enum { REPEATS = 5, MAX_THREADS = 16 };
enum contender { PINPOOL, PYTORCH, CUDA_POOL, JEMALLOC, PINPOOL_JEMALLOC, CONTENDERS };

/* sources.c */
enum source { ON_HOSTALLOC, ON_REGISTER, ON_SHARED, ON_VMM, SOURCES };
extern const char *const source_options[SOURCES];

/* allocators.c. An entry is NULL if that contender is not on this host. */
extern const struct allocator *allocators[CONTENDERS];
extern enum source pool_source; /* from pinpool's next reset on */
void find_allocators(const char *pytorch_library, bool simulated);
struct footprint footprint_of(pinpool_pool *measured);

/* jemalloc.c. Finds nothing unless jemalloc is preloaded. */
void find_jemalloc(void);

/* measure.c */
#define CUDA(call) check_cuda(call, #call)
#define POOL(call) check_pool(call, #call)
_Noreturn void die(const char *what, const char *why);
void check_cuda(cudaError_t error, const char *call);
void check_pool(pinpool_status status, const char *call);
double seconds_now(void);
/* Sorts values. */
double quantile(double *values, size_t count, double share);
/* Runs work on so many threads at once, and gives the seconds until the last has finished. */
double run_threads(int threads, void (*work)(void *shared, int thread), void *shared);
/* Made on first use, and kept. */
cudaStream_t stream_number(size_t index);

/* Prints a line that publish.py reads. It leaves out a contender whose value is 0. */
struct entry {
    const char *contender; /* STOCK, OURS, or a rival's description */
    double value;
};
#define STOCK "stock"
#define OURS "pinpool"
#define FIGURE(work, unit, ...) print_figure(work, unit, (struct entry[]){__VA_ARGS__, {0}})
void print_figure(const char *work, const char *unit, const struct entry *entries);

/* These end a row with its verdict, and count the misses. */
void judge_at_least(const char *what, double value, double must, double goal);
void judge_at_most(const char *what, double value, double must, double goal);
extern int targets_missed;

void bench_calls(void);
void bench_jemalloc(void);
void bench_scaling(void);
void bench_sources(void);
void bench_staging(void);
void bench_channel(void);
void bench_replacements(void);
void bench_overlap(void);
void bench_memory(void);
void bench_jemalloc_memory(void);
void bench_kept(void);
void bench_memory_with_copies(void);

#endif
