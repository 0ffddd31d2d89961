/*
 * Fill, copy and compute on 64 MiB batches. The copy's speed is given; the number of filling
 * threads and the kernel's length are chosen to match it. Each thread has its own stream.
 */
#include "bench.h"

#include <cuda.h>
#include <dlfcn.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define BATCH (64 * MIB)

enum { FILL = 1, COPY = 2, COMPUTE = 4, ALL = FILL | COPY | COMPUTE };
enum { THREADS_PER_BLOCK = 256, MIN_THREADS = 3 };

/* Squares and offsets each word, so many rounds over. As PTX, so that building needs no nvcc. */
static const char kernel_source[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry churn(.param .u64 words, .param .u32 rounds) {\n"
    "  .reg .u32 index, block, width, left, value; .reg .u64 address; .reg .pred more;\n"
    "  ld.param.u64 address, [words]; ld.param.u32 left, [rounds];\n"
    "  mov.u32 index, %tid.x; mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x;\n"
    "  mad.lo.u32 index, block, width, index; mad.wide.u32 address, index, 4, address;\n"
    "  ld.u32 value, [address];\n"
    "again:\n"
    "  mad.lo.u32 value, value, value, left; sub.u32 left, left, 1;\n"
    "  setp.ne.u32 more, left, 0; @more bra again;\n"
    "  st.u32 [address], value; ret;\n"
    "}\n";

struct pipeline {
    pinpool_pool *pool;
    void *device[MAX_THREADS];
    CUfunction kernel;
    __typeof__(cuLaunchKernel) *launch;
    unsigned rounds;
    int threads;
    int stages;
    atomic_int batches_left;
};

static void load(void *function, void *library, const char *name)
{
    void *address = library ? dlsym(library, name) : NULL;
    if (!address)
        die(name, "not found in the driver");
    memcpy(function, &address, sizeof address);
}

static void load_kernel(struct pipeline *pipeline)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(cuModuleLoadData) *load_module;
    __typeof__(cuModuleGetFunction) *get_function;
    load(&load_module, driver, "cuModuleLoadData");
    load(&get_function, driver, "cuModuleGetFunction");
    load(&pipeline->launch, driver, "cuLaunchKernel");
    CUmodule module;
    if (load_module(&module, kernel_source) || get_function(&pipeline->kernel, module, "churn"))
        die("the compute kernel", "the driver cannot load it");
}

static void run_batches(void *shared, int thread)
{
    struct pipeline *pipeline = shared;
    cudaStream_t stream = stream_number((size_t)thread);
    void *arguments[] = {&pipeline->device[thread], &pipeline->rounds};
    for (int left; (left = pipeline->batches_left--) > 0;) {
        void *batch;
        POOL(pinpool_alloc_ex(pipeline->pool, BATCH, 0, PINPOOL_WAIT_FOREVER, &batch));
        if (pipeline->stages & FILL)
            memset(batch, left | 1, BATCH);
        if (pipeline->stages & COPY) {
            CUDA(cudaMemcpyAsync(pipeline->device[thread], batch, BATCH, cudaMemcpyHostToDevice,
                                 stream));
            POOL(pinpool_record(batch, stream));
        }
        POOL(pinpool_free(batch));
        if (pipeline->stages & COMPUTE &&
            pipeline->launch(pipeline->kernel, BATCH / sizeof(int) / THREADS_PER_BLOCK, 1, 1,
                             THREADS_PER_BLOCK, 1, 1, 0, stream, arguments, NULL))
            die("the compute kernel", "the launch failed");
    }
    CUDA(cudaStreamSynchronize(stream));
}

static double milliseconds_per_batch(struct pipeline *pipeline, int stages, int batches)
{
    pipeline->stages = stages;
    pipeline->batches_left = batches;
    return run_threads(pipeline->threads, run_batches, pipeline) * 1e3 / batches;
}

static double median_of(struct pipeline *pipeline, int stages)
{
    double results[REPEATS];
    milliseconds_per_batch(pipeline, stages, 100);
    for (int i = 0; i < REPEATS; i++)
        results[i] = milliseconds_per_batch(pipeline, stages, 1000);
    return quantile(results, REPEATS, 0.5);
}

static void balance(struct pipeline *pipeline)
{
    long cpus = sysconf(_SC_NPROCESSORS_ONLN);
    pipeline->threads = MIN_THREADS;
    pipeline->rounds = 1000;
    milliseconds_per_batch(pipeline, ALL, 50);
    double copy = milliseconds_per_batch(pipeline, COPY, 50);
    for (int i = 0; i < 3; i++)
        pipeline->rounds =
            (unsigned)ceil(pipeline->rounds * copy / milliseconds_per_batch(pipeline, COMPUTE, 50));
    while (pipeline->threads < MAX_THREADS && pipeline->threads < cpus &&
           milliseconds_per_batch(pipeline, FILL, 100) > copy * 1.05)
        pipeline->threads++;
}

void bench_overlap(void)
{
    printf("\nMilliseconds for each 64 MiB batch\n");
    struct pipeline pipeline = {0};
    POOL(pinpool_create("max_pinned=2G,reserve=2G", &pipeline.pool));
    load_kernel(&pipeline);
    for (int i = 0; i < MAX_THREADS; i++)
        CUDA(cudaMalloc(&pipeline.device[i], BATCH));
    balance(&pipeline);
    double fill = median_of(&pipeline, FILL);
    double copy = median_of(&pipeline, COPY);
    double compute = median_of(&pipeline, COMPUTE);
    double all = median_of(&pipeline, ALL);
    printf("overlap  fill %.3f (%d threads)  copy %.3f  compute %.3f  in turn %.3f  pinpool %.3f\n",
           fill, pipeline.threads, copy, compute, fill + copy + compute, all);
    judge_at_most("times the slowest stage", all / fmax(fill, fmax(copy, compute)), 1.10, 1.02);
    for (int i = 0; i < MAX_THREADS; i++)
        CUDA(cudaFree(pipeline.device[i]));
    POOL(pinpool_destroy(pipeline.pool));
}
