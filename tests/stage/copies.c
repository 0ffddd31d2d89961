/* Uploads and downloads. */
#include "stage/support.h"
#include "support/child.h"

#include <dirent.h>
#include <stdio.h>

/* It stages from 4 MiB on, which keeps these tests small. */
static pinpool_pool *new_staging_pool(const char *options)
{
    char text[128];
    (void)snprintf(text, sizeof text, "min_staged=4M,%s", options ? options : "");
    return new_pool(text);
}

static const size_t sizes[] = {1, 4097, 4 * MIB - 1, 4 * MIB, 9 * MIB + 13, 70 * MIB + 5};

static void expect_round_trip(pinpool_pool *pool, size_t size, size_t skew, cudaStream_t stream)
{
    char *device = new_device_memory(size + 64);
    char *source = new_bytes(size + 64, size + skew);
    char *target = new_bytes(size + 64, 0);
    char guards[] = {target[skew], target[skew + size + 1]};
    CUDA(cudaMemsetAsync(device, 9, size + 64, stream));
    OK(pinpool_upload(pool, device + 1 + skew / 2, source + skew, size, stream));
    ck_assert(device_has(device + 1 + skew / 2, source + skew, size, stream));
    ck_assert(device_bytes_are(device, 1 + skew / 2, 9) &&
              device_bytes_are(device + 1 + skew / 2 + size, 8, 9));
    OK(pinpool_download(pool, target + skew + 1, device + 1 + skew / 2, size, stream));
    ck_assert(memcmp(target + skew + 1, source + skew, size) == 0);
    ck_assert(target[skew] == guards[0] && target[skew + size + 1] == guards[1]);
}

TEST_EACH(any_size_and_alignment_makes_the_round_trip, sizes)
{
    pinpool_pool *pool = new_staging_pool("stage_threads=4");
    expect_round_trip(pool, sizes[_i], 0, new_stream());
    expect_round_trip(pool, sizes[_i], 37, NULL);
    pinpool_stats stats = stats_of(pool);
    ck_assert_int_eq(stats.pin_calls > 0, sizes[_i] >= 4 * MIB);
    ck_assert(stats.peak_pinned_bytes <= 32 * MIB && stats.live_bytes == 0);
}

static const struct {
    const char *options;
    size_t size;
    size_t pinned;
} rings[] = {{"stage_threads=8", 70 * MIB, 32 * MIB},
             {"stage_threads=8", 15 * MIB, 16 * MIB},
             {"stage_threads=4,source=shared", 70 * MIB, 16 * MIB},
             {"stage_threads=2,stage_slice=8M", 70 * MIB, 32 * MIB}};

TEST_EACH(a_ring_pins_its_own_size, rings)
{
    pinpool_pool *pool = new_pool(rings[_i].options);
    expect_round_trip(pool, rings[_i].size, 0, new_stream());
    ck_assert_uint_eq(stats_of(pool).peak_pinned_bytes, rings[_i].pinned);
}

static const char *const tight[] = {
    "max_pinned=4M",          "max_pinned=4M,reserve=4M,stage_threads=32",
    "max_pinned=100K",        "max_pinned=5M,stage_slice=1M",
    "stage_threads=1",        "source=vmm,max_pinned=3M",
    "source=register",        "source=pageable",
    "debug=on,max_pinned=8M",
};

TEST_EACH(any_budget_of_two_slices_and_any_source_will_do, tight)
{
    pinpool_pool *pool = new_staging_pool(tight[_i]);
    cudaStream_t stream = new_stream();
    for (size_t skew = 0; skew < 2; skew++)
        expect_round_trip(pool, 11 * MIB + 1, skew, stream);
}

TEST(a_full_pool_gives_its_own_status)
{
    pinpool_pool *pool = new_staging_pool("max_pinned=4M");
    new_block(pool, 4 * MIB);
    EXPECT(PINPOOL_ERR_BUDGET,
           pinpool_upload(pool, new_device_memory(8 * MIB), new_bytes(8 * MIB, 1), 8 * MIB, NULL));
    EXPECT_MESSAGE("max_pinned");
}

TEST(by_default_only_a_large_copy_needs_the_budget)
{
    pinpool_pool *pool = new_pool("max_pinned=2M");
    new_block(pool, 2 * MIB);
    expect_round_trip(pool, 12 * MIB - 1, 0, NULL);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_upload(pool, new_device_memory(12 * MIB),
                                              new_bytes(12 * MIB, 1), 12 * MIB, NULL));
}

