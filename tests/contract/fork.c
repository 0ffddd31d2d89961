/* A fork may come at any moment. The child can read and free, and harms nothing of the parent's. */
#include "support/child.h"
#include "support/fixtures.h"

#include <stdlib.h>
#include <unistd.h>

static pinpool_pool *pool;
static void *live;
static void *pending;

static void read_and_free(void)
{
    uint64_t calls = cuda_calls();
    REQUIRE(all_bytes_are(live, MIB, 4) && all_bytes_are(pending, MIB, 5));
    OK(pinpool_free(live));
    REQUIRE(cuda_calls() == calls);
}

static void try_the_other_calls(void)
{
    void *block;
    pinpool_block found;
    pinpool_stats stats;
    pinpool_fence fence = {0};
    EXPECT(PINPOOL_ERR_FORKED, pinpool_alloc(pool, 100, &block));
    EXPECT_MESSAGE("fork");
    EXPECT(PINPOOL_ERR_FORKED, pinpool_record(live, NULL));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_free_async(live, NULL));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_wait(live, PINPOOL_WAIT_FOREVER));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_lookup(live, &found, sizeof found));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_fence_query(pool, fence));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_fence_record(pool, NULL, &fence));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_reserve(pool, MIB));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_trim(pool, 0));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_cancel_waits(pool));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_get_stats(pool, &stats, sizeof stats));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_reset_peak(pool));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_destroy(pool));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_shutdown());
}

static void use_own_pools(void *unused)
{
    (void)unused;
    pinpool_pool *own;
    void *block;
    OK(pinpool_default("source=pageable", &own));
    OK(pinpool_free_async(memset(must_alloc(own, MIB), 1, MIB), NULL));
    OK(pinpool_trim(own, 0));
    REQUIRE(stats_of(own).pinned_bytes == 0);
    OK(pinpool_destroy(own));
    OK(pinpool_create(NULL, &own));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_alloc(own, 100, &block));
    EXPECT_MESSAGE("source=pageable");
    OK(pinpool_destroy(own));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_create("source=vmm", &own));
}

static void do_everything(void *unused)
{
    uint64_t calls = cuda_calls();
    try_the_other_calls();
    read_and_free();
    use_own_pools(unused);
    REQUIRE(cuda_calls() == calls);
}

/* A sanitizer's malloc is not safe to use after a fork beside other threads. */
static void be_a_child(void *unused)
{
    if (SANITIZED)
        read_and_free();
    else
        do_everything(unused);
}

static atomic_bool stopping;

static void *keep_allocating(void *stream)
{
    for (uint64_t seed = (uintptr_t)stream; !stopping;) {
        free_one_on(pool, 1 + random_below(&seed, 64 * KIB), stream);
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        free_one_on(pool, KIB, stream);
        CUDA(cudaGraphDestroy(end_capture(stream)));
        stats_of(pool);
    }
    return NULL;
}

static void *keep_making_pools(void *unused)
{
    while (!stopping) {
        pinpool_pool *other;
        OK(pinpool_create("source=pageable,reserve=64M", &other));
        OK(pinpool_free(must_alloc(other, 100)));
        OK(pinpool_destroy(other));
    }
    return unused;
}

static const char *const modes[] = {"reserve=16M", "reserve=16M,debug=on,quarantine=4M"};

TEST_EACH(forks_beside_busy_threads_harm_nobody, modes)
{
    pool = new_pool(modes[_i]);
    char *device = new_device_memory(2 * MIB);
    cudaStream_t streams[] = {new_stream(), new_stream()};
    cudaStream_t stopped = new_stopped_stream();
    live = memset(new_block(pool, MIB), 4, MIB);
    pending = memset(must_alloc(pool, MIB), 5, MIB);
    CUDA(cudaMemcpyAsync(device, live, MIB, cudaMemcpyHostToDevice, stopped));
    CUDA(cudaMemcpyAsync(device + MIB, pending, MIB, cudaMemcpyHostToDevice, stopped));
    OK(pinpool_free_async(pending, stopped));
    pthread_t threads[] = {start_thread(keep_allocating, streams[0]),
                           start_thread(keep_allocating, streams[1]),
                           start_thread(keep_making_pools, NULL)};
    for (int i = 0; i < (SANITIZED ? 20 : 200); i++)
        run_in_child(be_a_child, NULL);
    stopping = true;
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        join_thread(threads[i]);
    resume_and_finish(stopped);
    ck_assert(device_bytes_are(device, MIB, 4) && device_bytes_are(device + MIB, MIB, 5));
}

static void *make_default_pool(void *unused)
{
    OK(pinpool_default(on_source("reserve=2M"), &pool));
    return unused;
}

static const char *const stuck_calls[] = {"cuGetProcAddress", "cuInit", "cudaHostAlloc"};

SIM_TEST_EACH(a_child_needs_no_lock_that_a_stuck_thread_holds, stuck_calls)
{
    sim->hang(call_on_source(stuck_calls[_i]));
    pthread_t stuck = start_thread(make_default_pool, NULL);
    sim->await_hang();
    run_in_child(use_own_pools, NULL);
    sim->resume();
    join_thread(stuck);
}

static void pin_and_record(void *unused)
{
    (void)unused;
    pinpool_pool *own;
    OK(pinpool_create(on_source(NULL), &own));
    free_one_on(own, MIB, NULL);
    OK(pinpool_destroy(own));
}

TEST(a_child_can_pin_if_its_parent_never_used_cuda)
{
    new_pool("source=hostalloc");
    new_block(new_pool("source=pageable"), 100);
    run_in_child(pin_and_record, NULL);
}

static void stay_a_while(void *unused)
{
    (void)unused;
    sleep_ms(50);
}

static void *fork_a_child(void *unused)
{
    run_in_child(stay_a_while, NULL);
    return unused;
}

/* A page that is copied on this write would no longer be the one that the GPU reads. */
TEST(the_parents_writes_after_a_fork_reach_the_device)
{
    void *device = new_device_memory(4 * MIB);
    void *block = memset(new_block(new_pool(NULL), 4 * MIB), 1, 4 * MIB);
    pthread_t forker = start_thread(fork_a_child, NULL);
    sleep_ms(25);
    CUDA(cudaMemcpy(device, memset(block, 2, 4 * MIB), 4 * MIB, cudaMemcpyHostToDevice));
    join_thread(forker);
    ck_assert(device_bytes_are(device, 4 * MIB, 2));
}

static void free_and_exit(void *unused)
{
    do_everything(unused);
    if (!SANITIZED) /* whose leak check would miss the parent's other threads */
        exit(0);
}

static void end_as_a_thread(void *unused)
{
    do_everything(unused);
    if (!SANITIZED)
        pthread_exit(NULL);
}

static void (*const endings[])(void *) = {free_and_exit, end_as_a_thread};

TEST_EACH(a_child_can_end_with_its_parents_cache, endings)
{
    pool = new_pool(NULL);
    live = memset(new_block(pool, MIB), 4, MIB);
    pending = memset(new_block(pool, MIB), 5, MIB);
    OK(pinpool_free(must_alloc(pool, 100)));
    run_in_child(endings[_i], NULL);
    ck_assert(all_bytes_are(live, MIB, 4));
}
