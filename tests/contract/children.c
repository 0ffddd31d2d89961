/* What a forked child gets of a pool's memory, and what the parent keeps for it. */
#include "support/child.h"
#include "support/fixtures.h"
#include "support/reader.h"

#include <errno.h>
#include <pinpool/lazy.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static pinpool_pool *pool;

/* The kernel reads it, so that a fault is an error rather than a signal. */
static bool faults(const void *address)
{
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    bool has_faulted = write(ends[1], address, 1) < 0 && errno == EFAULT;
    close(ends[0]);
    close(ends[1]);
    return has_faulted;
}

static void find_it_covered(void *block)
{
    char *page = (char *)block - (uintptr_t)block % (4 * KIB);
    REQUIRE(mmap(page, 4 * KIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != page);
    REQUIRE(faults(block));
    OK(pinpool_free(block));
}

static void find_it_covered_twice(void *block)
{
    run_in_child(find_it_covered, block);
    find_it_covered(block);
}

static const char *const excluding[] = {"source=register,fork=exclude", "source=auto,fork=exclude",
                                        "source=pageable,fork=exclude,debug=on"};

TEST_EACH(an_excluded_block_faults_in_a_child_which_may_free_it, excluding)
{
    pool = new_pool(excluding[_i]);
    const size_t sizes[] = {100, 70 * MIB};
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        char *block = memset(new_block(pool, sizes[i]), 5, sizes[i]);
        run_in_child(find_it_covered_twice, block);
        ck_assert(all_bytes_are(block, sizes[i], 5));
    }
}

static void read_fives(void *memory)
{
    REQUIRE(all_bytes_are(memory, 4 * KIB, 5));
}

TEST(an_unpinned_address_is_inherited_as_any_other)
{
    pool = new_pool(excluding[0]);
    void *block = must_alloc(pool, 4 * MIB);
    OK(pinpool_free(block));
    OK(pinpool_trim(pool, 0));
    void *own = mmap(block, 4 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    run_in_child(read_fives, memset(own, 5, 4 * KIB));
}

static atomic_bool stopping;

static void *keep_pinning(void *unused)
{
    while (!stopping) {
        OK(pinpool_free(must_alloc(pool, 3 * MIB)));
        OK(pinpool_trim(pool, 0));
    }
    return unused;
}

TEST(a_fork_may_come_while_excluded_memory_comes_and_goes)
{
    pool = new_pool(excluding[0]);
    void *block = new_block(pool, KIB);
    pthread_t thread = start_thread(keep_pinning, NULL);
    for (int i = 0; i < 50; i++)
        run_in_child(find_it_covered, block);
    stopping = true;
    join_thread(thread);
}

TEST(the_drivers_own_memory_cannot_be_excluded)
{
    const char *const refused[] = {"fork=exclude", "fork=exclude,source=vmm"};
    for (size_t i = 0; i < ARRAY_LENGTH(refused); i++) {
        EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_create(refused[i], &pool));
        EXPECT_MESSAGE("use source=register");
    }
}

static char *lazy_block(size_t size, int value)
{
    static void *block;
    OK(pinpool_lazy_alloc(pool, size, &block));
    return memset(block, value, size);
}

static void churn(size_t size)
{
    for (int i = 0; i < 4; i++)
        OK(pinpool_lazy_free(lazy_block(size, 6), NULL, 0));
}

static size_t withheld(size_t size)
{
    return source_is("register") ? 0 : size; /* whose child has a copy */
}

static const size_t sizes[] = {100, MIB, 70 * MIB};

TEST_EACH(a_lazy_block_that_was_live_at_a_fork_is_kept_until_the_last_child_is_gone, sizes)
{
    size_t size = sizes[_i];
    pool = new_pool("shrink_before_growth=off");
    char *block = lazy_block(size, 5);
    struct reader first = start_reader(block, size);
    struct reader second = start_reader(block, size);
    OK(pinpool_lazy_free(block, &(pinpool_device_stream){NULL, 0}, (size_t)_i % 2));
    CUDA(cudaDeviceSynchronize());
    churn(size);
    ck_assert(saw_its_bytes(second));
    churn(size);
    ck_assert_uint_eq(stats_of(pool).held_bytes, withheld(size));
    ck_assert(saw_its_bytes(first));
    ck_assert(stats_of(pool).held_bytes == 0 && pinpool_lazy_taken_from_children() == 0);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
}

