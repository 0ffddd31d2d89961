/* Every kind of wait for room keeps the same rules. tests/budget has the slow cases. */
#include "support/fixtures.h"

#include <pinpool/channel.h>
#include <pinpool/stage.h>

enum { STEP_MS = 60, BATCHES = 16 };

static pinpool_pool *pool;

static pinpool_status allocate_with(int64_t timeout_ms)
{
    void *block;
    pinpool_status status = pinpool_alloc_ex(pool, 8 * MIB, 0, timeout_ms, &block);
    OK(pinpool_free(block));
    return status;
}

static pinpool_status allocate(void)
{
    return allocate_with(PINPOOL_WAIT_DEFAULT);
}

static pinpool_status allocate_in_turn(void)
{
    return allocate_with(PINPOOL_WAIT_FOREVER);
}

static pinpool_status make_channel(void)
{
    pinpool_channel *channel;
    pinpool_status status = pinpool_channel_create(pool, 8 * MIB, &channel);
    OK(pinpool_channel_destroy(channel));
    return status;
}

static pinpool_status reserve(void)
{
    return pinpool_reserve(pool, 8 * MIB);
}

static void *device;
static cudaStream_t upload_stream;

static pinpool_status upload(void)
{
    static char host[8 * MIB];
    return pinpool_upload(pool, device, host, sizeof host, upload_stream);
}

static void fill_the_budget(void)
{
    device = new_device_memory(8 * MIB);
    upload_stream = new_stream();
    pool = new_pool("max_pinned=12M,min_staged=1M");
    free_one_on(pool, 12 * MIB, new_stopped_stream());
}

struct waiting_thread {
    pinpool_status (*wait)(void);
    pthread_t thread;
    pinpool_status status;
};

static void *run_wait(void *argument)
{
    struct waiting_thread *waiter = argument;
    waiter->status = waiter->wait();
    return NULL;
}

static void start_waiting(struct waiting_thread *waiter)
{
    uint64_t before = stats_of(pool).waiters;
    waiter->thread = start_thread(run_wait, waiter);
    while (stats_of(pool).waiters == before)
        sleep_ms(1);
}

static pinpool_status (*const waits[])(void) = {allocate, allocate_in_turn, make_channel, upload,
                                                reserve};

/* On vmm a reserve takes mapped pages where they lie, so there it has nothing to wait for. */
static bool has_to_wait(pinpool_status (*wait)(void))
{
    if (wait != reserve || !source_is("vmm"))
        return true;
    OK(reserve());
    return false;
}

TEST_EACH(a_cancel_ends_the_second_wait_too, waits)
{
    fill_the_budget();
    if (!has_to_wait(waits[_i]))
        return;
    struct waiting_thread waiters[] = {{.wait = waits[_i]}, {.wait = waits[_i]}};
    for (size_t i = 0; i < ARRAY_LENGTH(waiters); i++)
        start_waiting(&waiters[i]);
    OK(pinpool_cancel_waits(pool));
    for (size_t i = 0; i < ARRAY_LENGTH(waiters); i++) {
        join_thread(waiters[i].thread);
        ck_assert_int_eq(waiters[i].status, PINPOOL_ERR_CANCELLED);
    }
}

static int always(void *unused)
{
    (void)unused;
    return 1;
}

TEST_EACH(an_interrupt_ends_a_wait_behind_another, waits)
{
    fill_the_budget();
    if (!has_to_wait(waits[_i]))
        return;
    struct waiting_thread first = {.wait = waits[_i]};
    start_waiting(&first);
    pinpool_set_interrupt(always, NULL);
    EXPECT(PINPOOL_ERR_CANCELLED, waits[_i]());
    resume_stream();
    join_thread(first.thread);
    ck_assert_int_eq(first.status, PINPOOL_OK);
}

static atomic_bool is_over;

static void take_a_step(void *unused)
{
    (void)unused;
    if (!is_over)
        sleep_ms(STEP_MS);
}

/* The README's loop, which runs as far ahead of the GPU as the budget allows. */
static void *load(void *stream)
{
    while (!is_over) {
        void *batch;
        if (pinpool_alloc(pool, MIB, &batch) != PINPOOL_OK)
            continue;
        CUDA(cudaLaunchHostFunc(stream, take_a_step, NULL));
        OK(pinpool_free_async(batch, stream));
    }
    return NULL;
}

static pinpool_status (*const large_waits[])(void) = {allocate, allocate_in_turn, make_channel,
                                                      reserve};

/* Counted in the loader's batches, so that a slow host does not matter. */
TEST_EACH(half_the_pool_is_served_beside_a_loader_with_slow_steps, large_waits)
{
    pool = new_pool("max_pinned=16M");
    pthread_t loader = start_thread(load, new_stream());
    while (stats_of(pool).total_waits < 2)
        sleep_ms(1);
    uint64_t before = stats_of(pool).total_blocks;
    OK(large_waits[_i]());
    ck_assert_uint_le(stats_of(pool).total_blocks - before, (uint64_t)3 * BATCHES);
    is_over = true;
    join_thread(loader);
}

