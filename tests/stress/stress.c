/*
 * Many threads on shared streams, under a tight budget, with trims and captures mixed in.
 *
 * Each round sends a block of fresh bytes to the device and frees it at once, then copies the bytes
 * back into another block. Some rounds later it compares them all. A block that was reused too
 * early shows as bytes of another round. PINPOOL_STRESS_CALLS sets the length of the run.
 */
#include "support/fixtures.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 32, STREAMS = 64, DEPTH = 4, REPLAYS = 3 };
#define MAX_SIZE MIB

struct transfer {
    uint64_t *result; /* NULL while there is none */
    size_t size;
    uint64_t pattern;
};

static struct worker {
    uint64_t seed;
    char *device; /* MAX_SIZE for each transfer, and one more to scribble from */
    cudaStream_t own_stream;
    struct transfer transfers[DEPTH];
    cudaGraphExec_t graph;
    struct transfer captured;
    unsigned replays_left;
    uint64_t calls, bytes, corrupt_bytes, captures, trims, refusals;
} workers[THREADS];

static pinpool_pool *pool;
static cudaStream_t streams[STREAMS];
static _Atomic(void *) mailboxes[THREADS / 4]; /* blocks for another thread to free */
static uint64_t calls_per_phase;

#define CALL(worker, call) ((worker)->calls++, (call))

static uint64_t word_of(const struct transfer *transfer, size_t index)
{
    return transfer->pattern + index * 0x9e3779b97f4a7c15U;
}

static void verify(struct worker *worker, struct transfer *transfer)
{
    if (!transfer->result)
        return;
    OK(CALL(worker, pinpool_wait(transfer->result, PINPOOL_WAIT_FOREVER)));
    for (size_t i = 0; i < transfer->size / 8; i++) {
        for (uint64_t wrong = transfer->result[i] ^ word_of(transfer, i); wrong; wrong >>= 8)
            worker->corrupt_bytes += (wrong & 0xff) != 0;
    }
    worker->bytes += transfer->size;
    OK(CALL(worker, pinpool_free(transfer->result)));
    transfer->result = NULL;
}

static void verify_all(struct worker *worker)
{
    for (size_t i = 0; i < DEPTH; i++)
        verify(worker, &worker->transfers[i]);
}

/* NULL if there is no room, and then the worker gives back what it can. */
static void *take(struct worker *worker, size_t size)
{
    void *block;
    pinpool_status status =
        CALL(worker, random_below(&worker->seed, 8) ? pinpool_alloc(pool, size, &block)
                                                    : pinpool_alloc_ex(pool, size, 0, 2, &block));
    if (status == PINPOOL_ERR_BUDGET || status == PINPOOL_ERR_TIMEOUT) {
        worker->refusals++;
        verify_all(worker);
    } else {
        OK(status);
    }
    return block;
}

static void let_go(struct worker *worker, void *block, cudaStream_t stream)
{
    if (random_below(&worker->seed, 4)) {
        OK(CALL(worker, pinpool_free_async(block, stream)));
        return;
    }
    OK(CALL(worker, pinpool_record(block, stream)));
    size_t mailbox = random_below(&worker->seed, ARRAY_LENGTH(mailboxes));
    OK(CALL(worker, pinpool_free(atomic_exchange(&mailboxes[mailbox], block))));
}

/* Mostly small, so that the calls come fast; the large ones keep the streams behind. */
static uint64_t *take_filled(struct worker *worker, struct transfer *transfer)
{
    size_t most =
        random_below(&worker->seed, 64) ? (size_t)64 << random_below(&worker->seed, 11) : MAX_SIZE;
    *transfer = (struct transfer){.size = 8 * (1 + random_below(&worker->seed, most / 8)),
                                  .pattern = worker->seed};
    uint64_t *block = take(worker, transfer->size);
    for (size_t i = 0; block && i < transfer->size / 8; i++)
        block[i] = word_of(transfer, i);
    return block;
}