TEST(a_long_lived_child_keeps_nothing_that_came_after_it)
{
    pool = new_pool(NULL);
    char *block = lazy_block(MIB, 5);
    struct reader reader = start_reader(block, MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    for (int i = 0; i < 20; i++) {
        char *later = lazy_block(MIB, 5);
        struct reader brief = start_reader(later, MIB);
        OK(pinpool_lazy_free(later, NULL, 0));
        churn(MIB);
        ck_assert(saw_its_bytes(brief));
    }
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 6 * MIB);
    ck_assert_uint_eq(stats_of(pool).held_bytes, withheld(MIB));
    ck_assert(saw_its_bytes(reader));
}

static const bool either[] = {false, true};

TEST_EACH(at_the_budget_a_childs_memory_is_replaced, either)
{
    pool = new_pool("max_pinned=4M");
    char *block = lazy_block(4 * MIB, 5);
    struct reader reader = start_reader(block, 4 * MIB);
    struct allocation request = {.pool = pool, .size = 4 * MIB, .timeout_ms = PINPOOL_WAIT_FOREVER};
    if (either[_i])
        start_waiting_request(&request);
    OK(pinpool_lazy_free(block, NULL, 0));
    if (either[_i])
        expect_served(&request);
    churn(4 * MIB);
    ck_assert(saw_its_bytes(reader));
}

TEST_EACH(near_the_budget_no_new_block_gets_in_the_way_of_that, either)
{
    pool = new_pool("max_pinned=32M");
    char *block = lazy_block(24 * MIB, 5);
    struct reader reader = start_reader(block, 24 * MIB);
    OK(pinpool_lazy_free(block, &(pinpool_device_stream){new_stream(), 0}, either[_i]));
    CUDA(cudaDeviceSynchronize());
    for (int i = 0; i < 4; i++)
        memset(new_block(pool, 6 * MIB), 6, 6 * MIB);
    ck_assert(saw_its_bytes(reader));
}

TEST(at_the_budget_a_childs_pending_block_is_waited_for_and_replaced)
{
    pool = new_pool("max_pinned=4M");
    char *block = lazy_block(4 * MIB, 5);
    struct reader reader = start_reader(block, 4 * MIB);
    OK(pinpool_lazy_free(block, &(pinpool_device_stream){new_stopped_stream(), 0}, 1));
    pthread_t resumer = resume_later();
    churn(4 * MIB);
    join_thread(resumer);
    ck_assert(saw_its_bytes(reader));
}

TEST(at_the_budget_a_childs_pending_neighbour_is_waited_for)
{
    pool = new_pool("max_pinned=2M");
    void *neighbour = must_alloc(pool, 256 * KIB);
    char *block = lazy_block(3 * MIB / 2, 5);
    struct reader reader = start_reader(block, 3 * MIB / 2);
    OK(pinpool_lazy_free(block, NULL, 0));
    OK(pinpool_free_async(neighbour, new_stopped_stream()));
    pthread_t resumer = resume_later();
    churn(MIB);
    join_thread(resumer);
    ck_assert(saw_its_bytes(reader));
}

TEST(every_waiter_is_served_whichever_of_them_replaces_a_childs_memory)
{
    pool = new_pool("max_pinned=16M");
    for (int round = 0; round < 30; round++) {
        char *block = lazy_block(16 * MIB, 5);
        struct reader reader = start_reader(block, 16 * MIB);
        struct allocation requests[4];
        for (size_t i = 0; i < ARRAY_LENGTH(requests); i++) {
            requests[i] = (struct allocation){pool, MIB, .timeout_ms = PINPOOL_WAIT_FOREVER};
            if (i == 2) {
                sleep_ms(17 + round % 4); /* so that the waiters' reviews are due */
                OK(pinpool_lazy_free(block, NULL, 0));
            }
            (i < 2 ? start_waiting_request : start_request)(&requests[i]);
        }
        for (size_t i = 0; i < ARRAY_LENGTH(requests); i++)
            expect_served(&requests[i]);
        ck_assert(saw_its_bytes(reader));
        OK(pinpool_trim(pool, 0));
    }
}