/* Holes of 2 MiB must be unpinned to make one of 4. Only vmm unpins without waiting for the GPU. */
TEST(a_bystander_needs_nothing_from_a_stopped_stream)
{
    pool = new_pool("source=vmm,max_pinned=92M,decay=off");
    void *holes[6];
    for (size_t i = 0; i < ARRAY_LENGTH(holes); i++)
        holes[i] = i % 2 ? new_block(pool, 2 * MIB) : must_alloc(pool, 2 * MIB);
    cudaStream_t stream = new_stopped_stream();
    for (int i = 0; i < 10; i++)
        free_one_on(pool, 8 * MIB, stream);
    for (size_t i = 0; i < ARRAY_LENGTH(holes); i += 2)
        OK(pinpool_free(holes[i]));
    struct waiting_thread first = {.wait = allocate};
    start_waiting(&first);
    new_block(pool, 4 * MIB);
    ck_assert_uint_eq(stats_of(pool).total_waits, 1);
    resume_stream();
    join_thread(first.thread);
    ck_assert_int_eq(first.status, PINPOOL_OK);
}

static atomic_bool is_stuck, may_go_on;

/* As a Python thread's check does while another thread has the GIL. */
static int get_stuck(void *unused)
{
    (void)unused;
    for (is_stuck = true; !may_go_on;)
        sleep_ms(1);
    return 0;
}

static pinpool_status allocate_and_get_stuck(void)
{
    pinpool_set_interrupt(get_stuck, NULL);
    return allocate_in_turn();
}

TEST(nobody_depends_on_a_waiters_thread)
{
    pool = new_pool("max_pinned=16M,reserve=16M");
    void *obstacle = must_alloc(pool, 10 * MIB);
    struct waiting_thread first = {.wait = allocate_and_get_stuck};
    start_waiting(&first);
    while (!is_stuck)
        sleep_ms(1);
    for (int i = 0; i < 1000; i++)
        OK(pinpool_free(must_alloc(pool, 24)));
    OK(pinpool_free(obstacle));
    OK(allocate_in_turn());
    may_go_on = true;
    join_thread(first.thread);
    ck_assert_int_eq(first.status, PINPOOL_OK);
}

static pinpool_status upload_and_get_stuck(void)
{
    pinpool_set_interrupt(get_stuck, NULL);
    return upload();
}

/* A slice that was taken for the stuck thread would look pending, and never come back. */
TEST(nobody_waits_for_the_slice_of_a_thread_that_is_away)
{
    fill_the_budget();
    struct waiting_thread first = {.wait = upload_and_get_stuck};
    start_waiting(&first);
    while (!is_stuck)
        sleep_ms(1);
    resume_stream();
    void *block;
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 12 * MIB, &block));
    may_go_on = true;
    join_thread(first.thread);
    ck_assert_int_eq(first.status, PINPOOL_OK);
}

static atomic_bool is_back;

/* Comes back with a request of its own, which goes ahead of the others and cannot be served. */
static int come_back_first(void *unused)
{
    void *block;
    get_stuck(unused);
    is_back = true;
    EXPECT(PINPOOL_ERR_CANCELLED, pinpool_alloc_ex(pool, 60 * MIB, 0, -1, &block));
    return 1;
}

static pinpool_status allocate_and_come_back(void)
{
    void *block;
    pinpool_set_interrupt(come_back_first, NULL);
    return pinpool_alloc_ex(pool, 20 * MIB, 0, PINPOOL_WAIT_FOREVER, &block);
}

SIM_TEST(a_waiter_that_loses_its_turn_while_it_pins_stops_pinning)
{
    pool = new_pool("max_pinned=64M");
    new_block(pool, 8 * MIB);
    void *obstacle = must_alloc(pool, 50 * MIB);
    struct waiting_thread first = {.wait = allocate_and_come_back};
    start_waiting(&first);
    while (!is_stuck)
        sleep_ms(1);
    OK(pinpool_free(obstacle));
    OK(pinpool_trim(pool, 0));
    sleep_ms(100); /* until the first counts as absent */
    uint64_t pins = stats_of(pool).pin_calls;
    sim->hang(call_on_source("cudaHostAlloc"));
    struct allocation second = {.pool = pool, .size = 4 * MIB, .timeout_ms = 100};
    start_request(&second);
    sim->await_hang();
    may_go_on = true;
    while (!is_back)
        sleep_ms(1);
    sleep_ms(50);
    sim->resume();
    (void)finish_request(&second);
    OK(pinpool_free(second.ptr));
    ck_assert_uint_le(stats_of(pool).pin_calls - pins, 2);
    while (stats_of(pool).waiters > 0) {
        OK(pinpool_cancel_waits(pool));
        sleep_ms(1);
    }
    join_thread(first.thread);
}

SIM_TEST(a_pool_outlasts_a_cancelled_upload_that_has_yet_to_return)
{
    fill_the_budget();
    struct waiting_thread first = {.wait = upload};
    start_waiting(&first);
    sim->hang("cuThreadExchangeStreamCaptureMode"); /* its last call */
    OK(pinpool_cancel_waits(pool));
    sim->await_hang();
    resume_stream();
    EXPECT(PINPOOL_ERR_BUSY, pinpool_destroy(pool));
    sim->resume();
    join_thread(first.thread);
    ck_assert_int_eq(first.status, PINPOOL_ERR_CANCELLED);
}