static void fetch(struct worker *worker, struct transfer *transfer, uint64_t *result,
                  const char *device, cudaStream_t stream)
{
    CUDA(cudaMemcpyAsync(result, device, transfer->size, cudaMemcpyDeviceToHost, stream));
    OK(CALL(worker, pinpool_record(result + transfer->size / 16, stream)));
    transfer->result = result;
}

static void round_trip(struct worker *worker, size_t slot)
{
    struct transfer *transfer = &worker->transfers[slot];
    verify(worker, transfer);
    uint64_t *source = take_filled(worker, transfer);
    uint64_t *result = source ? take(worker, transfer->size) : NULL;
    if (!result) {
        OK(pinpool_free(source));
        return;
    }
    char *device = worker->device + slot * MAX_SIZE;
    cudaStream_t stream = streams[random_below(&worker->seed, STREAMS)];
    CUDA(cudaMemcpyAsync(device, source, transfer->size, cudaMemcpyHostToDevice, stream));
    if (random_below(&worker->seed, 8) == 0) { /* a second stream reads it too */
        cudaStream_t second = streams[random_below(&worker->seed, STREAMS)];
        OK(CALL(worker, pinpool_record(source, second)));
    }
    let_go(worker, source, stream);
    fetch(worker, transfer, result, device, stream);
}

/* A copy into a block that is already freed. If that were reused, another round would show it. */
static void scribble(struct worker *worker)
{
    size_t size = 1 + random_below(&worker->seed, 32 * KIB);
    void *block = take(worker, size);
    if (!block)
        return;
    cudaStream_t stream = streams[random_below(&worker->seed, STREAMS)];
    CUDA(cudaMemcpyAsync(block, worker->device + DEPTH * MAX_SIZE, size, cudaMemcpyDeviceToHost,
                         stream));
    let_go(worker, block, stream);
}

/* The test's own graph calls would ruin another thread's global capture. */
static void exchange_mode(enum cudaStreamCaptureMode *mode)
{
    CUDA(cudaThreadExchangeStreamCaptureMode(mode));
}

static void capture(struct worker *worker)
{
    uint64_t *source = take_filled(worker, &worker->captured);
    if (!source)
        return;
    CUDA(cudaStreamBeginCapture(worker->own_stream,
                                (enum cudaStreamCaptureMode)(worker->captures++ % 3)));
    CUDA(cudaMemcpyAsync(worker->device, source, worker->captured.size, cudaMemcpyHostToDevice,
                         worker->own_stream));
    let_go(worker, source, worker->own_stream);
    scribble(worker);
    cudaGraph_t graph = end_capture(worker->own_stream);
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    exchange_mode(&mode);
    worker->graph = instantiate(graph);
    exchange_mode(&mode);
    worker->replays_left = REPLAYS;
}

static void destroy_graph(struct worker *worker)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    exchange_mode(&mode);
    CUDA(cudaGraphExecDestroy(worker->graph));
    exchange_mode(&mode);
    worker->graph = NULL;
}

/* The last launch is still in flight when its executable is destroyed. */
static void replay(struct worker *worker)
{
    verify(worker, &worker->transfers[0]);
    uint64_t *result = take(worker, worker->captured.size);
    if (result) {
        enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        exchange_mode(&mode);
        CUDA(cudaGraphLaunch(worker->graph, worker->own_stream));
        exchange_mode(&mode);
        worker->transfers[0] = worker->captured;
        fetch(worker, &worker->transfers[0], result, worker->device, worker->own_stream);
    }
    if (--worker->replays_left == 0)
        destroy_graph(worker);
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    uint64_t goal = worker->calls + calls_per_phase / THREADS;
    for (size_t round = 0; worker->calls < goal; round++) {
        size_t choice = random_below(&worker->seed, 1000);
        if (choice == 0) {
            worker->trims++;
            OK(CALL(worker, pinpool_trim(pool, 0)));
        } else if (choice < 40) {
            (worker->graph ? replay : capture)(worker);
        } else if (choice < 140) {
            scribble(worker);
        } else {
            round_trip(worker, round % DEPTH);
        }
    }
    verify_all(worker);
    if (worker->graph)
        destroy_graph(worker);
    return NULL;
}