TEST(the_free_slots_beside_a_childs_stay_usable_where_nothing_can_be_unpinned)
{
    pool = new_pool("max_pinned=2M");
    char *block = lazy_block(100, 5);
    new_block(pool, 2 * MIB - 8 * KIB);
    struct reader reader = start_reader(block, 100);
    OK(pinpool_lazy_free(block, NULL, 0));
    OK(pinpool_trim(pool, 0));
    churn(100);
    ck_assert(saw_its_bytes(reader));
}

static const char *const modes[] = {"max_pinned=8M", "max_pinned=8M,debug=on,quarantine=0",
                                    "max_pinned=7M"};

/* Some blocks are inherited, and the others are freed first. Sizes are from slots to granules. */
TEST_EACH(inherited_blocks_of_any_sizes_give_the_whole_budget_back, modes)
{
    pool = new_pool(modes[_i]);
    for (unsigned seed = 1; seed <= 12; seed++) {
        char *blocks[40];
        size_t lengths[ARRAY_LENGTH(blocks)];
        size_t count = 0;
        unsigned random = seed;
        for (size_t total = 0; count < ARRAY_LENGTH(blocks) && total < 2 * MIB; count++) {
            total += lengths[count] = 1 + (size_t)rand_r(&random) % (64U << rand_r(&random) % 15);
            blocks[count] = lazy_block(lengths[count], 5);
        }
        for (size_t i = 0; i < count; i += 3)
            OK(pinpool_lazy_free(blocks[i], NULL, 0));
        struct reader readers[ARRAY_LENGTH(blocks)];
        for (size_t i = 1; i < count; i += 3)
            readers[i] = start_reader(blocks[i], lengths[i]);
        for (size_t i = 0; i < count; i++)
            OK(pinpool_lazy_free(i % 3 ? blocks[i] : NULL, NULL, 0));
        churn(stats_of(pool).max_pinned_bytes);
        ck_assert_uint_eq(stats_of(pool).held_bytes, 0);
        for (size_t i = 1; i < count; i += 3)
            ck_assert(saw_its_bytes(readers[i]));
        OK(pinpool_trim(pool, 0));
    }
}

TEST_EACH(a_trim_unpins_what_only_a_child_needs, sizes)
{
    pool = new_pool(NULL);
    char *block = lazy_block(sizes[_i], 5);
    struct reader reader = start_reader(block, sizes[_i]);
    OK(pinpool_lazy_free(block, NULL, 0));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes + stats_of(pool).held_bytes, 0);
    churn(sizes[_i]);
    ck_assert(saw_its_bytes(reader));
}

TEST(growth_unpins_what_only_a_child_needs)
{
    pool = new_pool(NULL);
    char *block = lazy_block(128 * MIB, 5);
    struct reader reader = start_reader(block, 128 * MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    churn(128 * MIB);
    ck_assert_uint_eq(stats_of(pool).peak_pinned_bytes, 128 * MIB);
    ck_assert(saw_its_bytes(reader));
}

TEST(a_live_neighbour_keeps_only_its_own_granules_of_a_childs_block)
{
    pool = new_pool("source=vmm");
    new_block(pool, MIB);
    char *block = lazy_block(8 * MIB, 5);
    new_block(pool, MIB / 2);
    struct reader reader = start_reader(block, 8 * MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 4 * MIB);
    ck_assert_uint_eq(stats_of(pool).held_bytes, 2 * MIB);
    churn(MIB);
    churn(6 * MIB);
    ck_assert(saw_its_bytes(reader));
    ck_assert_uint_eq(stats_of(pool).held_bytes, 0);
}

static const char *const tight[] = {"max_pinned=2M", "max_pinned=2M,reserve=2M"};

TEST_EACH(memory_that_cannot_be_replaced_fails_the_allocation_and_says_why, tight)
{
    pool = new_pool(tight[_i]);
    if (_i == 0)
        new_block(pool, 100);
    char *block = lazy_block(3 * MIB / 2, 5);
    struct reader reader = start_reader(block, 3 * MIB / 2);
    OK(pinpool_lazy_free(block, NULL, 0));
    if (withheld(1)) {
        EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, MIB, &(void *){NULL}));
        EXPECT_MESSAGE("forked children");
    }
    churn(100 * KIB);
    ck_assert(saw_its_bytes(reader));
    churn(MIB);
}

