/* The report says where the memory is and what keeps it. json.tap checks the syntax. */
#include "report/events.h"
#include "support/child.h"

#include <pinpool/report.h>
#include <stdio.h>
#include <stdlib.h>

static char *json;

static void take_report(pinpool_pool *pool)
{
    OK(pinpool_report(pool, PINPOOL_REPORT_JSON, &json));
    defer(free, json);
}

/* A record is its own row 0. NULL past a table's last row. */
static const char *row_of(const char *name, size_t index)
{
    char quoted[32];
    int length = snprintf(quoted, sizeof quoted, "\n  \"%s\": ", name);
    const char *at = strstr(json, quoted);
    REQUIRE(at != NULL);
    if (at[length] == '{')
        return at + length;
    for (size_t i = 0; i <= index; i++) {
        at = strchr(at + 1, '\n');
        if (strncmp(at, "\n    {", 6) != 0)
            return NULL;
    }
    return at + 5;
}

static void expect_row(const char *name, size_t index, const char *part)
{
    const char *row = row_of(name, index);
    const char *found = row ? strstr(row, part) : NULL;
    if (!found || found > strchr(row, '\n'))
        fail_at(__FILE__, __LINE__, "%s[%zu] lacks %s: %.300s", name, index, part, row ? row : "");
}

static uint64_t sum_of(const char *name, const char *key)
{
    uint64_t sum = 0;
    for (size_t i = 0; row_of(name, i); i++)
        sum += number_after(row_of(name, i), key);
    return sum;
}

static double age_of(const char *name, size_t index)
{
    return strtod(strchr(strstr(row_of(name, index), "oldest_seconds"), ' '), NULL);
}

TEST(a_new_pool_has_nothing_to_show)
{
    take_report(new_pool(NULL));
    ck_assert(!row_of("streams", 0) && !row_of("arenas", 0) && !row_of("size_classes", 0) &&
              !row_of("chunks", 0));
    expect_row("graphs", 0,
               "\"blocks\": 0, \"live_bytes\": 0, \"held_bytes\": 0, \"oldest_seconds\": null");
    expect_row("failures", 0, "\"oldest_seconds\": null");
}

static void *allocate_100_bytes(void *pool)
{
    return must_alloc(pool, 100);
}

static const char *const sources[] = {"arenas=2,reserve=4M", "arenas=2,reserve=4M,source=vmm"};

TEST_EACH(blocks_are_counted_by_arena_class_and_chunk, sources)
{
    pinpool_pool *pool = new_pool(sources[_i]);
    new_block(pool, 100);
    new_block(pool, 120);
    new_block(pool, 5000);
    new_block(pool, MIB + 1);
    void *other = join_thread(start_thread(allocate_100_bytes, pool));
    take_report(pool);
    OK(pinpool_free(other));
    expect_row("arenas", 0,
               "\"id\": 0, \"slabs\": 2, \"pinned_bytes\": 73728, \"cached_bytes\": 65280, "
               "\"blocks\": 3, \"live_bytes\": 5220,");
    expect_row("arenas", 1, "\"id\": 1, \"slabs\": 1, \"pinned_bytes\": 8192,");
    expect_row("size_classes", 0,
               "\"block_bytes\": 128, \"slabs\": 2, \"pinned_bytes\": 16384, "
               "\"cached_bytes\": 16000, \"blocks\": 3, \"live_bytes\": 320,");
    expect_row("size_classes", 1, "\"block_bytes\": 8192, \"slabs\": 1,");
    expect_row("size_classes", 2,
               "\"block_bytes\": null, \"slabs\": 0, \"pinned_bytes\": 1052672, "
               "\"cached_bytes\": 0, \"blocks\": 1, \"live_bytes\": 1048577,");
    expect_row("chunks", 0,
               "\"pinned_bytes\": 4194304, \"reserved_bytes\": 4194304, "
               "\"cached_bytes\": 3133056, \"largest_free_bytes\": 3059712, \"blocks\": 5,");
    expect_row("stats", 0, "\"cached_bytes\": 3133056, \"largest_free_bytes\": 3059712,");
    ck_assert(!row_of("arenas", 2) && !row_of("size_classes", 3) && !row_of("chunks", 1));
}

