/* A stream may be named before its work is enqueued, because the free records it. */
#include "support/child.h"
#include "support/fixtures.h"

#include <pinpool/lazy.h>

static pinpool_pool *pool;

static char *lazy_block(size_t size)
{
    void *block;
    OK(pinpool_lazy_alloc(pool, size, &block));
    return memset(block, 5, size);
}

static pinpool_device_stream on(cudaStream_t stream)
{
    return (pinpool_device_stream){stream, 0};
}

static void expect_nothing_kept(void)
{
    pinpool_stats stats = stats_of(pool);
    ck_assert_uint_eq(stats.live_bytes + stats.pending_bytes + stats.held_bytes, 0);
}

static const size_t sizes[] = {100, MIB, 70 * MIB};

TEST_EACH(work_enqueued_after_the_naming_keeps_its_bytes, sizes)
{
    size_t size = sizes[_i];
    pool = new_pool(NULL);
    void *device = new_device_memory(size);
    cudaStream_t stream = new_stream();
    char *block = lazy_block(size);
    OK(pinpool_lazy_record(block + size / 2, on(stream)));
    stop_stream(stream);
    CUDA(cudaMemcpyAsync(device, block, size, cudaMemcpyHostToDevice, stream));
    OK(pinpool_lazy_free(block, NULL, 0));
    memset(new_block(pool, size), 6, size);
    resume_and_finish(stream);
    ck_assert(device_bytes_are(device, size, 5));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 0);
}

static const int stopped_places[] = {0, 1, 19, 20, 39};

TEST_EACH(any_one_of_many_named_or_added_streams_withholds_the_block, stopped_places)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    pinpool_device_stream streams[40];
    for (size_t i = 0; i < ARRAY_LENGTH(streams); i++)
        CUDA(cudaStreamCreateWithFlags(&streams[i].stream, cudaStreamNonBlocking));
    for (size_t i = 0; i < 40; i++)
        OK(pinpool_lazy_record(block, on(streams[i % 20].stream)));
    stop_stream(streams[stopped_places[_i]].stream);
    for (size_t i = 20; i < 40; i++)
        streams[i].device = -1;
    OK(pinpool_lazy_free(block, streams + 20, 20));
    sleep_ms(20);
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 100);
    resume_stream();
    CUDA(cudaDeviceSynchronize());
    expect_nothing_kept();
    for (size_t i = 0; i < ARRAY_LENGTH(streams); i++)
        CUDA(cudaStreamDestroy(streams[i].stream));
}

TEST(an_ordinary_block_is_recorded_at_once)
{
    pool = new_pool(NULL);
    void *block = must_alloc(pool, 100);
    OK(pinpool_lazy_record(block, on(new_stopped_stream())));
    OK(pinpool_free(block));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 100);
}

static void *free_lazily(void *block)
{
    OK(pinpool_lazy_free(block, NULL, 0));
    return NULL;
}

TEST(a_per_thread_stream_is_recorded_on_its_own_thread)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    stop_stream(cudaStreamPerThread);
    OK(pinpool_lazy_record(block, on(cudaStreamPerThread)));
    join_thread(start_thread(free_lazily, block));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 100);
    resume_and_finish(cudaStreamPerThread);
}

SIM_TEST(a_legacy_stream_is_its_named_devices_on_any_thread)
{
    pool = new_pool(NULL);
    char *blocks[] = {lazy_block(100), lazy_block(100)};
    CUDA(cudaSetDevice(1));
    stop_stream(NULL);
    CUDA(cudaSetDevice(0));
    for (size_t i = 0; i < 2; i++)
        OK(pinpool_lazy_record(blocks[i], (pinpool_device_stream){NULL, 1}));
    free_lazily(blocks[0]);
    join_thread(start_thread(free_lazily, blocks[1]));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 200);
    int device;
    CUDA(cudaGetDevice(&device));
    ck_assert_int_eq(device, 0);
}

