/* The default budget, which live demand may exceed while the host has room. */
#include "pool/pool.h"
#include "support/fixtures.h"
#include "support/mock_tree.h"

#include <fcntl.h>
#include <pinpool/channel.h>
#include <pinpool/lazy.h>
#include <pinpool/stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHARE (8 * MIB)

static const char *const sources[] = {"source=hostalloc", "source=shared", "source=vmm,decay=off"};
static struct host_facts host;
static char meminfo[256];

/* Beside the margin. The new file takes the old one's place at once. */
static void set_spare(size_t bytes)
{
    char draft[300];
    (void)snprintf(draft, sizeof draft, "%s.new", meminfo);
    FILE *file = fopen(draft, "w");
    ck_assert_ptr_nonnull(file);
    (void)fprintf(file, "MemFree: 1 kB\nMemAvailable:  %zu kB\n", (host.margin + bytes) / KIB);
    ck_assert(fclose(file) == 0 && rename(draft, meminfo) == 0);
}

static pinpool_pool *make_pool(const char *options)
{
    struct settings settings = pp_settings_default(&host);
    settings.max_pinned = SHARE;
    OK(pp_settings_apply(&settings, options, "options", &host));
    pinpool_pool *pool;
    OK(pp_pool_create(&settings, &host, &pool));
    return pool;
}

static void destroy(void *pool)
{
    OK(pp_pool_destroy(pool));
}

static pinpool_pool *pool_with_spare(const char *options, size_t spare)
{
    host = pp_host_facts(new_mock_tree((const char *[]){"proc/meminfo", "", NULL}));
    (void)snprintf(meminfo, sizeof meminfo, "%s/proc/meminfo", host.root);
    set_spare(spare);
    pinpool_pool *pool = make_pool(options);
    defer(destroy, pool);
    return pool;
}

static bool falls_to(pinpool_pool *pool, size_t pinned)
{
    for (int i = 0; i < 2000 && pool->backing.pinned_bytes > pinned; i++)
        sleep_ms(10);
    return pool->backing.pinned_bytes <= pinned;
}

TEST_EACH(live_demand_is_served_past_the_share_and_released_when_idle, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], GIB);
    static const int64_t timeouts[] = {PINPOOL_WAIT_DEFAULT, 0, 5000, PINPOOL_WAIT_FOREVER};
    static const size_t sizes[] = {5 * MIB, 20 * MIB + 1, 100, 7 * MIB};
    void *blocks[16];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
        OK(pinpool_alloc_ex(pool, sizes[i % 4], 0, timeouts[i / 4], &blocks[i]));
        memset(blocks[i], (int)i, sizes[i % 4]);
    }
    ck_assert_uint_eq(stats_of(pool).max_pinned_bytes, SHARE);
    ck_assert_uint_eq(stats_of(pool).total_waits, 0);
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
        ck_assert(all_bytes_are(blocks[i], sizes[i % 4], (int)i));
        OK(pinpool_free(blocks[i]));
    }
    ck_assert(falls_to(pool, SHARE));
}

TEST_EACH(a_full_host_refuses_with_the_figures_and_the_pool_goes_on, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], 0);
    void *block;
    new_block(pool, SHARE); /* which needs no leave */
    set_spare(10 * MIB);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 11 * MIB, &block));
    EXPECT_MESSAGE("available, and must keep a margin of");
    new_block(pool, 9 * MIB);
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, SHARE + 10 * MIB);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, host.memory + 1, &block));
    EXPECT_MESSAGE("the host's RAM");
}

TEST(a_max_pinned_that_is_set_is_a_hard_limit)
{
    pinpool_pool *pool = pool_with_spare("max_pinned=8M", GIB);
    void *block;
    new_block(pool, SHARE);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, MIB, &block));
}

TEST_EACH(pending_blocks_are_awaited_at_the_share, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], GIB);
    cudaStream_t stream = new_stopped_stream();
    void *block;
    free_one_on(pool, SHARE, stream);
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_alloc_ex(pool, SHARE, 0, 0, &block));
    struct allocation request = {pool, SHARE, .timeout_ms = PINPOOL_WAIT_DEFAULT};
    start_waiting_request(&request);
    resume_and_finish(stream);
    expect_served(&request);
    ck_assert_uint_eq(stats_of(pool).peak_pinned_bytes, SHARE);
}

/* Unpinning them would not bring the pool back under its share. */
TEST_EACH(past_the_share_no_request_waits_for_blocks_that_are_too_small, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], GIB);
    void *blocks[3], *larger[2];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
        blocks[i] = must_alloc(pool, 66 * MIB);
        new_block(pool, 66 * MIB);
    }
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_free_async(blocks[0], stream));
    OK(pinpool_free_async(blocks[1], stream));
    OK(pinpool_free(blocks[2]));
    OK(pinpool_alloc(pool, 100 * MIB, &larger[0]));
    OK(pinpool_alloc_ex(pool, 100 * MIB, 0, 0, &larger[1]));
    resume_and_finish(stream);
    OK(pinpool_free(larger[0]));
    OK(pinpool_free(larger[1]));
}