static void hold_until(void *released)
{
    while (!*(atomic_bool *)released)
        sleep_ms(1);
}

TEST(each_stream_shows_what_it_holds_and_the_oldest_comes_first)
{
    static atomic_bool released;
    pinpool_pool *pool = new_pool("reserve=4M");
    cudaStream_t younger = new_stream();
    cudaStream_t finished = new_stream();
    free_one_on(pool, 999, finished);
    CUDA(cudaStreamSynchronize(finished));
    cudaStream_t older = new_stopped_stream();
    void *shared = must_alloc(pool, 3000);
    free_one_on(pool, MIB, older);
    sleep_ms(300);
    OK(pinpool_record(new_block(pool, 70), older));
    OK(pinpool_record(shared, older));
    CUDA(cudaLaunchHostFunc(younger, hold_until, &released));
    OK(pinpool_record(shared, younger));
    OK(pinpool_free_async(shared, younger));
    take_report(pool);
    released = true;
    resume_and_finish(older);
    CUDA(cudaStreamSynchronize(younger));
    char name[64];
    unsigned long long id;
    CUDA(cudaStreamGetId(older, &id));
    (void)snprintf(name, sizeof name, "{\"id\": %llu, \"handle\": \"%p\",", id, (void *)older);
    expect_row("streams", 0, name);
    expect_row("streams", 0, "\"blocks\": 3, \"live_bytes\": 70, \"pending_bytes\": 1051576,");
    expect_row("streams", 1, "\"blocks\": 1, \"live_bytes\": 0, \"pending_bytes\": 3000,");
    ck_assert(!row_of("streams", 2) && age_of("streams", 0) < 30);
    ck_assert(age_of("streams", 0) - age_of("streams", 1) > 0.25);
    take_report(pool);
    ck_assert(!row_of("streams", 0));
}

TEST(a_block_in_two_graphs_counts_once)
{
    pinpool_pool *pool = new_pool(NULL);
    void *device = new_device_memory(KIB);
    cudaStream_t stream = new_stream();
    void *live = new_block(pool, 200);
    void *freed = must_alloc(pool, KIB);
    cudaGraph_t graphs[2];
    for (size_t i = 0; i < ARRAY_LENGTH(graphs); i++) {
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        CUDA(cudaMemcpyAsync(device, freed, KIB, cudaMemcpyHostToDevice, stream));
        OK(pinpool_record(freed, stream));
        OK(pinpool_record(live, stream));
        take_report(pool); /* and the capture survives */
        graphs[i] = end_capture(stream);
        sleep_ms(i == 0 ? 200 : 0);
    }
    OK(pinpool_free(freed));
    take_report(pool);
    CUDA(cudaGraphDestroy(graphs[0]));
    CUDA(cudaGraphDestroy(graphs[1]));
    expect_row("graphs", 0, "\"blocks\": 2, \"live_bytes\": 200, \"held_bytes\": 1024,");
    expect_row("failures", 0, "\"blocks\": 0,");
    ck_assert(age_of("graphs", 0) > 0.15 && age_of("graphs", 0) < 30);
}

SIM_TEST(failures_show_what_they_hold_since_the_first)
{
    pinpool_pool *pool = new_pool(NULL);
    cudaStream_t stream = new_stream();
    for (int i = 0; i < 2; i++) {
        sleep_ms(200L * i);
        sim->fail_call("cuEventRecord", 1, cudaErrorUnknown);
        EXPECT(PINPOOL_ERR_CUDA, pinpool_free_async(must_alloc(pool, MIB), stream));
    }
    take_report(pool);
    expect_row("failures", 0, "\"blocks\": 2, \"live_bytes\": 0, \"held_bytes\": 2097152,");
    expect_row("graphs", 0, "\"blocks\": 0,");
    ck_assert(age_of("failures", 0) > 0.15 && age_of("failures", 0) < 30);
}