SIM_TEST(naming_an_unused_device_gives_it_no_context)
{
    pool = new_pool(NULL);
    OK(pinpool_lazy_free(lazy_block(100), &(pinpool_device_stream){NULL, 1}, 1));
    ck_assert(!sim->has_context(1));
    expect_nothing_kept();
}

TEST(a_use_named_under_capture_is_the_graphs_though_freed_after_it)
{
    pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    char *block = lazy_block(100);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_lazy_record(block, on(stream)));
    cudaGraph_t graph = end_capture(stream);
    OK(pinpool_lazy_free(block, NULL, 0));
    ck_assert_uint_eq(stats_of(pool).held_bytes, 100);
    CUDA(cudaGraphDestroy(graph));
}

TEST(a_free_waits_for_a_capture_that_began_after_the_naming)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_lazy_record(block, on(stream)));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_lazy_free(block, NULL, 0));
    pinpool_lazy_flush();
    ck_assert_uint_eq(stats_of(pool).live_bytes, 100);
    cudaGraph_t graph = end_capture(stream);
    pinpool_lazy_flush();
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 100);
    resume_and_finish(stream);
    expect_nothing_kept();
    CUDA(cudaGraphDestroy(graph));
}

TEST(a_free_that_was_put_off_is_not_made_twice)
{
    pool = new_pool("decay=off"); /* its thread could empty the cache, and change the address */
    cudaStream_t stream = new_stream();
    char *block = lazy_block(100);
    OK(pinpool_lazy_record(block, on(stream)));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_lazy_free(block, NULL, 0));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_free(block, NULL, 0));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_record(block, on(stream)));
    OK(pinpool_free(block)); /* a mistake that cannot be refused, and must not spread */
    ck_assert(new_block(pool, 100) == block);
    CUDA(cudaGraphDestroy(end_capture(stream)));
    pinpool_lazy_flush();
    ck_assert_uint_eq(stats_of(pool).live_bytes, 100);
}

TEST(a_free_on_the_legacy_stream_waits_for_a_blocking_streams_capture)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    cudaStream_t stream;
    CUDA(cudaStreamCreate(&stream));
    OK(pinpool_lazy_record(block, on(NULL)));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_lazy_free(block, NULL, 0));
    CUDA(cudaGraphDestroy(end_capture(stream)));
    OK(pinpool_lazy_free(lazy_block(1), NULL, 0));
    CUDA(cudaDeviceSynchronize());
    expect_nothing_kept();
    CUDA(cudaStreamDestroy(stream));
}

static const char *const failing_calls[] = {"cuEventRecord", "cuDevicePrimaryCtxRetain",
                                            "cuCtxPushCurrent", "cuDevicePrimaryCtxGetState"};

SIM_TEST_EACH(a_record_that_fails_at_the_free_holds_the_block, failing_calls)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    CUDA(cudaSetDevice(0)); /* on vmm, the pool has made no context */
    OK(pinpool_lazy_record(block, on(NULL)));
    CUDA(cudaSetDevice(1));
    sim->fail_call(failing_calls[_i], 1, cudaErrorUnknown);
    EXPECT(PINPOOL_ERR_CUDA, pinpool_lazy_free(block, NULL, 0));
    ck_assert_uint_eq(stats_of(pool).held_bytes, 100);
}

TEST(bad_arguments_change_nothing)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    pinpool_device_stream legacy = on(NULL), nowhere = {NULL, -1};
    OK(pinpool_lazy_record(NULL, legacy));
    OK(pinpool_lazy_free(NULL, &legacy, 1));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_record(&legacy, legacy));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_free(block + 1, &legacy, 1));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_lazy_record(block, nowhere));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_lazy_free(block, &nowhere, 1));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_lazy_free(block, NULL, 1));
    pinpool_device_stream own = on(cudaStreamPerThread);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_lazy_free(block, &own, 1));
    OK(pinpool_lazy_free(block, NULL, 0));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_free(block, &legacy, 1));
    expect_nothing_kept();
}

