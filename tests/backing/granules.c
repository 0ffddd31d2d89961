/* What only the vmm source does: its pinned size follows the blocks, granule by granule. */
#include "gpu/gpu.h"
#include "pool/pool.h"
#include "support/fixtures.h"

#include <sys/mman.h>
#include <sys/resource.h>

TEST(growth_maps_only_the_granules_that_are_missing)
{
    pinpool_pool *pool = new_pool("source=vmm");
    void *first = NULL;
    for (size_t size = MIB; size <= 40 * MIB; size += MIB) {
        void *block = memset(must_alloc(pool, size), 1, size);
        first = first ? first : block;
        REQUIRE(block == first && stats_of(pool).total_pinned_bytes == round_up(size, 2 * MIB));
        OK(pinpool_free(block));
    }
}

/* Gives the freed blocks' place, between live blocks whose bytes are 1 and 2. */
static char *free_between_live_blocks(pinpool_pool *pool, void *live[2])
{
    live[0] = memset(new_block(pool, 3 * MIB), 1, 3 * MIB);
    void *freed[] = {must_alloc(pool, 5 * MIB), must_alloc(pool, 5 * MIB)};
    live[1] = memset(new_block(pool, MIB), 2, MIB);
    for (size_t i = 0; i < ARRAY_LENGTH(freed); i++)
        OK(pinpool_free(freed[i]));
    return freed[0];
}

TEST(trim_unmaps_between_live_blocks_and_waits_for_no_stream)
{
    pinpool_pool *pool = new_pool("source=vmm");
    void *device = new_device_memory(3 * MIB);
    void *live[2];
    char *gap = free_between_live_blocks(pool, live);
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemcpyAsync(device, live[0], 3 * MIB, cudaMemcpyHostToDevice, stream));
    OK(pinpool_trim(pool, 5 * MIB));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 10 * MIB);
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 6 * MIB);
    ck_assert_ptr_eq(memset(new_block(pool, 10 * MIB), 3, 10 * MIB), gap);
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 14 * MIB);
    resume_and_finish(stream);
    ck_assert(device_bytes_are(device, 3 * MIB, 1) && all_bytes_are(live[1], MIB, 2));
}

TEST(at_the_budget_idle_granules_move_to_where_they_are_needed)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=20M");
    void *live[2];
    free_between_live_blocks(pool, live);
    new_stopped_stream();
    void *block;
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 14 * MIB + 1, &block));
    ck_assert_uint_eq(stats_of(pool).unpin_calls, 0);
    OK(pinpool_alloc_ex(pool, 14 * MIB, 0, 0, &block));
    OK(pinpool_free(memset(block, 3, 14 * MIB)));
    ck_assert(stats_of(pool).peak_pinned_bytes == 20 * MIB && all_bytes_are(live[0], 3 * MIB, 1));
}

static const char *const policies[] = {"source=vmm", "source=vmm,shrink_before_growth=off"};

TEST_EACH(granules_move_before_growth_when_much_is_idle_in_short_runs, policies)
{
    pinpool_pool *pool = new_pool(policies[_i]);
    void *blocks[10];
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++) {
        blocks[i] = must_alloc(pool, 8 * MIB);
        new_block(pool, 2 * MIB);
    }
    for (size_t i = 0; i < ARRAY_LENGTH(blocks); i++)
        OK(pinpool_free(blocks[i]));
    new_block(pool, 20 * MIB);
    ck_assert_uint_eq(stats_of(pool).peak_pinned_bytes, (_i == 0 ? 100 : 120) * MIB);
}

TEST(a_request_waits_for_granules_that_it_will_move)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=12M");
    cudaStream_t stream = new_stopped_stream();
    for (int i = 0; i < 2; i++) {
        free_one_on(pool, 4 * MIB, stream);
        new_block(pool, 2 * MIB);
    }
    void *block;
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 8 * MIB + 1, &block));
    struct allocation request = {.pool = pool, .size = 8 * MIB, .timeout_ms = PINPOOL_WAIT_DEFAULT};
    start_waiting_request(&request);
    resume_stream();
    expect_served(&request);
}

/* Leaves a hole of so many bytes, then a block of 3.5 MiB, which it gives, then a live one. */
static void *block_after_hole(pinpool_pool *pool, size_t hole)
{
    void *first = must_alloc(pool, hole);
    void *block = must_alloc(pool, 7 * MIB / 2);
    new_block(pool, MIB / 2);
    OK(pinpool_free(first));
    OK(pinpool_trim(pool, 0));
    return block;
}

TEST(a_pending_block_just_after_a_hole_is_waited_for)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=8M");
    void *block = block_after_hole(pool, 2 * MIB);
    new_block(pool, 4 * MIB);
    OK(pinpool_free_async(block, new_stopped_stream()));
    struct allocation request = {
        .pool = pool, .size = 7 * MIB / 2, .timeout_ms = PINPOOL_WAIT_DEFAULT};
    start_waiting_request(&request);
    resume_stream();
    expect_served(&request);
}