SIM_TEST(memory_that_the_driver_will_not_unpin_stays_the_childs)
{
    pool = new_pool(NULL);
    char *block = lazy_block(2 * MIB, 5);
    struct reader reader = start_reader(block, 2 * MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    sim->fail_call(call_on_source("cudaFreeHost"), withheld(1) ? 1 : 0, cudaErrorUnknown);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).held_bytes, withheld(2 * MIB));
    churn(2 * MIB);
    ck_assert(saw_its_bytes(reader));
    ck_assert_uint_eq(stats_of(pool).held_bytes, 0);
}

TEST(a_child_that_calls_exec_keeps_nothing)
{
    pool = new_pool(NULL);
    char *block = lazy_block(MIB, 5);
    pid_t child = fork();
    if (child == 0)
        _exit(execlp("sleep", "sleep", "1000", NULL));
    OK(pinpool_lazy_free(block, NULL, 0));
    while (stats_of(pool).held_bytes > 0)
        sleep_ms(1);
    ck_assert(waitpid(child, NULL, WNOHANG) == 0 && kill(child, SIGKILL) == 0);
    ck_assert_int_eq(waitpid(child, NULL, 0), child);
}

static const unsigned adoptions[] = {0, PINPOOL_LAZY_RECORD_AT_ONCE};

TEST_EACH(an_adopted_block_is_kept_too, adoptions)
{
    pool = new_pool(NULL);
    char *block = memset(must_alloc(pool, MIB), 5, MIB);
    OK(pinpool_lazy_adopt(block, adoptions[_i]));
    struct reader reader = start_reader(block, MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    churn(MIB);
    ck_assert(saw_its_bytes(reader));
}

static const char *const endings[] = {NULL, "debug=on"};

TEST_EACH(a_pool_may_end_before_the_child_that_reads_it, endings)
{
    OK(pinpool_create(on_source(endings[_i]), &pool));
    char *block = lazy_block(MIB, 5);
    struct reader reader = start_reader(block, MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    OK(pinpool_destroy(pool));
    pool = new_pool(NULL);
    churn(MIB);
    ck_assert(saw_its_bytes(reader));
}

TEST(a_child_runs_only_between_the_epochs_around_its_fork)
{
    char byte = 5;
    uint32_t since = pinpool_lazy_fork_epoch();
    struct reader reader = start_reader(&byte, 1);
    uint32_t until = pinpool_lazy_fork_epoch();
    ck_assert(pinpool_lazy_child_runs(since, until));
    ck_assert(!pinpool_lazy_child_runs(since, since) && !pinpool_lazy_child_runs(until, until));
    ck_assert(saw_its_bytes(reader));
    ck_assert(!pinpool_lazy_child_runs(since, until));
}

static void *churn_until_stopped(void *unused)
{
    for (unsigned random = 1; !stopping;) {
        void *block;
        size_t size = 1 + (size_t)rand_r(&random) % (256U << rand_r(&random) % 14);
        OK(pinpool_lazy_alloc(pool, size, &block));
        OK(pinpool_lazy_free(memset(block, 6, size), NULL, 0));
        if (rand_r(&random) % 8 == 0)
            OK(pinpool_trim(pool, 0));
    }
    return unused;
}

TEST(children_keep_their_bytes_beside_threads_that_allocate_and_trim)
{
    pool = new_pool(NULL);
    pthread_t threads[] = {start_thread(churn_until_stopped, NULL),
                           start_thread(churn_until_stopped, NULL)};
    for (size_t i = 0; i < 40; i++) {
        size_t size = (100 + i) << i % 16;
        char *block = lazy_block(size, 5);
        struct reader reader = start_reader(block, size);
        OK(pinpool_lazy_free(block, NULL, 0));
        churn(size);
        sleep_ms(2);
        ck_assert(saw_its_bytes(reader));
    }
    stopping = true;
    for (size_t i = 0; i < ARRAY_LENGTH(threads); i++)
        join_thread(threads[i]);
    ck_assert_uint_eq(stats_of(pool).held_bytes, 0);
}