static void free_in_child(void *block)
{
    OK(pinpool_lazy_free(block, &(pinpool_device_stream){NULL, 0}, 1));
}

TEST(a_forked_child_frees_without_recording)
{
    pool = new_pool(NULL);
    char *block = lazy_block(100);
    OK(pinpool_lazy_record(block, on(new_stream())));
    run_in_child(free_in_child, block);
    OK(pinpool_lazy_free(block, NULL, 0));
}

static void *cycle_lazily(void *stream)
{
    for (int i = 0; i < 2000; i++) {
        char *block = lazy_block(100);
        OK(pinpool_lazy_record(block, on(stream)));
        OK(pinpool_lazy_free(block, NULL, 0));
    }
    return NULL;
}

TEST(frees_that_many_threads_put_off_all_finish)
{
    pool = new_pool(NULL);
    cudaStream_t capturing = new_stream(), other = new_stream();
    char *blocks[8];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        OK(pinpool_lazy_record(blocks[i] = lazy_block(100), on(capturing)));
    CUDA(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal));
    pthread_t threads[] = {start_thread(cycle_lazily, other), start_thread(cycle_lazily, other)};
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        free_lazily(blocks[i]);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        join_thread(threads[i]);
    CUDA(cudaGraphDestroy(end_capture(capturing)));
    pinpool_lazy_flush();
    CUDA(cudaDeviceSynchronize());
    expect_nothing_kept();
}

TEST(a_batch_of_blocks_is_pinned_at_once_and_reuses_what_is_free)
{
    enum { COUNT = 90 };
    pinpool_pool *batch_pool = new_pool("decay=off");
    size_t wanted[COUNT], total = 0;
    void *blocks[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        total += wanted[i] = i % 3 ? i % 7 * 1000 : 3 * MIB + i;
    OK(pinpool_lazy_alloc_batch(batch_pool, wanted, COUNT, blocks));
    pinpool_stats first = stats_of(batch_pool);
    ck_assert_uint_eq(first.live_bytes, total);
    ck_assert_uint_le(first.pinned_bytes, total + 3 * MIB);
    ck_assert(first.pin_calls == 1 || source_is("vmm"));
    void *kept = blocks[45];
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < COUNT; i++)
            OK(pinpool_lazy_free(blocks[i] == kept ? NULL : blocks[i], NULL, 0));
        if (round == 0)
            OK(pinpool_lazy_alloc_batch(batch_pool, wanted, COUNT, blocks));
    }
    ck_assert_uint_le(stats_of(batch_pool).pinned_bytes, first.pinned_bytes + total * 3 / 4);
    OK(pinpool_lazy_free(kept, NULL, 0));
}

TEST(a_batch_of_blocks_that_cannot_all_be_had_takes_none)
{
    pinpool_pool *batch_pool = new_pool("max_pinned=8M,reserve=8M");
    new_block(batch_pool, MIB);
    const size_t wanted[][3] = {{4 * MIB, 100, 4 * MIB}, {100, SIZE_MAX, SIZE_MAX}};
    for (size_t i = 0; i < ARRAY_LENGTH(wanted); i++) {
        void *blocks[3];
        EXPECT(PINPOOL_ERR_BUDGET, pinpool_lazy_alloc_batch(batch_pool, wanted[i], 3, blocks));
        ck_assert(!blocks[0] && !blocks[1] && !blocks[2]);
        ck_assert_uint_eq(stats_of(batch_pool).live_bytes, MIB);
    }
}

TEST_WITH(CHUNKS, growth_unpins_first_only_while_the_watched_streams_are_idle)
{
    pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    const pinpool_device_stream watched[] = {on(NULL), {NULL, 9}, on(stream)};
    OK(pinpool_lazy_watch(watched, ARRAY_LENGTH(watched)));
    OK(pinpool_free(must_alloc(pool, 70 * MIB)));
    stop_stream(stream);
    OK(pinpool_free(must_alloc(pool, 80 * MIB)));
    resume_and_finish(stream);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_free(must_alloc(pool, 150 * MIB)));
    CUDA(cudaGraphDestroy(end_capture(stream)));
    ck_assert_uint_eq(stats_of(pool).unpin_calls, 0);
    OK(pinpool_free(must_alloc(pool, 400 * MIB)));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 400 * MIB);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_lazy_watch(NULL, 1));
}