TEST(a_childs_block_is_released_when_the_child_has_gone)
{
    pinpool_pool *pool = pool_with_spare("source=shared", GIB);
    void *block;
    int end[2];
    OK(pinpool_lazy_alloc(pool, 2 * SHARE, &block));
    ck_assert_int_eq(pipe(end), 0);
    pid_t child = fork();
    if (child == 0)
        _exit(read(end[0], &block, 1) != 1);
    OK(pinpool_lazy_free(block, NULL, 0));
    ck_assert(write(end[1], "", 1) == 1 && waitpid(child, NULL, 0) == child);
    ck_assert(falls_to(pool, SHARE));
}

TEST(producers_leave_the_consumer_room_on_a_full_host)
{
    pinpool_pool *pool = pool_with_spare("source=shared", 0);
    pinpool_channel *channel;
    pinpool_producer *producer;
    OK(pinpool_channel_create_elastic(pool, 0, &channel));
    OK(pinpool_producer_connect(pinpool_channel_address(channel), &producer));
    void *block;
    for (int i = 0; i < 12; i++)
        OK(pinpool_producer_alloc(producer, MIB, PINPOOL_WAIT_DEFAULT, &block));
    ck_assert_uint_le(stats_of(pool).pinned_bytes, SHARE / 2);
    pinpool_producer_close(producer);
    OK(pinpool_channel_destroy(channel));
}

TEST_EACH(on_a_full_host_a_timeout_waits_for_frees_or_for_room, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], 0);
    void *live = must_alloc(pool, SHARE), *block;
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_alloc_ex(pool, 4 * MIB, 0, 30, &block));
    EXPECT_MESSAGE("margin");
    struct allocation request = {pool, SHARE, .timeout_ms = PINPOOL_WAIT_FOREVER};
    start_waiting_request(&request);
    OK(pinpool_free(live));
    OK(finish_request(&request));
    struct allocation next = {pool, SHARE, .timeout_ms = PINPOOL_WAIT_FOREVER};
    start_waiting_request(&next);
    set_spare(GIB);
    expect_served(&next);
    OK(pinpool_free(request.ptr));
}

TEST_EACH(batches_reserves_channels_and_transfers_go_past_it_too, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], GIB);
    void *blocks[3];
    OK(pinpool_lazy_alloc_batch(pool, (const size_t[]){SHARE, SHARE, SHARE}, 3, blocks));
    pinpool_channel *channel;
    OK(pinpool_channel_create(pool, 2 * SHARE, &channel));
    void *device = new_device_memory(32 * MIB), *source = malloc(32 * MIB);
    OK(pinpool_upload(pool, device, memset(source, 9, 32 * MIB), 32 * MIB, NULL));
    free(source);
    ck_assert(device_bytes_are(device, 32 * MIB, 9));
    OK(pinpool_reserve(pool, 2 * SHARE));
    OK(pinpool_channel_destroy(channel));
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        OK(pinpool_lazy_free(blocks[i], NULL, 0));
    ck_assert(falls_to(pool, 2 * SHARE));
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 2 * SHARE);
}

TEST_EACH(pages_that_are_resident_need_no_room, sources)
{
    pinpool_pool *pool = pool_with_spare(sources[_i], 0);
    size_t size = 4 * SHARE - 5000;
    char *table = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_register(pool, table, size, 0));
    OK(pinpool_register(pool, memset(table, 1, size), size, 0));
    OK(pinpool_unregister(table));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
}

TEST(a_registration_is_charged_the_kernels_own_pages)
{
    host = pp_host_facts("");
    host.page_size = 64 * KIB;
    pinpool_pool *pool = make_pool(NULL);
    defer(destroy, pool);
    char *memory = aligned_alloc(64 * KIB, 128 * KIB);
    OK(pinpool_register(pool, memory + 64 * KIB - 1, 2, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 128 * KIB);
    OK(pinpool_unregister(memory + 64 * KIB - 1));
    free(memory);
}

TEST(an_overdraft_that_comes_back_lingers_longer)
{
    pinpool_pool *pool = pool_with_spare("source=hostalloc", GIB);
    OK(pinpool_free(must_alloc(pool, 2 * SHARE)));
    ck_assert(falls_to(pool, SHARE));
    new_block(pool, 2 * SHARE);
    lock_acquire(&pool->budget.overdraft.lock);
    int64_t linger = pool->budget.overdraft.linger;
    lock_release(&pool->budget.overdraft.lock);
    ck_assert_int_eq(linger, 4 * SECOND);
}

TEST(it_is_not_unpinned_beside_a_busy_gpu_unless_the_host_is_short)
{
    pinpool_pool *pool = pool_with_spare("source=hostalloc", 0);
    set_spare(2 * host.margin + GIB);
    void *small = must_alloc(pool, MIB), *large = must_alloc(pool, 2 * SHARE);
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_free_async(small, stream));
    OK(pinpool_free(large));
    sleep_ms(2000);
    size_t in_heap = pp_heap_usage(pool->backing.heap).total_bytes;
    set_spare(0);
    for (int i = 0; i < 2000 && pp_heap_usage(pool->backing.heap).total_bytes > SHARE; i++)
        sleep_ms(10);
    size_t then = pp_heap_usage(pool->backing.heap).total_bytes;
    resume_and_finish(stream);
    ck_assert(in_heap > 2 * SHARE && then <= SHARE);
}