TEST(many_chunks_are_all_listed)
{
    pinpool_pool *pool = new_pool("source=pageable");
    for (size_t i = 1; i <= 100; i++)
        OK(pinpool_reserve(pool, i * 8 * KIB));
    take_report(pool);
    ck_assert(row_of("chunks", 99) && !row_of("chunks", 100));
    ck_assert_uint_eq(sum_of("chunks", "pinned_bytes"), 800 * KIB);
}

/* On a GPU, streams share hardware queues, so one that is stopped may hold others. */
SIM_TEST(many_streams_are_all_listed)
{
    static atomic_bool released;
    pinpool_pool *pool = new_pool(NULL);
    for (size_t i = 1; i <= 40; i++) {
        cudaStream_t stream = new_stream();
        CUDA(cudaLaunchHostFunc(stream, hold_until, &released));
        free_one_on(pool, i, stream);
    }
    take_report(pool);
    released = true;
    ck_assert_uint_eq(sum_of("streams", "pending_bytes"), 40 * 41 / 2);
}

static void expect_forked(void *pool)
{
    EXPECT(PINPOOL_ERR_FORKED, pinpool_report(pool, PINPOOL_REPORT_TEXT, &json));
}

TEST(a_mistake_gives_a_status_and_no_text)
{
    pinpool_pool *pool = new_pool("source=pageable");
    char *text = (char[]){""};
    EXPECT(PINPOOL_ERR_INVALID, pinpool_report(pool, (pinpool_report_format)2, &text));
    EXPECT_MESSAGE("PINPOOL_REPORT_JSON");
    ck_assert_ptr_null(text);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_report(NULL, PINPOOL_REPORT_TEXT, &text));
    EXPECT(PINPOOL_ERR_INVALID, pinpool_report(pool, PINPOOL_REPORT_TEXT, NULL));
    run_in_child(expect_forked, pool);
}

static _Atomic int workers_left;

static void *work(void *pool)
{
    uint64_t seed = (uintptr_t)&pool;
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (int i = 1; i <= (sim ? 3000 : 600); i++) {
        void *block;
        size_t size = 1 + random_below(&seed, i % 4 ? 20 * KIB : 3 * MIB);
        OK(pinpool_alloc_ex(pool, size, 0, PINPOOL_WAIT_FOREVER, &block));
        OK(i % 3 ? pinpool_free_async(block, stream) : pinpool_free(block));
        if (i % 300 == 0)
            OK(pinpool_trim(pool, 0));
    }
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaStreamDestroy(stream));
    workers_left--;
    return NULL;
}

static const char *const busy_pools[] = {"max_pinned=8M", "max_pinned=8M,source=vmm,decay=0"};

TEST_EACH(reports_and_the_trace_run_beside_other_calls, busy_pools)
{
    pinpool_pool *pool = traced_pool(busy_pools[_i]);
    pthread_t threads[3];
    workers_left = ARRAY_LENGTH(threads);
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        threads[i] = start_thread(work, pool);
    while (workers_left > 0) {
        OK(pinpool_report(pool, PINPOOL_REPORT_JSON, &json));
        REQUIRE(sum_of("chunks", "pinned_bytes") <= 8 * MIB);
        free(json);
    }
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        join_thread(threads[i]);
    take_report(pool);
    OK(pinpool_destroy(pool));
    ck_assert_uint_eq(sum_of("chunks", "blocks"), 0);
    ck_assert_uint_le(events_named("pinned_bytes").peak, 8 * MIB);
    ck_assert_uint_eq(events_named("pinned_bytes").last, 0);
}
