/*
 * One representative run, repeated in a fresh process with its first request failed, then its
 * second, and so on, until a run ends before its fault is due.
 */
#include "faults/host_faults.h"
#include "model/heap_check.h"
#include "pool/pool.h"
#include "support/child.h"
#include "support/fixtures.h"
#include "support/mock_tree.h"

#include <pinpool/channel.h>
#include <pinpool/lazy.h>
#include <pinpool/report.h>
#include <pinpool/stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* CUDA's errors, and HOST for the C library's. */
enum { HOST = 0, BROKEN = cudaErrorUnknown, SHORT = cudaErrorMemoryAllocation };

static const struct sweep {
    int error;
    const char *options;
} sweeps[] = {
    {BROKEN, "source=hostalloc"},
    {SHORT, "source=hostalloc,device=1"},
    {BROKEN, "source=pageable"},
    {BROKEN, "source=register"},
    {SHORT, "source=shared"},
    {HOST, "source=shared"},
    {SHORT, "source=register"},
    {HOST, "source=register"},
    {HOST, "source=register,fork=exclude"},
    {BROKEN, "source=vmm,decay=off"},
    {SHORT, "source=auto,decay=off"},
    {HOST, "source=vmm"},
    {BROKEN, "stage_threads=2,min_staged=1M"},
    {HOST, "stage_threads=3,min_staged=1M"},
    {HOST, "source=hostalloc"},
    {HOST, "source=pageable"},
    {HOST, "debug=on"},
    {HOST, "trace=trace.json"},
};

static const struct sweep *sweep;
static unsigned *countdown; /* shared with the parent */
static const char *fault;   /* the call that has failed */
static pinpool_pool *pool;

static void arm(void)
{
    host_faults_arm(sweep->error == HOST ? *countdown : 0);
    sim->fail_call(NULL, sweep->error == HOST ? 0 : *countdown, sweep->error);
}

/* Gives the call that failed since arm, or NULL. */
static const char *disarm(void)
{
    const char *failed = sweep->error == HOST ? host_faults_failed_call() : sim->failed_call();
    *countdown = sim->fail_call(NULL, 0, 0) + host_faults_disarm();
    fault = failed ? failed : fault;
    return failed;
}

/* A call may absorb its fault. If it does not, it must say what went wrong. */
static bool was_stopped_by_fault(pinpool_status status)
{
    const char *failed = disarm();
    REQUIRE(cudaGetLastError() == cudaSuccess);
    /* Either thread would be a running call. */
    if (pool && !pool->decay.started && !pool->backing.trace)
        check_heap(pool);
    if (!failed || (status != PINPOOL_ERR_CUDA && status != PINPOOL_ERR_NO_MEMORY))
        return false;
    if (strstr(pinpool_last_error(), "a query failed"))
        return true;
    EXPECT(sweep->error == BROKEN ? PINPOOL_ERR_CUDA : PINPOOL_ERR_NO_MEMORY, status);
    EXPECT_MESSAGE(sweep->error == BROKEN ? "CUDA error 999" : "memory");
    if (sweep->error == BROKEN && !strstr(failed, "EntryPoint"))
        EXPECT_MESSAGE(failed);
    return true;
}

static pinpool_status status;

/* Leaves the call's status in status. True unless the fault stopped it. */
#define TRY(call) (arm(), status = (call), !was_stopped_by_fault(status))
/* The call succeeds whatever fails under it. */
#define ABSORB(call) OK(((void)TRY(call), status))
/* The call succeeds, or else it succeeds when it is made again. */
#define MUST(call) OK(TRY(call) ? status : ((void)TRY(call), status))

static void *take(size_t size)
{
    void *block;
    MUST(pinpool_alloc(pool, size, &block));
    return block;
}

static void give(void *block)
{
    ABSORB(pinpool_free(block));
}

/* A failed record holds the block, and is not made again. */
static void give_on(void *block, cudaStream_t stream)
{
    if (TRY(pinpool_free_async(block, stream)))
        OK(status);
}

static const size_t sizes[] = {100, 20 * KIB, 700 * KIB};

static void churn(void)
{
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        void *blocks[] = {take(sizes[i]), take(sizes[i])};
        for (size_t j = 0; j < ARRAY_LENGTH(blocks); j++)
            give(memset(blocks[j], 0, sizes[i]));
    }
}

