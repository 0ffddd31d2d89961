/* The default pool, destroy and shutdown, and leaving the host program as it was. */
#include "support/fixtures.h"

#include <stdio.h>
#include <stdlib.h>

TEST(the_default_pool_is_shared_by_those_who_agree_on_it)
{
    pinpool_pool *pool;
    pinpool_pool *again;
    OK(pinpool_default("max_pinned=1G", &pool));
    OK(pinpool_default(NULL, &again));
    ck_assert_ptr_eq(again, pool);
    OK(pinpool_default("Max_Pinned: 1024 MiB; source=hostalloc", &again));
    ck_assert_ptr_eq(again, pool);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_default("max_pinned=2G", &again));
    EXPECT_MESSAGE("max_pinned");
    ck_assert_ptr_null(again);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_default("nonsense", &again));
    OK(pinpool_destroy(pool));
    OK(pinpool_default("max_pinned=2G", &pool));
    ck_assert_uint_eq(stats_of(pool).max_pinned_bytes, 2 * GIB);
}

TEST(the_environment_wins_for_the_default_pool_alone)
{
    pinpool_pool *pool;
    setenv("PINPOOL_CONF", "max_pinned=lots", 1);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_default(NULL, &pool));
    EXPECT_MESSAGE("PINPOOL_CONF");
    setenv("PINPOOL_CONF", "max_pinned=8M", 1);
    OK(pinpool_default("max_pinned=1G,reserve=2M,source=pageable", &pool));
    pinpool_stats stats = stats_of(pool);
    ck_assert(stats.max_pinned_bytes == 8 * MIB && stats.reserved_bytes == 2 * MIB);
    ck_assert_uint_eq(stats_of(new_pool("max_pinned=1G")).max_pinned_bytes, GIB);
}

static void *get_default_pool(void *unused)
{
    (void)unused;
    pinpool_pool *pool;
    OK(pinpool_default("source=pageable,reserve=4M", &pool));
    return pool;
}

TEST(racing_threads_get_one_default_pool)
{
    pthread_t threads[8];
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        threads[i] = start_thread(get_default_pool, NULL);
    void *pool = get_default_pool(NULL);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        ck_assert_ptr_eq(join_thread(threads[i]), pool);
}

TEST(destroy_and_shutdown_are_busy_while_anything_is_in_use)
{
    pinpool_pool *pool;
    pinpool_pool *other;
    OK(pinpool_default("source=pageable", &pool));
    void *block = must_alloc(pool, 100);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_destroy(pool));
    EXPECT_MESSAGE("1 live");
    EXPECT(PINPOOL_ERR_BUSY, pinpool_shutdown());
    OK(pinpool_free(block));
    OK(pinpool_create(NULL, &other));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_shutdown());
    OK(pinpool_free(must_alloc(pool, 100)));
    OK(pinpool_destroy(other));
    OK(pinpool_shutdown());
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_free(block));
    new_block(new_pool("source=pageable"), 100);
}

static atomic_bool destroyed;

static void *destroy_pool(void *pool)
{
    OK(pinpool_destroy(pool));
    destroyed = true;
    return NULL;
}

/* Pageable, because an unpin would wait for the stream by itself. */
TEST(destroy_waits_for_pending_blocks)
{
    pinpool_pool *pool;
    OK(pinpool_create("source=pageable", &pool));
    free_one_on(pool, MIB, new_stopped_stream());
    pthread_t thread = start_thread(destroy_pool, pool);
    sleep_ms(100);
    ck_assert(!destroyed);
    resume_stream();
    join_thread(thread);
}

static void cycle_one_block(pinpool_pool *pool)
{
    OK(pinpool_free(must_alloc(pool, 100)));
}

TEST(a_process_can_have_more_pools_than_thread_keys)
{
    for (int i = 0; i < 1100; i++) {
        pinpool_pool *pool = new_pool("source=pageable,max_pinned=8K,arenas=1");
        cycle_one_block(pool);
        REQUIRE(stats_of(pool).total_blocks == 1);
    }
}

static void *use_second_device(void *stream)
{
    pinpool_pool *pool;
    OK(pinpool_create(on_source(NULL), &pool));
    for (int i = 0; i < 100; i++)
        free_one_on(pool, MIB, i % 2 ? stream : NULL);
    OK(pinpool_trim(pool, 0));
    OK(pinpool_destroy(pool));
    return NULL;
}

SIM_TEST(no_context_appears_on_an_unused_device)
{
    CUDA(cudaSetDevice(1));
    join_thread(start_thread(use_second_device, new_stream()));
    ck_assert(!sim->has_context(0));
}

SIM_TEST(pinning_on_a_named_device_leaves_the_thread_as_it_was)
{
    CUDA(cudaSetDevice(0));
    ck_assert_int_eq(cudaSetDevice(99), cudaErrorInvalidDevice);
    pinpool_pool *pool = new_pool("device=1");
    struct cudaPointerAttributes attributes;
    CUDA(cudaPointerGetAttributes(&attributes, free_one_on(pool, MIB, NULL)));
    ck_assert(description_of(pool).device == 1 && (attributes.device == 1 || source_is("vmm")));
    OK(pinpool_trim(pool, 0));
    int device;
    CUDA(cudaGetDevice(&device));
    ck_assert_int_eq(device, 0);
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
    ck_assert_int_eq(mode, cudaStreamCaptureModeGlobal);
    ck_assert_int_eq(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST(a_device_that_does_not_exist_is_refused)
{
    pinpool_pool *pool;
    EXPECT(PINPOOL_ERR_NO_DEVICE, pinpool_create(on_source("device=999"), &pool));
    EXPECT_MESSAGE("device=999");
}

SIM_TEST(creating_a_pool_makes_no_cuda_call)
{
    OK(pinpool_trim(new_pool("source=hostalloc"), 0));
    cycle_one_block(new_pool("source=pageable"));
    ck_assert_uint_eq(cuda_calls(), 0);
}

TEST(without_a_gpu_only_the_pageable_source_works)
{
    hide_gpus();
    void *block;
    pinpool_pool *pool;
    EXPECT(PINPOOL_ERR_NO_DEVICE, source_is("hostalloc")
                                      ? pinpool_alloc(new_pool(NULL), 100, &block)
                                      : pinpool_create(on_source(NULL), &pool));
    EXPECT_MESSAGE("source=pageable");
    pool = new_pool("source=pageable");
    block = free_one_on(pool, MIB, NULL);
    ck_assert_ptr_eq(new_block(pool, MIB), block);
}

static void *fail_on_this_thread(void *unused)
{
    ck_assert_str_eq(pinpool_last_error(), "");
    EXPECT(PINPOOL_ERR_INVALID, pinpool_trim(NULL, 0));
    return unused;
}

TEST(each_thread_has_its_own_last_error)
{
    EXPECT(PINPOOL_ERR_INVALID, pinpool_reserve(NULL, 0));
    join_thread(start_thread(fail_on_this_thread, NULL));
    EXPECT_MESSAGE("pinpool_reserve");
}

TEST(the_version_and_every_status_have_their_text)
{
    char version[32];
    (void)snprintf(version, sizeof version, "%d.%d.%d", PINPOOL_VERSION_MAJOR,
                   PINPOOL_VERSION_MINOR, PINPOOL_VERSION_PATCH);
    ck_assert_str_eq(pinpool_version(), version);
    for (int a = -1; a <= PINPOOL_ERR_IO; a++) {
        for (int b = -1; b < a; b++)
            ck_assert_str_ne(pinpool_status_string((pinpool_status)a),
                             pinpool_status_string((pinpool_status)b));
    }
}