static void *grow(void *unused)
{
    OK(pinpool_free(must_alloc(pool, 80 * MIB)));
    return unused;
}

static const char *const looks[] = {"cuEventCreate", "cuEventRecord", "cuEventQuery"};

TEST_EACH_WITH(SIMULATOR | CHUNKS, a_capture_may_begin_while_a_watched_stream_is_looked_at, looks)
{
    pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    OK(pinpool_lazy_watch(&(pinpool_device_stream){stream, 0}, 1));
    OK(pinpool_free(must_alloc(pool, 70 * MIB)));
    sim->hang(looks[_i]);
    pthread_t thread = start_thread(grow, NULL);
    sim->await_hang();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    sim->resume();
    join_thread(thread);
    CUDA(cudaGraphDestroy(end_capture(stream)));
}

TEST(a_wait_covers_the_named_streams_once_and_the_free_still_records_them)
{
    pool = new_pool(NULL);
    char *block = lazy_block(MIB);
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_lazy_record(block, on(stream)));
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_lazy_wait(block + 9, 0));
    resume_stream();
    OK(pinpool_lazy_wait(block, PINPOOL_WAIT_FOREVER));
    CUDA(cudaStreamSynchronize(stream));
    stop_stream(stream);
    OK(pinpool_lazy_wait(block, 0));
    OK(pinpool_lazy_free(block, NULL, 0));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, MIB);
    resume_and_finish(stream);
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_wait(block, 0));
}

TEST(a_wait_is_busy_while_a_named_stream_captures_and_leaves_the_capture_whole)
{
    pool = new_pool(NULL);
    char *block = lazy_block(MIB);
    cudaStream_t stream = new_stream();
    OK(pinpool_lazy_record(block, on(stream)));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_lazy_wait(block, 0));
    OK(pinpool_lazy_synchronize());
    CUDA(cudaGraphDestroy(end_capture(stream)));
    stop_stream(stream);
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_lazy_wait(block, 0));
    pthread_t resumer = resume_later();
    OK(pinpool_lazy_synchronize());
    CUDA(cudaStreamQuery(stream));
    join_thread(resumer);
    OK(pinpool_lazy_free(block, NULL, 0));
}

static void be_refused_the_wait(void *block)
{
    EXPECT(PINPOOL_ERR_FORKED, pinpool_lazy_wait(block, PINPOOL_WAIT_FOREVER));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_lazy_synchronize());
}

static void have_nothing_to_wait_for(void *block)
{
    OK(pinpool_lazy_wait(block, PINPOOL_WAIT_FOREVER));
}

static const unsigned adoptions[] = {0, PINPOOL_LAZY_RECORD_AT_ONCE};

TEST_EACH(a_childs_wait_succeeds_only_if_the_parents_has, adoptions)
{
    pool = new_pool(NULL);
    void *block = must_alloc(pool, MIB);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_lazy_adopt(block, 2));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lazy_adopt((char *)block + 1, 0));
    OK(pinpool_lazy_adopt(block, adoptions[_i]));
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_lazy_record(block, on(stream)));
    EXPECT(adoptions[_i] ? PINPOOL_ERR_TIMEOUT : PINPOOL_OK, pinpool_wait(block, 0));
    run_in_child(be_refused_the_wait, block);
    resume_and_finish(stream);
    OK(pinpool_lazy_wait(block, PINPOOL_WAIT_FOREVER));
    run_in_child(have_nothing_to_wait_for, block);
    OK(pinpool_lazy_free(block, NULL, 0));
}
