/* pinpool_try_copy, in place of CUDA's own copy. */
#include "stage/support.h"

#define SIZE (5 * MIB + 3)

static pinpool_pool *pool;
static cudaStream_t stream;
static char *device;
static char *host;
static pinpool_copy_result result;

static void set_up(const char *options)
{
    pool = new_pool(options);
    stream = new_stream();
    device = new_device_memory(SIZE);
    host = memset(new_bytes(SIZE, 0), 1, SIZE);
    CUDA(cudaMemset(device, 9, SIZE));
    CUDA(cudaDeviceSynchronize());
}

static pinpool_outcome try_copy(void *to, const void *from, size_t size, unsigned flags)
{
    result.error = -1;
    return pinpool_try_copy(pool, to, from, size, flags, stream, &result);
}

static void expect_declined(pinpool_outcome outcome, pinpool_outcome reason)
{
    ck_assert_int_eq(outcome, reason);
    ck_assert(result.error == -1 && all_bytes_are(host, SIZE, 1) &&
              device_bytes_are(device, SIZE, 9));
}

static void write_source(void *unused)
{
    (void)unused;
    memset(host, 2, SIZE);
}

static const unsigned upload_flags[] = {0, PINPOOL_COPY_SYNC, PINPOOL_COPY_TO_DEVICE};

TEST_EACH(it_reads_the_source_after_the_streams_earlier_work, upload_flags)
{
    set_up(NULL);
    stop_stream(stream);
    CUDA(cudaLaunchHostFunc(stream, write_source, NULL));
    pthread_t resumer = resume_later();
    ck_assert_int_eq(try_copy(device, host, SIZE, upload_flags[_i]), PINPOOL_COPIED_TO_DEVICE);
    if (upload_flags[_i] == PINPOOL_COPY_SYNC)
        CUDA(cudaStreamQuery(stream));
    ck_assert(result.error == 0 && result.waited_ns > 0);
    ck_assert_int_eq(try_copy(memset(host, 3, SIZE), device, SIZE, 0), PINPOOL_COPIED_TO_HOST);
    ck_assert(result.error == 0 && all_bytes_are(host, SIZE, 2));
    join_thread(resumer);
}

TEST(it_leaves_to_cuda_what_is_not_a_large_copy_between_ordinary_and_device_memory)
{
    set_up(NULL);
    char *block = new_block(pool, SIZE);
    expect_declined(try_copy(device, host, MIB - 1, 0), PINPOOL_DECLINED_SMALL);
    char *const pairs[][2] = {{device, block}, {block, device}, {host, block},  {device, device},
                              {host, host},    {device, NULL},  {NULL, device}, {NULL, host}};
    for (size_t i = 0; i < ARRAY_LENGTH(pairs); i++)
        expect_declined(try_copy(pairs[i][0], pairs[i][1], SIZE, 0), PINPOOL_DECLINED_MEMORY);
    expect_declined(try_copy(device + 1, host, SIZE, 0), PINPOOL_DECLINED_MEMORY);
    expect_declined(try_copy(device, host, SIZE_MAX, 0), PINPOOL_DECLINED_MEMORY);
    expect_declined(try_copy(device, host, SIZE, PINPOOL_COPY_TO_HOST), PINPOOL_DECLINED_MEMORY);
    expect_declined(try_copy(host, device, SIZE, PINPOOL_COPY_TO_DEVICE), PINPOOL_DECLINED_MEMORY);
    expect_declined(try_copy(device, host, SIZE, PINPOOL_READ_DIRECT), PINPOOL_DECLINED_OTHER);
    CUDA(cudaHostRegister(host + SIZE - KIB, KIB, 0));
    expect_declined(try_copy(device, host, SIZE, 0), PINPOOL_DECLINED_MEMORY);
    CUDA(cudaHostUnregister(host + SIZE - KIB));
}

TEST(it_does_not_wait_where_cuda_would_not)
{
    set_up(NULL);
    stop_stream(stream);
    pinpool_outcome outcome = try_copy(device, host, 2 * MIB, 0);
    resume_and_finish(stream);
    expect_declined(outcome, PINPOOL_DECLINED_BUSY);
}

TEST(it_leaves_a_capture_alone)
{
    set_up(NULL);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    pinpool_outcome outcome = try_copy(device, host, SIZE, 0);
    CUDA(cudaGraphDestroy(end_capture(stream)));
    expect_declined(outcome, PINPOOL_DECLINED_CAPTURING);
}

TEST(it_never_waits_at_the_budget)
{
    set_up("max_pinned=2M,reserve=2M");
    cudaStream_t stopped = new_stopped_stream();
    free_one_on(pool, 2 * MIB, stopped);
    pinpool_outcome outcome = try_copy(device, host, SIZE, 0);
    resume_and_finish(stopped);
    expect_declined(outcome, PINPOOL_DECLINED_NO_ROOM);
}

TEST(it_declines_a_ring_so_small_that_cuda_would_be_faster)
{
    set_up("max_pinned=64K");
    expect_declined(try_copy(device, host, SIZE, 0), PINPOOL_DECLINED_NO_ROOM);
}

static void *try_with_no_context(void *unused)
{
    REQUIRE(try_copy(device, host, SIZE, 0) == PINPOOL_DECLINED_OTHER);
    return unused;
}

TEST(a_thread_with_no_context_is_left_to_cuda)
{
    set_up(NULL);
    join_thread(start_thread(try_with_no_context, NULL));
}

static const char *const calls[] = {"cuStreamSynchronize", "cuMemcpyDtoHAsync", "cuEventRecord",
                                    "cuEventQuery"};

SIM_TEST_EACH(a_failure_keeps_cudas_own_code, calls)
{
    set_up(NULL);
    sim->fail_call(calls[_i], 1, cudaErrorECCUncorrectable);
    ck_assert_int_eq(try_copy(host, device, SIZE, 0), PINPOOL_COPIED_TO_HOST);
    ck_assert_int_eq(result.error, cudaErrorECCUncorrectable);
    ck_assert_int_eq(try_copy(host, device, SIZE, 0), PINPOOL_COPIED_TO_HOST);
    ck_assert(result.error == 0 && all_bytes_are(host, SIZE, 9));
}