TEST(a_process_that_keeps_its_turn_delays_the_others_only_briefly)
{
    pinpool_pool *pool = pool_with_spare("source=hostalloc", GIB);
    int file = open(meminfo, O_RDONLY);
    ck_assert_int_eq(flock(file, LOCK_EX), 0);
    struct allocation request = {pool, 2 * SHARE, .timeout_ms = PINPOOL_WAIT_DEFAULT};
    void *block;
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_alloc_ex(pool, 2 * SHARE, 0, 0, &block));
    start_waiting_request(&request);
    EXPECT(PINPOOL_ERR_BUSY, pp_pool_check_destroyable(pool, 0, 0));
    OK(pinpool_cancel_waits(pool));
    EXPECT(PINPOOL_ERR_CANCELLED, finish_request(&request));
    request.returned = false;
    start_waiting_request(&request);
    expect_served(&request);
    close(file);
}

static const char *const groups[][12] = {
    {"proc/self/cgroup", "0::/job/rank\n", "sys/fs/cgroup/job/memory.max", "9000\n",
     "sys/fs/cgroup/job/memory.current", "8000\n", "sys/fs/cgroup/job/memory.stat",
     "anon 1\nfile 7000\nshmem 5000\nactive_file 300\ninactive_file 20\nslab_reclaimable 1\n",
     "sys/fs/cgroup/job/rank/memory.max", "2000\n", NULL},
    {"proc/self/cgroup", "4:memory:/job\n", "sys/fs/cgroup/memory/job/memory.limit_in_bytes",
     "9223372036854771712\n", "sys/fs/cgroup/memory/job/memory.usage_in_bytes", "8000\n",
     "sys/fs/cgroup/memory/job/memory.stat",
     "active_file 5\nhierarchical_memory_limit 9000\ntotal_inactive_file 321\n", NULL},
};

TEST_EACH(a_cgroups_reclaimable_cache_is_available, groups)
{
    struct available available = pp_available_memory(new_mock_tree(groups[_i]));
    ck_assert(available.is_cgroups);
    ck_assert_uint_eq(available.bytes, 1321);
}

enum { RANKS = 8 };
#define RANKS_BLOCK (256 * MIB)

/* It says when it is ready, and whether it was served. It stays until the last pipe closes. */
static void run_rank(int start, int results, int end)
{
    pinpool_pool *pool = make_pool("source=shared");
    void *block = must_alloc(pool, 1);
    char byte = 0;
    REQUIRE(write(results, &byte, 1) == 1 &&
            read(start, &pool->host.margin, sizeof(size_t)) == sizeof(size_t));
    byte = (char)pinpool_alloc(pool, RANKS_BLOCK, &block);
    REQUIRE(write(results, &byte, 1) == 1 && read(end, &byte, 1) == 0);
    _exit(0);
}

static int ranks_served(void)
{
    int start[2], results[2], end[2];
    ck_assert(pipe(start) == 0 && pipe(results) == 0 && pipe(end) == 0);
    for (int i = 0; i < RANKS; i++) {
        if (fork() == 0) {
            close(end[1]);
            run_rank(start[0], results[1], end[0]);
        }
    }
    close(results[1]);
    char byte;
    size_t margins[RANKS];
    for (int i = 0; i < RANKS; i++)
        ck_assert_int_eq(read(results[0], &byte, 1), 1);
    for (int i = 0; i < RANKS; i++)
        margins[i] = pp_available_memory("").bytes - RANKS_BLOCK * 3 / 2;
    ck_assert_int_eq(write(start[1], margins, sizeof margins), sizeof margins);
    int served = 0;
    for (int i = 0; i < RANKS; i++) {
        ck_assert(read(results[0], &byte, 1) == 1 && (!byte || byte == PINPOOL_ERR_BUDGET));
        served += !byte;
    }
    close(end[1]);
    while (wait(NULL) > 0) {
    }
    return served;
}

/*
 * On the real counters. Other programs move those too, and they leave out each processor's list of
 * free pages, so a few more ranks may be served. With no turns, all of them are.
 */
TEST_WITH(NO_SANITIZER, processes_that_race_for_the_last_memory_are_not_all_served)
{
    host = pp_host_facts("");
    int good_rounds = 0;
    for (int round = 0; round < 10 && good_rounds < 2; round++) {
        int served = ranks_served();
        good_rounds += served >= 1 && served <= RANKS / 2;
    }
    ck_assert_int_eq(good_rounds, 2);
}
