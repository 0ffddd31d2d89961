/* An object goes back to jemalloc only when its recorded uses have completed. */
#include "jemalloc/support.h"
#include "support/child.h"

#include <stdlib.h>
#include <unistd.h>

static const size_t sizes[] = {1, 1000, 20 * KIB, 3 * MIB};

static size_t live_after_trim(void)
{
    OK(pinpool_jemalloc_trim(allocator));
    return stats_of(pool).live_bytes;
}

TEST_EACH(the_device_gets_the_bytes_that_were_freed, sizes)
{
    size_t size = sizes[_i];
    set_up(NULL, 1);
    void *device = new_device_memory(size);
    cudaStream_t fast = new_stream();
    void *object = memset(must_get(size), 1, size);
    cudaStream_t slow = new_stopped_stream();
    CUDA(cudaMemcpyAsync(device, object, size, cudaMemcpyHostToDevice, slow));
    OK(pinpool_jemalloc_record(object, slow));
    OK(pinpool_jemalloc_free_async(object, fast));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_jemalloc_free(object));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_jemalloc_record(object, fast));
    for (int i = 0; i < 300; i++) {
        OK(pinpool_jemalloc_free_async(memset(must_get(size), 2, size), fast));
        CUDA(cudaStreamSynchronize(fast));
    }
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 16 * MIB);
    ck_assert_uint_gt(live_after_trim(), 0);
    resume_and_finish(slow);
    ck_assert(device_bytes_are(device, size, 1));
    ck_assert_uint_eq(live_after_trim(), 0);
}

TEST(an_object_whose_use_has_completed_stays_live_until_it_is_freed)
{
    set_up(NULL, 1);
    cudaStream_t stream = new_stream();
    void *object = must_get(100);
    OK(pinpool_jemalloc_record(object, stream));
    CUDA(cudaStreamSynchronize(stream));
    ck_assert_uint_gt(live_after_trim(), 0);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_jemalloc_destroy(allocator));
    OK(pinpool_jemalloc_free(must_get(100)));
    OK(pinpool_jemalloc_free(object));
}

/* The legacy stream would wait for the other thread's. */
static void *free_on_own_stream(void *unused)
{
    CUDA(cudaSetDevice(0));
    void *object = must_get(MIB);
    OK(pinpool_jemalloc_record_per_thread(object, NULL));
    OK(pinpool_jemalloc_free_async_per_thread(object, NULL));
    CUDA(cudaStreamSynchronize(cudaStreamPerThread));
    return unused;
}

TEST(stream_0_can_be_the_calling_threads_own)
{
    set_up(NULL, 1);
    stop_stream(cudaStreamPerThread);
    join_thread(start_thread(free_on_own_stream, NULL));
    size_t live = live_after_trim();
    OK(pinpool_jemalloc_free_async_per_thread(must_get(100), NULL));
    ck_assert(live == 0 && live_after_trim() > 0);
    resume_and_finish(cudaStreamPerThread);
}

static void free_in_host_function(void *object)
{
    OK(pinpool_jemalloc_free(object));
}

TEST_EACH(a_host_function_can_free, sizes)
{
    set_up(NULL, 1);
    cudaStream_t stream = new_stream();
    CUDA(cudaLaunchHostFunc(stream, free_in_host_function, must_get(sizes[_i])));
    CUDA(cudaStreamSynchronize(stream));
    ck_assert_uint_eq(live_after_trim(), 0);
}

TEST(at_the_budget_completed_objects_are_retired_and_then_it_fails)
{
    set_up("max_pinned=256K", 1);
    cudaStream_t stream = new_stopped_stream();
    void *object;
    pinpool_status status;
    while ((status = pinpool_jemalloc_alloc(allocator, 8 * KIB, &object)) == PINPOOL_OK)
        OK(pinpool_jemalloc_free_async(object, stream));
    EXPECT(PINPOOL_ERR_BUDGET, status);
    EXPECT_MESSAGE("max_pinned");
    ck_assert_ptr_null(object);
    resume_and_finish(stream);
    OK(pinpool_jemalloc_free(must_get(28 * KIB)));
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_jemalloc_alloc(allocator, MIB, &object));
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_jemalloc_alloc(allocator, SIZE_MAX, &object));
}

TEST(the_pools_idle_chunks_make_way_at_the_budget)
{
    set_up("max_pinned=8M", 1);
    OK(pinpool_jemalloc_free(must_get(100)));
    OK(pinpool_jemalloc_free(must_get(7 * MIB)));
}

static const char *const failing_calls[] = {"cuEventRecord", "cuEventQuery"};

SIM_TEST_EACH(an_object_whose_use_cannot_be_followed_is_held, failing_calls)
{
    set_up(NULL, 1);
    sim->fail_call(failing_calls[_i], 1, cudaErrorUnknown);
    EXPECT(_i == 0 ? PINPOOL_ERR_CUDA : PINPOOL_OK,
           pinpool_jemalloc_free_async(must_get(100), new_stream()));
    ck_assert_uint_gt(live_after_trim(), 0);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_jemalloc_destroy(allocator));
    _exit(0); /* the hold has no end */
}

