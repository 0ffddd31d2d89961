/* Many pieces in one call. */
#include "stage/support.h"

enum { COUNT = 700 };
#define ROOM (12 * MIB)

static pinpool_copy uploads[COUNT];
static pinpool_copy downloads[COUNT];

static char *new_pinned_bytes(size_t size, uint64_t seed)
{
    void *memory;
    CUDA(cudaMallocHost(&memory, size));
    return memcpy(memory, new_bytes(size, seed), size);
}

/* Each piece is ordinary, pinned by CUDA or in a block, and only some are neighbours. */
static void expect_round_trip(pinpool_pool *pool, uint64_t seed, cudaStream_t stream)
{
    pinpool_pool *other = new_pool(NULL);
    char *sources[] = {new_bytes(ROOM, 1), new_bytes(ROOM, 2), new_pinned_bytes(ROOM, 3),
                       memcpy(new_block(other, ROOM), new_bytes(ROOM, 4), ROOM)};
    char *targets[] = {memset(new_bytes(ROOM, 0), 9, ROOM),
                       memset(new_block(other, ROOM), 9, ROOM)};
    char *expected = memset(new_bytes(ROOM, 0), 9, ROOM);
    char *expected_in[] = {memset(new_bytes(ROOM, 0), 9, ROOM),
                           memset(new_bytes(ROOM, 0), 9, ROOM)};
    char *device = new_device_memory(ROOM);
    CUDA(cudaMemsetAsync(device, 9, ROOM, stream));
    for (size_t i = 0, place = 0; i < COUNT; i++) {
        size_t size = i % 300 == 5 ? 2 * MIB + i : random_below(&seed, (size_t)40000 >> (i % 16));
        const char *from = sources[random_below(&seed, 4)] + random_below(&seed, ROOM - size);
        size_t target = random_below(&seed, 4) == 0;
        place += random_below(&seed, 2) * random_below(&seed, 99);
        uploads[i] = (pinpool_copy){device + place, from, size};
        downloads[i] = (pinpool_copy){targets[target] + place, device + place, size};
        memcpy(expected + place, from, size);
        memcpy(expected_in[target] + place, from, size);
        place += size;
    }
    OK(pinpool_upload_batch(pool, uploads, COUNT, 0, stream));
    for (size_t i = 0; i < ARRAY_LENGTH(sources); i++)
        memset(sources[i], 0, ROOM);
    OK(pinpool_download_batch(pool, downloads, COUNT, 0, stream));
    for (size_t i = 0; i < ARRAY_LENGTH(targets); i++)
        ck_assert(memcmp(targets[i], expected_in[i], ROOM) == 0);
    ck_assert(device_has(device, expected, ROOM, stream));
    CUDA(cudaFreeHost(sources[2]));
}

static const char *const pools[] = {
    "stage_threads=4", "stage_threads=1", "max_pinned=4K",   "max_pinned=100K",
    "source=vmm",      "source=register", "source=pageable", "debug=on,max_pinned=8M",
};

TEST_EACH(any_mix_of_pieces_makes_the_round_trip, pools)
{
    pinpool_pool *pool = new_pool(pools[_i]);
    expect_round_trip(pool, (uint64_t)_i, new_stream());
    expect_round_trip(pool, (uint64_t)_i + 100, NULL);
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 32 * MIB);
}

TEST(a_batch_needs_no_budget)
{
    pinpool_pool *pool = new_pool("max_pinned=2M");
    new_block(pool, 2 * MIB);
    expect_round_trip(pool, 1, new_stream());
}

SIM_TEST(a_driver_without_the_batch_call_will_do)
{
    setenv("PINPOOL_SIM_DRIVER", "12040", 1);
    expect_round_trip(new_pool("source=hostalloc"), 2, new_stream());
}

SIM_TEST(single_copies_follow_a_failed_batch_call)
{
    sim->fail_call("cuMemcpyBatchAsync", 1, cudaErrorNotSupported);
    expect_round_trip(new_pool(NULL), 3, new_stream());
    ck_assert_ptr_nonnull(sim->failed_call());
}

TEST(a_million_neighbours_take_few_calls)
{
    enum { MILLION = 1000000 };
    pinpool_pool *pool = new_pool("stage_threads=1");
    pinpool_copy *copies = (void *)new_bytes(MILLION * sizeof *copies, 0);
    char *device = new_device_memory((size_t)3 * MILLION);
    char *source = new_bytes((size_t)3 * MILLION, 1);
    for (size_t i = 0; i < MILLION; i++)
        copies[i] = (pinpool_copy){device + 3 * i, source + 3 * i, 3};
    uint64_t before = cuda_calls();
    OK(pinpool_upload_batch(pool, copies, MILLION, 0, NULL));
    ck_assert_uint_le(cuda_calls() - before, 2 * MILLION + 999); /* whether each end is pinned */
    ck_assert(device_has(device, source, (size_t)3 * MILLION, NULL));
}

