/* A process or a thread may end at any moment, in silence. */
#include "support/child.h"
#include "support/fixtures.h"

#include <stdlib.h>

static pinpool_pool *pool;
static void *blocks[2];
static cudaStream_t stream;
static volatile cudaGraphExec_t executable; /* so that a leak checker finds it */

static void pause_the_stream(void *unused)
{
    (void)unused;
    sleep_ms(100);
}

/* Leaves live blocks, cached ones, and a pending one whose copy has not begun. */
static void start_work(const char *options)
{
    OK(pinpool_default(on_source(options), &pool));
    stream = new_stream();
    void *device = new_device_memory(MIB);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        blocks[i] = must_alloc(pool, 100);
    void *pending = must_alloc(pool, MIB);
    CUDA(cudaLaunchHostFunc(stream, pause_the_stream, NULL));
    CUDA(cudaMemcpyAsync(device, pending, MIB, cudaMemcpyHostToDevice, stream));
    OK(pinpool_free_async(pending, stream));
}

static uint64_t calls_before_exit;

static void expect_no_call_at_exit(void)
{
    REQUIRE(cuda_calls() == calls_before_exit);
}

static void exit_with_work_in_flight(void *options)
{
    REQUIRE(cuda_calls() == 0);
    REQUIRE(atexit(expect_no_call_at_exit) == 0);
    start_work(options);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    free_one_on(pool, KIB, stream);
    executable = instantiate(end_capture(stream));
    calls_before_exit = cuda_calls();
    exit(0);
}

static char *const modes[] = {(char[]){""}, (char[]){"debug=on"}, (char[]){"decay=0"}};

TEST_EACH(exit_with_live_pending_and_held_blocks_is_silent, modes)
{
    run_in_child(exit_with_work_in_flight, modes[_i]);
}

/* CUDA may be gone, and then the record fails. The block is freed all the same. */
static void clean_up(void)
{
    OK(pinpool_free(blocks[0]));
    pinpool_status status = pinpool_free_async(blocks[1], stream);
    REQUIRE(status == PINPOOL_OK || status == PINPOOL_ERR_CUDA);
    OK(pinpool_shutdown());
}

static void clean_up_before_cuda_does(void *options)
{
    start_work(options);
    REQUIRE(atexit(clean_up) == 0);
    exit(0);
}

static void clean_up_after_cuda_has(void *options)
{
    REQUIRE(atexit(clean_up) == 0);
    start_work(options);
    exit(0);
}

TEST_EACH(an_exit_handler_can_free_and_shut_down, modes)
{
    run_in_child(clean_up_before_cuda_does, modes[_i]);
    run_in_child(clean_up_after_cuda_has, modes[_i]);
}

static void *allocate_for_ever(void *unused)
{
    for (void *block; pinpool_alloc(pool, KIB, &block) == PINPOOL_OK;)
        OK(pinpool_free(block));
    return unused;
}

static void exit_beside_busy_threads(void *options)
{
    start_work(options);
    for (int i = 0; i < 2; i++)
        pthread_detach(start_thread(allocate_for_ever, NULL));
    sleep_ms(20);
    exit(0);
}

TEST_EACH(exit_beside_threads_that_allocate_is_silent, modes)
{
    run_in_child(exit_beside_busy_threads, modes[_i]);
}

static pthread_key_t late_key;

/* Runs after the library's own destructor for this thread, twice. */
static void use_the_pool_late(void *block)
{
    static _Thread_local int round;
    OK(pinpool_free(block));
    if (++round < 2)
        REQUIRE(pthread_setspecific(late_key, must_alloc(pool, 200)) == 0);
}

static void *leave_a_block_to_a_destructor(void *unused)
{
    REQUIRE(pthread_setspecific(late_key, must_alloc(pool, 100)) == 0);
    return unused;
}

TEST(a_thread_exit_destructor_can_allocate_and_free)
{
    pool = new_pool(NULL);
    ck_assert_int_eq(pthread_key_create(&late_key, use_the_pool_late), 0);
    join_thread(start_thread(leave_a_block_to_a_destructor, NULL));
    OK(pinpool_trim(pool, 0));
    pinpool_stats stats = stats_of(pool);
    ck_assert(stats.total_blocks == 2 && stats.live_blocks == 0 && stats.pinned_bytes == 0);
}

static void *make_calls_until_cancelled(void *unused)
{
    pinpool_pool *own;
    pthread_cancel(pthread_self());
    OK(pinpool_create(on_source("reserve=2M"), &own));
    void *block = must_alloc(own, 4 * MIB);
    OK(pinpool_record(block, stream));
    OK(pinpool_wait(block, PINPOOL_WAIT_FOREVER));
    OK(pinpool_free(block));
    OK(pinpool_trim(own, 0));
    OK(pinpool_destroy(own));
    pthread_testcancel();
    return unused;
}

/* The teardown fails if the thread's pool is left behind. */
TEST(no_call_is_a_cancellation_point)
{
    stream = new_stream();
    CUDA(cudaLaunchHostFunc(stream, pause_the_stream, NULL));
    ck_assert(join_thread(start_thread(make_calls_until_cancelled, NULL)) == PTHREAD_CANCELED);
}
