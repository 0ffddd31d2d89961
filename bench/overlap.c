/*
 * Fill, copy and compute on 64 MiB batches. One stream copies and one computes, with a ring of
 * device buffers between them, and the kernel's length is chosen to match the copy.
 *
 * One thread fills far more slowly than the link copies, so there are two ways to make those stages
 * equal: copy each batch several times, or fill on several threads. Either way the fill and the
 * copy share the host's memory; a fixed ring of buffers shows what that costs with no allocator.
 */
#include "bench.h"

#include <cuda.h>
#include <dlfcn.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define BATCH (64 * MIB)

enum { FILL = 1, COPY = 2, COMPUTE = 4, ALL = FILL | COPY | COMPUTE, NO_POOL = 8 };
enum { THREADS_PER_BLOCK = 256, RING = 8, HOST_BATCHES = 2 * MAX_THREADS };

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

struct slot {
    void *device;
    cudaEvent_t copied;
    cudaEvent_t consumed;
};

/* Two for each thread: what a loader does by hand, and the least that any allocator can cost. */
struct fixed_batch {
    void *data;
    cudaEvent_t copied;
};

struct pipeline {
    pinpool_pool *pool;
    CUfunction kernel;
    __typeof__(cuLaunchKernel) *launch;
    void (*fill)(void *batch, int value);
    unsigned rounds;
    long copies; /* of each batch */
    int threads;
    int stages;
    atomic_int batches_left;
    pthread_mutex_t lock; /* guards the ring, and the order of the work on the streams */
    struct slot ring[RING];
    size_t enqueued;
    struct fixed_batch fixed[HOST_BATCHES];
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

static void fill_with_memset(void *batch, int value)
{
    memset(batch, value, BATCH);
}

#ifdef __SSE2__
static void fill_with_streaming_stores(void *batch, int value)
{
    for (size_t i = 0; i < BATCH / sizeof(__m128i); i++)
        _mm_stream_si128((__m128i *)batch + i, _mm_set1_epi32(value));
    _mm_sfence();
}
#endif

static void process(struct pipeline *pipeline, void *batch, int value, cudaEvent_t done)
{
    if (pipeline->stages & FILL)
        pipeline->fill(batch, value);
    pthread_mutex_lock(&pipeline->lock);
    struct slot *slot = &pipeline->ring[pipeline->enqueued++ % RING];
    cudaStream_t copies = stream_number(0);
    cudaStream_t kernels = stream_number(1);
    if (pipeline->stages & COPY) {
        CUDA(cudaStreamWaitEvent(copies, slot->consumed, 0));
        for (long i = 0; i < pipeline->copies; i++)
            CUDA(cudaMemcpyAsync(slot->device, batch, BATCH, cudaMemcpyHostToDevice, copies));
        if (done)
            CUDA(cudaEventRecord(done, copies));
        else
            POOL(pinpool_record(batch, copies));
        CUDA(cudaEventRecord(slot->copied, copies));
    }
    if (pipeline->stages & COMPUTE) {
        void *arguments[] = {&slot->device, &pipeline->rounds};
        CUDA(cudaStreamWaitEvent(kernels, slot->copied, 0));
        if (pipeline->launch(pipeline->kernel, BATCH / sizeof(int) / THREADS_PER_BLOCK, 1, 1,
                             THREADS_PER_BLOCK, 1, 1, 0, kernels, arguments, NULL))
            die("the compute kernel", "the launch failed");
        CUDA(cudaEventRecord(slot->consumed, kernels));
    }
    pthread_mutex_unlock(&pipeline->lock);
}

static void run_batches(void *shared, int thread)
{
    struct pipeline *pipeline = shared;
    for (int left, turn = 0; (left = pipeline->batches_left--) > 0; turn++) {
        if (pipeline->stages & NO_POOL) {
            struct fixed_batch *own = &pipeline->fixed[2 * thread + turn % 2];
            CUDA(cudaEventSynchronize(own->copied));
            process(pipeline, own->data, left | 1, own->copied);
        } else if (pipeline->stages == FILL) {
            /* The pool would give one block again and again, which a large cache would hold. */
            process(pipeline, pipeline->fixed[left % HOST_BATCHES].data, left | 1, NULL);
        } else {
            void *batch;
            POOL(pinpool_alloc_ex(pipeline->pool, BATCH, 0, PINPOOL_WAIT_FOREVER, &batch));
            process(pipeline, batch, left | 1, NULL);
            POOL(pinpool_free(batch));
        }
    }
    CUDA(cudaStreamSynchronize(stream_number(0)));
    CUDA(cudaStreamSynchronize(stream_number(1)));
}

static double milliseconds_per_batch(struct pipeline *pipeline, int stages, int batches)
{
    pipeline->stages = stages;
    pipeline->batches_left = batches;
    return run_threads(pipeline->threads, run_batches, pipeline) * 1e3 / batches;
}

static double median_of(struct pipeline *pipeline, int stages)
{
    /* Filling and draining the pipeline must be a small part of its time. One stage has neither. */
    int batches = (int)(400 / pipeline->copies + 50) / ((stages & ALL) == ALL ? 1 : 8);
    double results[REPEATS];
    milliseconds_per_batch(pipeline, stages, 20);
    for (int i = 0; i < REPEATS; i++)
        results[i] = milliseconds_per_batch(pipeline, stages, batches);
    return quantile(results, REPEATS, 0.5);
}

static void balance(struct pipeline *pipeline, bool one_thread)
{
    long cpus = sysconf(_SC_NPROCESSORS_ONLN);
    pipeline->threads = 1;
    pipeline->rounds = 1000;
    pipeline->copies = 1;
    milliseconds_per_batch(pipeline, ALL, 50);
    double copy = milliseconds_per_batch(pipeline, COPY, 100);
    if (one_thread) {
        pipeline->copies = lround(ceil(milliseconds_per_batch(pipeline, FILL, 50) / copy));
        copy *= (double)pipeline->copies;
    }
    for (int i = 0; i < 3; i++)
        pipeline->rounds =
            (unsigned)ceil(pipeline->rounds * copy / milliseconds_per_batch(pipeline, COMPUTE, 50));
    while (!one_thread && pipeline->threads < MAX_THREADS && pipeline->threads < cpus &&
           milliseconds_per_batch(pipeline, FILL, 100) > copy * 1.05)
        pipeline->threads++;
}

static void measure(struct pipeline *pipeline, const char *work, void (*filler)(void *, int),
                    bool one_thread)
{
    pipeline->fill = filler;
    balance(pipeline, one_thread);
    double fill = median_of(pipeline, FILL);
    double copy = median_of(pipeline, COPY);
    double compute = median_of(pipeline, COMPUTE);
    double all = median_of(pipeline, ALL);
    double bare = median_of(pipeline, ALL | NO_POOL);
    FIGURE(work, "ms", {STOCK, fill + copy + compute}, {"on fixed buffers", bare}, {OURS, all});
    printf("    %d threads fill in %.3f, %ld copies take %.3f, and the kernel %.3f\n",
           pipeline->threads, fill, pipeline->copies, copy, compute);
    judge_at_most("times the slowest stage", all / fmax(fill, fmax(copy, compute)), 1.10, 1.02);
}

void bench_overlap(void)
{
    struct pipeline pipeline = {.lock = PTHREAD_MUTEX_INITIALIZER};
    POOL(pinpool_create("max_pinned=2G,reserve=2G", &pipeline.pool));
    load_kernel(&pipeline);
    for (struct slot *slot = pipeline.ring; slot < pipeline.ring + RING; slot++) {
        CUDA(cudaMalloc(&slot->device, BATCH));
        CUDA(cudaEventCreateWithFlags(&slot->copied, cudaEventDisableTiming));
        CUDA(cudaEventCreateWithFlags(&slot->consumed, cudaEventDisableTiming));
    }
    for (struct fixed_batch *own = pipeline.fixed; own < pipeline.fixed + HOST_BATCHES; own++) {
        CUDA(cudaHostAlloc(&own->data, BATCH, cudaHostAllocDefault));
        CUDA(cudaEventCreateWithFlags(&own->copied, cudaEventDisableTiming));
    }
    measure(&pipeline, "A batch that one thread fills", fill_with_memset, true);
#ifdef __SSE2__
    measure(&pipeline, "A batch that several threads fill", fill_with_streaming_stores, false);
#endif
    for (struct fixed_batch *own = pipeline.fixed; own < pipeline.fixed + HOST_BATCHES; own++) {
        CUDA(cudaFreeHost(own->data));
        CUDA(cudaEventDestroy(own->copied));
    }
    for (struct slot *slot = pipeline.ring; slot < pipeline.ring + RING; slot++) {
        CUDA(cudaFree(slot->device));
        CUDA(cudaEventDestroy(slot->copied));
        CUDA(cudaEventDestroy(slot->consumed));
    }
    POOL(pinpool_destroy(pipeline.pool));
}