/* They go on another stream, which CUDA's batch call accepts. */
TEST(many_pieces_for_the_legacy_stream_keep_its_order)
{
    enum { PIECES = 40 };
    char *device = new_device_memory(PIECES * KIB);
    char *source = memset(new_bytes(KIB, 0), 5, KIB);
    pinpool_pool *pool = new_pool("reserve=2M");
    for (size_t i = 0; i < PIECES; i++)
        uploads[i] = (pinpool_copy){device + i * KIB, source, KIB - 1};
    cudaStream_t blocking;
    CUDA(cudaStreamCreate(&blocking));
    stop_stream(blocking);
    CUDA(cudaMemsetAsync(device, 1, PIECES * KIB, blocking));
    OK(pinpool_upload_batch(pool, uploads, PIECES, 0, NULL));
    CUDA(cudaMemsetAsync(device, 2, KIB, blocking));
    sleep_ms(50); /* for copies that would overtake */
    resume_and_finish(blocking);
    CUDA(cudaStreamDestroy(blocking));
    ck_assert(device_bytes_are(device, KIB, 2) && device_bytes_are(device + KIB, KIB - 1, 5));
}

/* Registered memory stands in for device memory, whose allocations a test cannot place. */
SIM_TEST(neighbours_in_two_allocations_get_a_copy_each)
{
    char *target = new_bytes(2 * MIB, 1);
    char *source = new_bytes(2 * MIB, 2);
    CUDA(cudaHostRegister(target, MIB, 0));
    CUDA(cudaHostRegister(target + MIB, MIB, 0));
    pinpool_copy copies[] = {{target + MIB - 5, source, 5}, {target + MIB, source + 5, 5}};
    OK(pinpool_upload_batch(new_pool(NULL), copies, 2, 0, NULL));
    CUDA(cudaDeviceSynchronize());
    ck_assert(memcmp(target + MIB - 5, source, 10) == 0);
    CUDA(cudaHostUnregister(target));
    CUDA(cudaHostUnregister(target + MIB));
}

static int never(void *unused)
{
    return unused != NULL;
}

static int (*const interrupt_checks[])(void *) = {NULL, never};

TEST_EACH(a_pinned_source_is_read_in_stream_order, interrupt_checks)
{
    pinpool_set_interrupt(interrupt_checks[_i], NULL);
    pinpool_pool *pool = new_pool(NULL);
    char *device = new_device_memory(3 * KIB);
    char *block = memset(new_block(pool, KIB), 1, KIB);
    char ordinary[KIB];
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemsetAsync(device, 7, KIB, stream));
    CUDA(cudaMemcpyAsync(block, device, KIB, cudaMemcpyDeviceToHost, stream));
    pinpool_copy copies[] = {{device + KIB, block, KIB},
                             {device + 2 * KIB, memset(ordinary, 8, KIB), KIB}};
    pthread_t resumer = resume_later();
    OK(pinpool_upload_batch(pool, copies, 2, 0, stream));
    memset(block, 2, KIB);
    join_thread(resumer);
    CUDA(cudaStreamSynchronize(stream));
    ck_assert(device_bytes_are(device + KIB, KIB, 7) && device_bytes_are(device + 2 * KIB, KIB, 8));
}

static int fail_if_asked(void *unused)
{
    (void)unused;
    ck_abort_msg("the call waited");
    return 1;
}

TEST(async_pieces_are_recorded_and_not_waited_for)
{
    enum { BLOCKS = 6 };
    pinpool_pool *pool = new_pool("reserve=16M");
    char *device = new_device_memory(BLOCKS * MIB);
    char *targets[BLOCKS];
    void *sources[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        sources[i] = memset(must_alloc(pool, MIB), (int)i + 1, MIB);
        targets[i] = memset(new_block(pool, MIB), 0, MIB);
        uploads[i] = (pinpool_copy){device + i * MIB, sources[i], MIB};
        downloads[i] = (pinpool_copy){targets[i] + 1, device + i * MIB, MIB - 1};
    }
    cudaStream_t stream = new_stopped_stream();
    pinpool_set_interrupt(fail_if_asked, NULL);
    OK(pinpool_upload_batch(pool, uploads, BLOCKS, PINPOOL_COPY_ASYNC, stream));
    OK(pinpool_download_batch(pool, downloads, BLOCKS, PINPOOL_COPY_ASYNC, stream));
    pinpool_set_interrupt(NULL, NULL);
    for (size_t i = 0; i < BLOCKS; i++)
        OK(pinpool_free(sources[i]));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, BLOCKS * MIB);
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_wait(targets[BLOCKS - 1], 0));
    resume_stream();
    for (size_t i = 0; i < BLOCKS; i++) {
        OK(pinpool_wait(targets[i], PINPOOL_WAIT_FOREVER));
        ck_assert(all_bytes_are(targets[i] + 1, MIB - 1, (int)i + 1));
    }
}

TEST(async_still_waits_for_what_is_in_no_block)
{
    pinpool_pool *pool = new_pool(NULL);
    char *device = new_device_memory(2 * KIB);
    char *foreign = memset(new_pinned_bytes(KIB, 0), 3, KIB);
    pinpool_copy copies[] = {{device, foreign, KIB}, {device + KIB, new_block(pool, KIB), KIB}};
    cudaStream_t stream = new_stopped_stream();
    pthread_t resumer = resume_later();
    OK(pinpool_upload_batch(pool, copies, 2, PINPOOL_COPY_ASYNC, stream));
    memset(foreign, 4, KIB);
    join_thread(resumer);
    CUDA(cudaFreeHost(foreign));
    ck_assert(device_bytes_are(device, KIB, 3));
}