static void enqueue_copies(char *device, cudaStream_t stream)
{
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); device += sizes[i++]) {
        void *block = memset(take(sizes[i]), 7, sizes[i]);
        CUDA(cudaMemcpyAsync(device, block, sizes[i], cudaMemcpyHostToDevice, stream));
        give_on(block, stream);
    }
}

static atomic_bool resumed;

/* A pin that fails halfway is undone, and that waits for the stream. */
static void hold_stream(void *unused)
{
    (void)unused;
    while (!resumed && sim->unpins_waiting() == 0)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

static void copy_while_stopped_and_in_a_graph(void)
{
    size_t total = sizes[0] + sizes[1] + sizes[2];
    char *device = new_device_memory(2 * total);
    cudaStream_t stream = new_stream();
    CUDA(cudaLaunchHostFunc(stream, hold_stream, NULL));
    enqueue_copies(device, stream);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue_copies(device + total, stream);
    churn();
    cudaGraphExec_t executable = instantiate(end_capture(stream));
    CUDA(cudaGraphLaunch(executable, stream));
    resumed = true;
    CUDA(cudaStreamSynchronize(stream));
    REQUIRE(device_bytes_are(device, 2 * total, 7));
    CUDA(cudaGraphExecDestroy(executable));
    sim->await_destructors();
}

static void *record_with_no_context(void *unused)
{
    give_on(take(KIB), NULL);
    return unused;
}

/* An earlier fault may have left a use that cannot be followed. */
static void wait_and_fence(void)
{
    CUDA(cudaSetDevice(1));
    cudaStream_t stream = new_stream();
    void *block = take(KIB);
    pinpool_fence fence;
    MUST(pinpool_fence_record(pool, stream, &fence));
    bool recorded = TRY(pinpool_record(block, stream));
    if (TRY(pinpool_wait(block, PINPOOL_WAIT_FOREVER)))
        EXPECT(recorded ? PINPOOL_OK : PINPOOL_ERR_CUDA, status);
    if (TRY(pinpool_fence_query(pool, fence)))
        REQUIRE(status == PINPOOL_OK || (fault && status == PINPOOL_ERR_CUDA));
    give(block);
    CUDA(cudaSetDevice(0));
}

static void grow_and_shrink(void)
{
    void *first = take(10 * MIB);
    /* Between granules this keeps the next block from growing in place; in a chunk it is in the
     * way.
     */
    void *between = pool->backing.source.ops->maps_granules ? take(2 * MIB) : NULL;
    give(first);
    give(take(22 * MIB)); /* at the budget, so it unpins first */
    give(between);
    for (int tick = 0; tick <= TICKS_PER_DECAY && pool->arenas.heap.range; tick++)
        ABSORB((pp_decay_tick(&pool->decay), PINPOOL_OK));
    give(take(4 * MIB));
    MUST(pinpool_trim(pool, 0));
    MUST(pinpool_reserve(pool, 4 * MIB));
    char *report;
    MUST(pinpool_report(pool, PINPOOL_REPORT_JSON, &report));
    REQUIRE(strstr(report, "\n}\n") != NULL);
    free(report);
    pinpool_stats stats;
    MUST(pinpool_get_stats(pool, &stats, sizeof stats));
    REQUIRE(stats.live_bytes + stats.pending_bytes == 0 && (fault || stats.held_bytes == 0));
}

static void expect_thread_as_it_was(void)
{
    int device;
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    CUDA(cudaGetDevice(&device));
    CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
    REQUIRE(device == 0 && mode == cudaStreamCaptureModeGlobal);
}

static void use_blocks(void)
{
    copy_while_stopped_and_in_a_graph();
    join_thread(start_thread(record_with_no_context, NULL));
    wait_and_fence();
    grow_and_shrink();
}

static void stage_copies(void)
{
    enum { SIZE = 2 << 20 };
    static char source[SIZE];
    static char target[SIZE];
    char *device = new_device_memory(SIZE);
    int file = memfd_create("file", 0);
    REQUIRE(write(file, memset(source, 7, SIZE), MIB) == MIB);
    MUST(pinpool_upload(pool, device, memset(source, 8, SIZE), SIZE, NULL));
    MUST(pinpool_upload_file(pool, device, file, 0, MIB, 0, NULL, NULL));
    MUST(pinpool_upload(pool, device + MIB, memset(source, 9, SIZE), KIB, NULL));
    MUST(pinpool_download(pool, target, device, SIZE, NULL));
    REQUIRE(all_bytes_are(target, MIB, 7) && all_bytes_are(target + MIB, KIB, 9) &&
            all_bytes_are(target + MIB + KIB, SIZE - MIB - KIB, 8));
    pinpool_copy copies[4];
    for (size_t i = 0; i < ARRAY_LENGTH(copies); i++)
        copies[i] = (pinpool_copy){device + 2 * i * KIB, source, KIB};
    MUST(pinpool_upload_batch(pool, copies, ARRAY_LENGTH(copies), 0, NULL));
    REQUIRE(device_bytes_are(device + 6 * KIB, KIB, 9) && device_bytes_are(device + KIB, KIB, 7));
}

/* The broker works only during a producer's call, so its faults fall within that call. */
static void pass_through_a_channel(void)
{
    pinpool_channel *channel;
    pinpool_producer *producer;
    pinpool_token token;
    void *block;
    MUST(pinpool_channel_create(pool, MIB, &channel));
    MUST(pinpool_producer_connect(pinpool_channel_address(channel), &producer));
    for (int i = 0; i < 2; i++) {
        MUST(pinpool_producer_alloc(producer, 100 + (size_t)i * 100 * KIB, 0, &block));
        MUST(pinpool_producer_publish(producer, block, &token));
        MUST(pinpool_channel_claim(channel, token, &block, NULL));
        give_on(block, NULL);
    }
    ABSORB(pinpool_producer_close(producer));
    ABSORB(pinpool_channel_destroy(channel));
}

/* Whatever fails, the block is not reused under the stopped stream. */
static void record_lazily(void)
{
    cudaStream_t stream = new_stream();
    pinpool_device_stream more[] = {{NULL, 0}, {NULL, 1}, {cudaStreamLegacy, 0}};
    void *block;
    MUST(pinpool_lazy_alloc(pool, 100, &block));
    stop_stream(stream);
    (void)TRY(pinpool_lazy_record(block, (pinpool_device_stream){stream, 0}));
    (void)TRY(pinpool_lazy_free(block, more, ARRAY_LENGTH(more)));
    pinpool_stats stats = stats_of(pool);
    REQUIRE(stats.live_bytes == 0 && stats.pending_bytes + stats.held_bytes >= 100);
    resume_and_finish(stream);
}

static void pin_in_place(void)
{
    static char memory[100];
    MUST(pinpool_register(pool, memory, sizeof memory, 0));
    MUST(pinpool_unregister(memory));
}

static void use_the_layers_above(void)
{
    stage_copies();
    pass_through_a_channel();
    record_lazily();
    pin_in_place();
}

static void run(void *unused)
{
    (void)unused;
    char options[128];
    (void)snprintf(options, sizeof options, "max_pinned=31M,reserve=2M,%s", sweep->options);
    CUDA(cudaSetDevice(0));
    MUST(pinpool_create(options, &pool));
    bool is_above = strstr(options, "stage_threads");
    (is_above ? use_the_layers_above : use_blocks)();
    size_t own_streams = is_above ? 1 : 2; /* from new_stream */
    pinpool_pool *last = pool;
    pool = NULL;
    ABSORB(pinpool_destroy(last));
    OK(pinpool_shutdown());
    expect_thread_as_it_was();
    REQUIRE(sim->pinned_bytes() == 0 && sim->events() == 0 && sim->reservations() == 0);
    REQUIRE(sim->streams() == own_streams && host_faults_outstanding() == 0);
}

SIM_TEST_EACH(every_request_of_a_run_can_fail, sweeps)
{
    sweep = &sweeps[_i];
    REQUIRE(chdir(new_mock_tree((const char *const[]){NULL})) == 0);
    countdown =
        mmap(NULL, sizeof *countdown, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert(countdown != MAP_FAILED);
    unsigned nth = 0;
    while (*countdown == 0) {
        *countdown = ++nth;
        (void)snprintf(failure_context, sizeof failure_context, "fault %u: ", nth);
        run_in_child(run, NULL);
    }
    ck_assert_uint_gt(nth, 20);
    printf("# %u faults of %s on %s\n", nth - 1, sweep->error == HOST ? "the host" : "CUDA",
           sweep->options);
}