TEST(a_run_can_grow_downward)
{
    pinpool_pool *pool = new_pool("source=vmm");
    OK(pinpool_free(block_after_hole(pool, 10 * MIB)));
    new_block(pool, 11 * MIB / 2);
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 6 * MIB);
}

TEST(a_request_that_cannot_fit_unmaps_nothing)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=64M");
    new_block(pool, MIB);
    OK(pinpool_free(must_alloc(pool, 63 * MIB)));
    void *block;
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_alloc_ex(pool, 64 * MIB, 0, 0, &block));
    ck_assert_uint_eq(stats_of(pool).unpin_calls, 0);
}

/* Sanitizers and the real driver need more address space than this leaves. */
TEST_WITH(SIMULATOR | NO_SANITIZER, under_a_limit_on_address_space_most_is_left_to_the_program)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=1T,decay=off");
    struct rlimit limit = {8 * GIB, RLIM_INFINITY};
    ck_assert_int_eq(setrlimit(RLIMIT_AS, &limit), 0);
    new_block(pool, MIB);
    void *block;
    EXPECT(PINPOOL_ERR_NO_MEMORY, pinpool_alloc(pool, 3 * GIB, &block));
    EXPECT_MESSAGE("ulimit -v");
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 2 * GIB, &block));
    EXPECT_MESSAGE("raise ulimit -v");
    ck_assert(!strstr(pinpool_last_error(), "raise max_pinned"));
    ck_assert(mmap(NULL, 5 * GIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

TEST(a_budget_between_two_granules_is_kept_to_the_byte)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=5M");
    void *low = must_alloc(pool, 4 * MIB);
    void *high = memset(must_alloc(pool, MIB), 1, MIB);
    void *block;
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 1, &block));
    OK(pinpool_free(low));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, MIB);
    OK(pinpool_free(memset(must_alloc(pool, 4 * MIB), 2, 4 * MIB)));
    ck_assert(all_bytes_are(high, MIB, 1));
    OK(pinpool_free(high));
    memset(new_block(pool, 5 * MIB), 3, 5 * MIB);
    ck_assert(stats_of(pool).peak_pinned_bytes == 5 * MIB &&
              (!sim || sim->pinned_bytes() == 6 * MIB));
}

TEST(a_reserve_takes_in_the_blocks_that_are_there)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=32M");
    void *block = must_alloc(pool, MIB);
    OK(pinpool_reserve(pool, 32 * MIB));
    OK(pinpool_free(block));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).largest_free_bytes, 32 * MIB);
}

TEST(a_reserve_is_refused_if_blocks_beyond_it_fill_the_budget)
{
    pinpool_pool *pool = new_pool("source=vmm,max_pinned=16M");
    void *blocks[] = {must_alloc(pool, 6 * MIB), must_alloc(pool, 2 * MIB)};
    OK(pinpool_free(blocks[0]));
    new_block(pool, 12 * MIB);
    OK(pinpool_free(blocks[1]));
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_reserve(pool, 6 * MIB));
    OK(pinpool_reserve(pool, 4 * MIB));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 16 * MIB);
}

/* The first context ends when it is released, and the copy makes a second. */
TEST(granules_outlive_the_context_that_they_were_mapped_beside)
{
    struct gpu_device first;
    OK(pp_gpu_load());
    OK(pp_gpu_open_device(0, &first));
    void *block = memset(new_block(new_pool("source=vmm"), 3 * MIB), 4, 3 * MIB);
    gpu_context context = first.context;
    pp_gpu_close_device(&first);
    ck_assert(pp_gpu_context_has_ended(context, first.context_id));
    void *device = new_device_memory(3 * MIB);
    CUDA(cudaMemcpy(device, block, 3 * MIB, cudaMemcpyHostToDevice));
    ck_assert(device_bytes_are(device, 3 * MIB, 4));
}

/* Or a waiter would earmark what another thread is mapping, as if the budget could pay for it too.
 */
TEST(a_hole_that_is_being_mapped_counts_once_toward_a_waiters_room)
{
    pinpool_pool *mapping = new_pool("source=vmm,max_pinned=8M,decay=off");
    new_block(mapping, 2 * MIB);
    struct heap *heap = &mapping->arenas.heap;
    struct extent *hole;
    OK(pp_range_take_hole(heap, (struct span){2 * MIB, 6 * MIB}, 4 * MIB, &hole));
    struct need need = {shape_of_pages(6 * MIB), .headroom_only = true, .budget = 8 * MIB};
    ck_assert(pp_fit_find(heap, &need, BLOCK_BUSY, NULL));
    need.shape.size += 2 * MIB;
    ck_assert(!pp_fit_find(heap, &need, BLOCK_BUSY, NULL));
    pp_range_vacate(heap, hole);
}