TEST(an_error_names_the_piece_and_nothing_is_copied)
{
    pinpool_pool *pool = new_pool(NULL);
    char *device = new_device_memory(KIB);
    char *host = new_bytes(KIB, 1);
    CUDA(cudaMemset(device, 9, KIB));
    const pinpool_copy wrong[] = {
        {NULL, host, 1}, {device, NULL, 1}, {device, host, SIZE_MAX}, {host, host + 8, 8}};
    for (size_t i = 0; i < ARRAY_LENGTH(wrong); i++) {
        pinpool_copy copies[] = {{device, host, 8}, {0}, wrong[i], {device + 8, host, 8}};
        EXPECT(PINPOOL_ERR_INVALID, pinpool_upload_batch(pool, copies, 4, 0, NULL));
        EXPECT_MESSAGE("pinpool_upload_batch: piece 2: ");
    }
    if (sim) { /* a real GPU's allocations may lie end to end */
        pinpool_copy copies[] = {{device, host, 8}, {device - 8, host, 16}};
        EXPECT(PINPOOL_ERR_INVALID, pinpool_upload_batch(pool, copies, 2, 0, NULL));
    }
    ck_assert(device_bytes_are(device, KIB, 9));
    OK(pinpool_download_batch(pool, NULL, 0, 0, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_download_batch(pool, NULL, 1, 0, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_download_batch(pool, wrong, SIZE_MAX, 0, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_download_batch(NULL, wrong, 0, 0, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload_batch(pool, wrong, 0, PINPOOL_READ_DIRECT, NULL));
    EXPECT_MESSAGE("PINPOOL_COPY_ASYNC");
}

SIM_TEST(a_copy_that_cuda_refuses_names_its_piece)
{
    pinpool_pool *pool = new_pool(NULL);
    char *device = new_device_memory(KIB);
    char *hosts[] = {new_bytes(KIB, 1), new_block(pool, KIB)};
    for (size_t i = 0; i < ARRAY_LENGTH(hosts); i++) {
        pinpool_copy copies[] = {{0}, {hosts[i], device, 8}, {hosts[i] + 8, device + 16, 8}};
        sim->fail_call("cuMemcpyDtoHAsync", 2, cudaErrorUnknown);
        EXPECT(PINPOOL_ERR_CUDA, pinpool_download_batch(pool, copies, 3, 0, NULL));
        EXPECT_MESSAGE("piece 2: cuMemcpyDtoHAsync");
    }
}

TEST(a_capturing_stream_is_refused)
{
    pinpool_pool *pool = new_pool(NULL);
    pinpool_copy copy = {new_device_memory(8), new_block(pool, 8), 8};
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT(PINPOOL_ERR_UNSUPPORTED,
           pinpool_upload_batch(pool, &copy, 1, PINPOOL_COPY_ASYNC, stream));
    CUDA(cudaGraphDestroy(end_capture(stream)));
}

static void *go_round_on_own_stream(void *pool)
{
    static _Atomic int values;
    char source[4000], target[4000];
    int value = ++values;
    void *device;
    CUDA(cudaMalloc(&device, 2 * sizeof source));
    for (size_t i = 1; i <= 50; i++, value += 4) {
        char *far = (char *)device + sizeof source;
        memset(source, value, sizeof source);
        OK(pinpool_upload_batch_per_thread(
            pool, (pinpool_copy[]){{device, source, i}, {far, source, 4000 - i}}, 2, 0, NULL));
        OK(pinpool_download_batch_per_thread(
            pool, (pinpool_copy[]){{target, device, i}, {target + i, far, 4000 - i}}, 2, 0, NULL));
        REQUIRE(memcmp(source, target, sizeof source) == 0);
    }
    CUDA(cudaFree(device));
    return NULL;
}

TEST(threads_run_batches_at_once_under_a_small_budget)
{
    pinpool_pool *pool = new_pool("max_pinned=32K");
    pthread_t threads[4];
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        threads[i] = start_thread(go_round_on_own_stream, pool);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        join_thread(threads[i]);
}

SIM_TEST(registered_memory_is_not_batched_where_the_gpu_cannot_use_its_addresses)
{
    setenv("PINPOOL_SIM_LACKS", "host_pointers", 1);
    enum { PIECES = 8 };
    pinpool_pool *registered = new_pool("source=shared");
    char *block = memset(new_block(registered, PIECES * MIB), 4, PIECES * MIB);
    char *target = new_device_memory(PIECES * MIB);
    pinpool_copy pieces[PIECES];
    for (size_t i = 0; i < PIECES; i++)
        pieces[i] = (pinpool_copy){target + i * MIB, block + i * MIB, MIB};
    OK(pinpool_upload_batch(registered, pieces, PIECES, 0, new_stream()));
    ck_assert(device_bytes_are(target, PIECES * MIB, 4));
}