static const struct {
    size_t size;
    bool pinned;
} sources[] = {{KIB, false},     {KIB, true},     {64 * KIB + 1, false}, {3 * MIB, false},
               {8 * MIB, false}, {8 * MIB, true}, {60 * MIB, false}};

/* The fill comes first on the stream, and must not land on the bytes; nor may the scribble. */
TEST_EACH(an_upload_follows_earlier_work_and_frees_its_source, sources)
{
    size_t size = sources[_i].size;
    pinpool_pool *pool = new_staging_pool("stage_threads=4");
    void *device = new_device_memory(size);
    void *source = sources[_i].pinned ? new_block(new_pool(NULL), size) : new_bytes(size, 1);
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemsetAsync(device, 1, size, stream));
    pthread_t resumer = resume_later();
    OK(pinpool_upload(pool, device, memset(source, 2, size), size, stream));
    memset(source, 3, size);
    ck_assert(device_has(device, memset(new_bytes(size, 1), 2, size), size, stream));
    join_thread(resumer);
    ck_assert(!sources[_i].pinned || stats_of(pool).pin_calls == 0);
}

TEST_EACH(a_download_follows_earlier_work_and_is_complete, sources)
{
    size_t size = sources[_i].size;
    void *device = new_device_memory(size);
    void *target = sources[_i].pinned ? new_block(new_pool(NULL), size) : new_bytes(size, 1);
    pinpool_pool *pool = new_staging_pool("stage_threads=4");
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemsetAsync(device, 5, size, stream));
    pthread_t resumer = resume_later();
    OK(pinpool_download(pool, target, device, size, stream));
    ck_assert(all_bytes_are(target, size, 5));
    join_thread(resumer);
}

/* Only CUDA's batch call can be told to read a source at once, and it refuses the legacy stream. */
static const struct {
    size_t size;
    bool is_legacy;
} tiny[] = {{3001, false}, {64 * KIB, false}, {3001, true}};

TEST_EACH(tiny_uploads_neither_wait_nor_need_the_budget, tiny)
{
    enum { COUNT = 10 };
    size_t size = tiny[_i].size;
    char *source = new_bytes(size, 1);
    pinpool_pool *pool = new_staging_pool("max_pinned=2M");
    char *device = new_device_memory(COUNT * size);
    new_block(pool, 2 * MIB);
    cudaStream_t stream = tiny[_i].is_legacy ? NULL : new_stream();
    stop_stream(stream);
    for (size_t i = 0; i < COUNT; i++)
        OK(pinpool_upload(pool, device + i * size, memset(source, (int)i, size), size, stream));
    resume_and_finish(stream);
    for (size_t i = 0; i < COUNT; i++)
        ck_assert(device_bytes_are(device + i * size, size, (int)i));
}

static const char *const drivers[] = {"12040", "12080"};

TEST_EACH(many_tiny_uploads_behind_a_stopped_stream_all_arrive, drivers)
{
    setenv("PINPOOL_SIM_DRIVER", drivers[_i], 1);
    enum { COUNT = 200 };
    static char source[64 * KIB];
    pinpool_pool *pool = new_staging_pool(NULL);
    char *device = new_device_memory(COUNT * sizeof source);
    cudaStream_t stream = new_stopped_stream();
    pthread_t resumer = resume_later();
    for (size_t i = 0; i < COUNT; i++)
        OK(pinpool_upload(pool, device + i * sizeof source, memset(source, (int)i, sizeof source),
                          sizeof source, stream));
    join_thread(resumer);
    CUDA(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < COUNT; i++)
        ck_assert(device_bytes_are(device + i * sizeof source, sizeof source, (int)i));
}

static void *visit_the_memorys_device(void *memory)
{
    int device;
    OK(pinpool_push_device_of(memory));
    OK(pinpool_push_device_of(&device));
    CUDA(cudaGetDevice(&device));
    REQUIRE(device == 1);
    OK(pinpool_pop_device());
    OK(pinpool_pop_device());
    CUDA(cudaGetDevice(&device));
    REQUIRE(device == 0);
    return NULL;
}

SIM_TEST(a_thread_can_visit_the_gpu_that_holds_some_memory)
{
    EXPECT(PINPOOL_ERR_INVALID, pinpool_push_device_of(&sources));
    CUDA(cudaSetDevice(1));
    void *memory = new_device_memory(KIB);
    join_thread(start_thread(visit_the_memorys_device, memory));
    ck_assert(!sim->has_context(0));
    CUDA(cudaSetDevice(0));
    visit_the_memorys_device(memory);
}

