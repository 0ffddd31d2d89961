/* Streams of green contexts and of those from cuCtxCreate, and drivers that are older than both. */
#include "support/driver.h"

#include <pinpool/compat.h>
#include <pinpool/lazy.h>
#include <pinpool/stage.h>
#include <stdlib.h>

static void *free_on_stream(void *pair)
{
    OK(pinpool_free_async(((void **)pair)[0], ((void **)pair)[1]));
    return NULL;
}

/* The block must stay pending while the stream is stopped, and must come back after it. */
static void expect_tracked(pinpool_pool *pool, cudaStream_t stream, bool frees_elsewhere)
{
    void *pair[] = {must_alloc(pool, MIB), stream};
    stop_stream(stream);
    if (frees_elsewhere)
        join_thread(start_thread(free_on_stream, pair));
    else
        free_on_stream(pair);
    ck_assert_uint_eq(stats_of(pool).pending_bytes, MIB);
    resume_and_finish(stream);
    ck_assert_uint_eq(stats_of(pool).pending_bytes + stats_of(pool).held_bytes, 0);
}

static void expect_round_trips(pinpool_pool *pool, cudaStream_t stream)
{
    static const size_t sizes[] = {100, MIB, 16 * MIB};
    static char host[16 * MIB];
    void *device;
    CUDA(cudaMalloc(&device, sizeof host));
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        OK(pinpool_upload(pool, device, memset(host, (int)i + 1, sizes[i]), sizes[i], stream));
        OK(pinpool_download(pool, memset(host, 0, sizes[i]), device, sizes[i], stream));
        ck_assert(all_bytes_are(host, sizes[i], (int)i + 1));
    }
    CUDA(cudaFree(device));
}

TEST(a_green_contexts_streams_are_tracked_and_staged_on)
{
    CUcontext green;
    cudaStream_t stream = new_green_stream(&green);
    pinpool_pool *pool = new_pool(NULL);
    expect_tracked(pool, stream, false);
    expect_tracked(pool, stream, true);
    expect_round_trips(pool, stream);
    expect_tracked(pool, NULL, false);
    push_context(green);
    expect_tracked(pool, NULL, false);
    expect_tracked(pool, stream, false);
    expect_round_trips(pool, NULL);
    ck_assert_ptr_eq(current_context(), green);
    pop_context();
}

SIM_TEST(a_driver_that_will_not_name_a_streams_context_is_guessed_at_safely)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t streams[] = {new_stream(), new_stream()};
    sim->fail_call("cuStreamGetCtx", 1, cudaErrorNotSupported);
    expect_tracked(pool, streams[0], false);
    CUDA(cudaSetDevice(1));
    sim->fail_call("cuStreamGetCtx", 1, cudaErrorNotSupported);
    EXPECT(PINPOOL_ERR_CUDA, pinpool_free_async(must_alloc(pool, MIB), streams[1]));
    ck_assert_uint_eq(stats_of(pool).held_bytes, MIB);
}

/* The simulator crashes if the context is named to it after its end. */
TEST(after_a_trim_a_created_context_may_be_destroyed)
{
    pinpool_pool *pool = new_pool(NULL);
    CUDA(cudaSetDevice(0));
    expect_tracked(pool, NULL, false);
    cudaStream_t stream;
    CUcontext context = create_context();
    CUDA(cudaStreamCreate(&stream));
    expect_tracked(pool, stream, true);
    expect_tracked(pool, cudaStreamLegacy, false);
    expect_tracked(pool, cudaStreamPerThread, false);
    ck_assert_ptr_eq(current_context(), context);
    CUDA(cudaStreamDestroy(stream));
    OK(pinpool_trim(pool, 0));
    destroy_context(context);
    expect_tracked(pool, NULL, false);
    expect_tracked(pool, new_stream(), false);
}

TEST(a_created_context_is_staged_in)
{
    pinpool_pool *pool;
    OK(pinpool_create(on_source(NULL), &pool));
    CUcontext context = create_context();
    expect_round_trips(pool, NULL);
    OK(pinpool_destroy(pool));
    destroy_context(context);
}

static const bool choices[] = {false, true};

TEST_EACH(a_lazy_free_covers_the_legacy_streams_of_both_contexts, choices)
{
    pinpool_pool *pool = new_pool(NULL);
    void *block;
    CUDA(cudaSetDevice(0));
    CUcontext primary = current_context();
    OK(pinpool_lazy_alloc(pool, MIB, &block));
    OK(pinpool_lazy_record(block, (pinpool_device_stream){NULL, 0}));
    CUcontext created = create_context();
    push_context(choices[_i] ? primary : created);
    stop_stream(NULL);
    pop_context();
    OK(pinpool_lazy_free(block, NULL, 0));
    sleep_ms(20);
    ck_assert_uint_eq(stats_of(pool).pending_bytes, MIB);
    resume_stream();
    while (stats_of(pool).pending_bytes > 0)
        sleep_ms(1);
    OK(pinpool_trim(pool, 0));
    destroy_context(created);
}

TEST(the_replacement_for_cudafreehost_waits_for_the_threads_own_context)
{
    pinpool_pool *pool;
    OK(pinpool_default(on_source(NULL), &pool));
    void *block = must_alloc(pool, MIB);
    CUcontext context = create_context();
    stop_stream(NULL);
    pthread_t resumer = resume_later();
    CUDA(pinpool_free_host(block));
    CUDA(cudaStreamQuery(NULL));
    join_thread(resumer);
    destroy_context(context);
}

static const char *const drivers[] = {"12000", "12020", "12040", "12080"};

SIM_TEST_EACH(an_older_driver_serves_records_and_staging, drivers)
{
    setenv("PINPOOL_SIM_DRIVER", drivers[_i], 1);
    pinpool_pool *pool = new_pool(_i == 0 ? "source=auto" : "source=vmm");
    expect_tracked(pool, new_stream(), true);
    expect_round_trips(pool, new_stream());
}