struct footprint {
    size_t resident;
    size_t metadata;
};

/* Each phase has new threads, and ends with the pool empty. */
static struct footprint run_phase(void)
{
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        threads[i] = start_thread(work, &workers[i]);
    for (size_t i = 0; i < THREADS; i++)
        join_thread(threads[i]);
    for (size_t i = 0; i < ARRAY_LENGTH(mailboxes); i++)
        OK(pinpool_free(atomic_exchange(&mailboxes[i], NULL)));
    CUDA(cudaDeviceSynchronize());
    while (stats_of(pool).held_bytes > 0)
        sleep_ms(1);
    OK(pinpool_trim(pool, 0));
    pinpool_stats stats = stats_of(pool);
    ck_assert_uint_eq(stats.pinned_bytes, 0);
    ck_assert_uint_le(stats.peak_pinned_bytes, stats.max_pinned_bytes);
    return (struct footprint){resident_bytes(), stats.metadata_bytes};
}

static uint64_t report(void)
{
    struct worker sum = {0};
    for (const struct worker *worker = workers; worker < workers + THREADS; worker++) {
        sum.calls += worker->calls;
        sum.bytes += worker->bytes;
        sum.corrupt_bytes += worker->corrupt_bytes;
        sum.captures += worker->captures;
        sum.trims += worker->trims;
        sum.refusals += worker->refusals;
    }
    printf("# %" PRIu64 " calls, %" PRIu64 " bytes verified, %" PRIu64 " corrupt; %" PRIu64
           " captures, %" PRIu64 " trims, %" PRIu64 " waits, %" PRIu64 " refusals\n",
           sum.calls, sum.bytes, sum.corrupt_bytes, sum.captures, sum.trims,
           stats_of(pool).total_waits, sum.refusals);
    ck_assert(sum.captures > 0 && stats_of(pool).total_waits > 0);
    return sum.corrupt_bytes;
}

__attribute__((constructor)) static void allow_a_long_run(void)
{
    timeout_seconds += (double)setting("PINPOOL_STRESS_CALLS", 0) / 1e4;
}

static const char *const sources[] = {"hostalloc", "shared", "register", "vmm"};

/* On every source, unless PINPOOL_TEST_SOURCE names one. */
DECLARE_TEST(every_copied_byte_arrives_and_memory_stays_flat,
             getenv("PINPOOL_TEST_SOURCE") ? 1 : ARRAY_LENGTH(sources), 0)
{
    enum { PHASES = 5 };
    calls_per_phase = setting("PINPOOL_STRESS_CALLS", sim ? 100000 : 500000) / PHASES;
    if (!getenv("PINPOOL_TEST_SOURCE"))
        tested_source = sources[_i];
    pool = new_pool("max_pinned=8M,decay=4ms");
    for (size_t i = 0; i < STREAMS; i++)
        streams[i] = new_stream();
    for (size_t i = 0; i < THREADS; i++)
        workers[i] = (struct worker){.seed = i,
                                     .device = new_device_memory((DEPTH + 1) * MAX_SIZE),
                                     .own_stream = new_stream()};
    struct footprint phases[PHASES];
    for (size_t i = 0; i < PHASES; i++) {
        phases[i] = run_phase();
        printf("# after phase %zu: %zu KiB resident, %zu KiB of metadata\n", i + 1,
               phases[i].resident / KIB, phases[i].metadata / KIB);
    }
    ck_assert_uint_eq(report(), 0);
    /* Metadata stays at its peak, and a short first phase is still far below that. */
    ck_assert_uint_le(phases[PHASES - 1].metadata, phases[1].metadata * 3 / 2);
    /* The simulator's device memory is the host's, and is still being touched. */
    if (!sim)
        ck_assert_uint_le(phases[PHASES - 1].resident, phases[0].resident + 16 * MIB);
}