TEST(an_upload_on_a_stopped_stream_delays_no_other)
{
    pinpool_pool *pool = new_staging_pool("reserve=64M,stage_threads=4");
    char *device = new_device_memory(16 * MIB);
    char *source = new_bytes(16 * MIB, 1);
    cudaStream_t other = new_stream();
    OK(pinpool_upload(pool, device, source, 8 * MIB, other));
    cudaStream_t stopped = new_stopped_stream();
    OK(pinpool_upload(pool, device, source, 8 * MIB, stopped));
    OK(pinpool_upload(pool, device + 8 * MIB, source + 8 * MIB, 8 * MIB, other));
    CUDA(cudaStreamSynchronize(other));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 8 * MIB);
    resume_stream();
    ck_assert(device_has(device, source, 16 * MIB, stopped));
}

TEST(uploads_on_a_stream_that_is_behind_keep_a_fixed_footprint)
{
    pinpool_pool *pool = new_staging_pool("source=vmm,stage_threads=4");
    void *device = new_device_memory(8 * MIB);
    char *source = new_bytes(8 * MIB, 1);
    cudaStream_t stream = new_stopped_stream();
    pthread_t resumer = resume_later();
    for (int i = 0; i < 20; i++)
        OK(pinpool_upload(pool, device, source, 8 * MIB, stream));
    join_thread(resumer);
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 10 * MIB);
}

TEST(memory_that_is_only_partly_pinned_is_staged_after_earlier_work)
{
    pinpool_pool *pool = new_staging_pool(NULL);
    char *device = new_device_memory(3 * MIB);
    char *source = memset(new_bytes(3 * MIB, 1), 1, 3 * MIB);
    source += padding_to(source, 64 * KIB);
    CUDA(cudaHostRegister(source, MIB, cudaHostRegisterDefault));
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemsetAsync(device + 2 * MIB, 7, MIB, stream));
    CUDA(cudaMemcpyAsync(source, device + 2 * MIB, MIB, cudaMemcpyDeviceToHost, stream));
    pthread_t resumer = resume_later();
    OK(pinpool_upload(pool, device, source, 2 * MIB, stream));
    join_thread(resumer);
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaHostUnregister(source));
    ck_assert(device_bytes_are(device, MIB, 7) && device_bytes_are(device + MIB, MIB, 1));
}

TEST(a_stuck_upload_leaves_a_small_budget_to_others)
{
    pinpool_pool *pool = new_staging_pool("max_pinned=8M,reserve=8M,stage_threads=4");
    char *device = new_device_memory(16 * MIB);
    char *source = new_bytes(16 * MIB, 1);
    cudaStream_t other = new_stream();
    OK(pinpool_upload(pool, device, source, 4 * MIB, new_stopped_stream()));
    OK(pinpool_upload(pool, device + 4 * MIB, source, 12 * MIB, other));
    CUDA(cudaStreamSynchronize(other));
    resume_stream();
    ck_assert(device_has(device + 4 * MIB, source, 12 * MIB, other));
}

TEST(slices_shrink_to_the_room_that_live_blocks_leave)
{
    pinpool_pool *pool = new_staging_pool("max_pinned=8M,reserve=8M");
    new_block(pool, 8 * MIB - 100 * KIB);
    expect_round_trip(pool, 5 * MIB, 0, NULL);
}

/* A real GPU's allocations may lie end to end. */
SIM_TEST(an_overrun_of_the_devices_memory_writes_nothing)
{
    pinpool_pool *pool = new_staging_pool(NULL);
    void *device = new_device_memory(6 * MIB);
    CUDA(cudaMemset(device, 9, 6 * MIB));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, device, new_bytes(7 * MIB, 1), 7 * MIB, NULL));
    ck_assert(device_bytes_are(device, 6 * MIB, 9));
}

TEST_EACH(a_capturing_stream_is_refused_and_other_captures_are_spared, sizes)
{
    size_t size = sizes[_i];
    pinpool_pool *pool = new_staging_pool(NULL);
    void *device = new_device_memory(size);
    char *host = new_bytes(size, 1);
    cudaStream_t other = new_stream();
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_upload(pool, device, host, size, stream));
    EXPECT_MESSAGE("capturing");
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_download(pool, host, device, size, stream));
    OK(pinpool_upload(pool, device, host, size, other));
    OK(pinpool_download(pool, host, device, size, other));
    CUDA(cudaGraphDestroy(end_capture(stream)));
}