TEST(an_object_recorded_under_capture_is_held_while_its_graph_lives)
{
    set_up(NULL, 1);
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_jemalloc_free_async(must_get(100), stream));
    cudaGraphExec_t executable = instantiate(end_capture(stream));
    ck_assert_uint_gt(live_after_trim(), 0);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_jemalloc_destroy(allocator));
    CUDA(cudaGraphExecDestroy(executable));
}

static void *destroy_with_a_cancellation_pending(void *status)
{
    pthread_cancel(pthread_self());
    *(pinpool_status *)status = pinpool_jemalloc_destroy(allocator);
    return NULL;
}

/* With a live object, the destroy pauses before it gives up. */
TEST(destroy_is_no_cancellation_point)
{
    set_up(NULL, 1);
    void *object = must_get(100);
    pinpool_status status = PINPOOL_OK;
    join_thread(start_thread(destroy_with_a_cancellation_pending, &status));
    ck_assert_int_eq(status, PINPOOL_ERR_BUSY);
    OK(pinpool_jemalloc_free(object));
}

static void use_inherited_allocator(void *object)
{
    void *other;
    REQUIRE(all_bytes_are(object, 100, 4));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_jemalloc_record(object, NULL));
    OK(pinpool_jemalloc_free(object));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_jemalloc_alloc(allocator, 100, &other));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_jemalloc_trim(allocator));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_jemalloc_destroy(allocator));
}

TEST(a_forked_child_is_not_given_its_parents_objects)
{
    set_up(NULL, 1);
    void *object = memset(must_get(100), 4, 100);
    run_in_child(use_inherited_allocator, object);
    OK(pinpool_jemalloc_free(object));
}

TEST(bad_arguments_change_nothing)
{
    set_up(NULL, 1);
    char *object = must_get(100);
    void *ordinary = aligned_alloc(64, 64);
    void *foreign[] = {ordinary, new_block(pool, 100), object + 1};
    for (size_t i = 0; i < ARRAY_LENGTH(foreign); i++) {
        EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_jemalloc_free(foreign[i]));
        EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_jemalloc_free_async(foreign[i], NULL));
        EXPECT_MESSAGE("first address");
    }
    free(ordinary);
    OK(pinpool_jemalloc_free(object));
    OK(pinpool_jemalloc_free_async(NULL, NULL));
    OK(pinpool_jemalloc_alloc(allocator, 0, &ordinary));
    ck_assert_ptr_null(ordinary);
    pinpool_jemalloc *other;
    EXPECT(PINPOOL_ERR_INVALID, pinpool_jemalloc_create(pool, 0, &other));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_jemalloc_create(NULL, 1, &other));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_jemalloc_alloc(NULL, 1, &ordinary));
}

SIM_TEST(with_no_gpu_nothing_falls_back_to_unpinned_memory)
{
    hide_gpus();
    set_up(NULL, 1);
    void *object;
    EXPECT(PINPOOL_ERR_NO_DEVICE, pinpool_jemalloc_alloc(allocator, 100, &object));
    EXPECT_MESSAGE("GPU");
}

enum { THREADS = 6, ROUNDS = 30, SLOTS = 100 };
#define MAX_OBJECT (64 * KIB)

static _Atomic(void *) mailbox;
static _Atomic uint64_t next_seed;

static void send_round(cudaStream_t stream, char *device, size_t *lengths, uint64_t *seed)
{
    for (size_t slot = 0; slot < SLOTS; slot++) {
        size_t size = lengths[slot] = 1 + random_below(seed, MAX_OBJECT >> random_below(seed, 11));
        void *object = memset(must_get(size), (int)size, size);
        CUDA(cudaMemcpyAsync(device + slot * MAX_OBJECT, object, size, cudaMemcpyHostToDevice,
                             stream));
        OK(pinpool_jemalloc_record(object, stream));
        OK(pinpool_jemalloc_free(slot % 2 ? object : atomic_exchange(&mailbox, object)));
        void *ordinary = malloc(size);
        REQUIRE(!is_pinned(ordinary));
        free(ordinary);
    }
}

static void *send_and_verify(void *device)
{
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    uint64_t seed = ++next_seed;
    for (int round = 0; round < ROUNDS; round++) {
        size_t lengths[SLOTS];
        send_round(stream, device, lengths, &seed);
        if (round % 7 == 0)
            OK(pinpool_jemalloc_trim(allocator));
        CUDA(cudaStreamSynchronize(stream));
        for (size_t slot = 0; slot < SLOTS; slot++)
            REQUIRE(device_bytes_are((char *)device + slot * MAX_OBJECT, lengths[slot],
                                     (int)lengths[slot]));
    }
    CUDA(cudaStreamDestroy(stream));
    return NULL;
}

TEST(many_threads_get_every_byte_across_and_malloc_stays_unpinned)
{
    set_up(NULL, 3);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        threads[i] = start_thread(send_and_verify, new_device_memory(SLOTS * MAX_OBJECT));
    for (size_t i = 0; i < THREADS; i++)
        join_thread(threads[i]);
    OK(pinpool_jemalloc_free(mailbox));
}