struct loader {
    pinpool_pool *pool;
    char *device;
    char *source;
    char *target;
};

/* With no context of its own at first, and then on its own stream. */
static void *load(void *argument)
{
    const struct loader *loader = argument;
    for (size_t round = 0; round < 6; round++) {
        size_t size = 4 * MIB + round * 300001;
        OK((round ? pinpool_upload_per_thread : pinpool_upload)(
            loader->pool, loader->device, loader->source + round, size, NULL));
        OK((round ? pinpool_download_per_thread : pinpool_download)(loader->pool, loader->target,
                                                                    loader->device, size, NULL));
        REQUIRE(memcmp(loader->target, loader->source + round, size) == 0);
    }
    return NULL;
}

static int threads_now(void)
{
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    REQUIRE(tasks != NULL);
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300];
        char name[32] = "";
        (void)snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        count += file && fgets(name, sizeof name, file) && strcmp(name, "pinpool-copy\n") == 0;
        if (file)
            (void)fclose(file);
    }
    closedir(tasks);
    return count;
}

TEST(threads_share_one_thread_pool_which_ends_with_its_pool)
{
    pinpool_pool *pool;
    OK(pinpool_default("min_staged=4M,stage_threads=3,max_pinned=16M", &pool));
    struct loader loaders[4];
    pthread_t threads[ARRAY_LENGTH(loaders)];
    for (size_t i = 0; i < ARRAY_LENGTH(loaders); i++)
        loaders[i] = (struct loader){pool, new_device_memory(6 * MIB), new_bytes(6 * MIB, i),
                                     new_bytes(6 * MIB, 0)};
    ck_assert_int_eq(threads_now(), 0);
    for (size_t i = 0; i < ARRAY_LENGTH(loaders); i++)
        threads[i] = start_thread(load, &loaders[i]);
    for (size_t i = 0; i < ARRAY_LENGTH(loaders); i++)
        join_thread(threads[i]);
    ck_assert_int_eq(threads_now(), 2);
    OK(pinpool_shutdown());
    for (int waited = 0; threads_now() > 0; waited++, sleep_ms(1))
        REQUIRE(waited < 5000);
}

SIM_TEST(each_device_has_its_own_events)
{
    pinpool_pool *pool = new_staging_pool("stage_threads=2");
    CUDA(cudaSetDevice(1));
    cudaStream_t second = new_stream();
    expect_round_trip(pool, 5 * MIB, 0, second);
    ck_assert(!sim->has_context(0));
    CUDA(cudaSetDevice(0));
    expect_round_trip(pool, 5 * MIB, 1, new_stream());
    expect_round_trip(pool, 5 * MIB, 2, second);
    ck_assert_uint_eq(sim->streams(), 2);
}

SIM_TEST(events_do_not_outlive_their_context)
{
    pinpool_pool *pool = new_staging_pool("source=vmm");
    char *source = new_bytes(5 * MIB, 1);
    for (int i = 0; i < 2; i++) {
        void *device;
        CUDA(cudaMalloc(&device, 5 * MIB));
        OK(pinpool_upload(pool, device, source, 5 * MIB, NULL));
        ck_assert(device_has(device, source, 5 * MIB, NULL));
        CUDA(cudaDeviceReset());
    }
}

static void upload_in_child(void *pool)
{
    EXPECT(PINPOOL_ERR_FORKED, pinpool_upload(pool, pool, pool, 1, NULL));
}

TEST(bad_arguments_are_refused)
{
    pinpool_pool *pool = new_staging_pool(NULL);
    char *device = new_device_memory(8 * MIB);
    char *host = new_bytes(8 * MIB, 1);
    OK(pinpool_upload(pool, NULL, NULL, 0, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(NULL, device, host, 1, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, NULL, host, 1, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_download(pool, NULL, device, 1, NULL));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, device, host, SIZE_MAX, NULL));
    for (size_t size = 8; size <= 8 * MIB; size *= MIB) {
        EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, host, device, size, NULL));
        EXPECT_MESSAGE("device memory");
        EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, host, host, size, NULL));
        EXPECT(PINPOOL_ERR_INVALID, pinpool_download(pool, device, host, size, NULL));
    }
    cudaStream_t stream = new_stream();
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, host + 8, host, 8, stream));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_upload(pool, device + 8 * MIB - 4, host, 8, stream));
    CUDA(cudaGetLastError());
    expect_round_trip(pool, 5 * MIB, 0, NULL);
    run_in_child(upload_in_child, pool);
}
