/* NUMA placement on a mocked host of two nodes. This file stands in for the kernel's calls. */
#include "support/fixtures.h"
#include "support/mock_host.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEFAULT_POLICY = 0, PREFERRED = 1, BIND = 2 };

static bool forbidden;
static int thread_mode;
static unsigned long thread_nodes;
static size_t pinned_at_change;
static unsigned long nodes_of_last_pin;
static struct {
    uintptr_t start;
    size_t size;
    unsigned long nodes;
} bound[16];
static size_t bindings;

long get_mempolicy(int *mode, unsigned long *nodes, unsigned long bits, void *at, unsigned flags);
long set_mempolicy(int mode, const unsigned long *nodes, unsigned long bits);
long mbind(void *start, unsigned long size, int mode, const unsigned long *nodes,
           unsigned long bits, unsigned flags);

static long refuse(void)
{
    errno = EPERM;
    return -1;
}

long get_mempolicy(int *mode, unsigned long *nodes, unsigned long bits, void *at, unsigned flags)
{
    if (!sim) /* libnuma as it loads, or a real driver */
        return syscall(SYS_get_mempolicy, mode, nodes, bits, at, flags);
    REQUIRE(bits > 64 && !at && !flags);
    if (forbidden)
        return refuse();
    *mode = thread_mode;
    *nodes = thread_nodes;
    return 0;
}

long set_mempolicy(int mode, const unsigned long *nodes, unsigned long bits)
{
    if (!sim)
        return syscall(SYS_set_mempolicy, mode, nodes, bits);
    REQUIRE(bits > 64);
    if (forbidden)
        return refuse();
    if (sim->pinned_bytes() > pinned_at_change && thread_mode == PREFERRED)
        nodes_of_last_pin = thread_nodes;
    pinned_at_change = sim->pinned_bytes();
    thread_mode = mode;
    thread_nodes = *nodes;
    return 0;
}

long mbind(void *start, unsigned long size, int mode, const unsigned long *nodes,
           unsigned long bits, unsigned flags)
{
    if (!sim)
        return syscall(SYS_mbind, start, size, mode, nodes, bits, flags);
    REQUIRE(mode == PREFERRED && bits > 64 && !flags && bindings < ARRAY_LENGTH(bound));
    if (forbidden)
        return refuse();
    bound[bindings].start = (uintptr_t)start;
    bound[bindings].size = size;
    bound[bindings++].nodes = *nodes;
    return 0;
}

/* -1 if nothing asked for a node. */
static int node_of(const void *block)
{
    unsigned long nodes = nodes_of_last_pin;
    for (size_t i = 0; i < bindings; i++) {
        if ((uintptr_t)block - bound[i].start < bound[i].size)
            nodes = bound[i].nodes;
    }
    return nodes ? (int)floor_log2(nodes) : sim->node_at(block);
}

static const char *const sources[] = {"hostalloc", "shared", "register", "vmm"};
static const char *allowed = "Mems_allowed_list:\t0-1\n";

/* Device 0 is on the given node. */
static pinpool_pool *pool_on(const char *source, const char *gpu_node, const char *options)
{
    const char *const files[] = {"sys/devices/system/node/online", "0-1\n", "proc/self/status",
                                 allowed, NULL};
    setenv("PINPOOL_SIM_NODES", gpu_node, 1);
    tested_source = source;
    return new_pool_on_host(on_source(options), files);
}

TEST_EACH_WITH(SIMULATOR | LIBNUMA, memory_is_on_the_gpus_node_and_reuse_keeps_to_it, sources)
{
    pinpool_pool *pool = pool_on(sources[_i], "0,1", "device=1");
    ck_assert_int_eq(description_of(pool).numa_node, -1);
    for (size_t size = 100; size < 20 * MIB; size *= 7) {
        for (int again = 0; again < 2; again++) {
            void *block = must_alloc(pool, size);
            ck_assert_int_eq(node_of(block), 1);
            OK(pinpool_free(block));
        }
    }
    ck_assert(description_of(pool).numa_node == 1 && thread_mode == DEFAULT_POLICY);
}

static const char *const every_source[] = {"hostalloc", "shared", "register", "vmm", "pageable"};

TEST_EACH_WITH(SIMULATOR | LIBNUMA, an_option_names_another_node, every_source)
{
    pinpool_pool *pool = pool_on(every_source[_i], "0", "numa_node=1");
    ck_assert(node_of(new_block(pool, MIB)) == 1 && description_of(pool).numa_node == 1);
}

static void expect_left_to_the_kernel(pinpool_pool *pool)
{
    void *block = memset(new_block(pool, 3 * MIB), 1, 3 * MIB);
    /* The driver must be told a node, and gets this thread's own. */
    ck_assert_int_eq(node_of(block) >= 0, source_is("vmm"));
    ck_assert_int_eq(description_of(pool).numa_node, -1);
}

SIM_TEST_EACH(an_unknown_node_just_works, sources)
{
    expect_left_to_the_kernel(pool_on(sources[_i], "-1", NULL));
}

SIM_TEST_EACH(any_node_will_do_if_the_option_says_so, sources)
{
    expect_left_to_the_kernel(pool_on(sources[_i], "1", "numa_node=any"));
}

SIM_TEST_EACH(a_container_without_the_gpus_node_just_works, sources)
{
    allowed = "Mems_allowed_list:\t0\n";
    expect_left_to_the_kernel(pool_on(sources[_i], "1", NULL));
}

SIM_TEST_EACH(a_container_that_forbids_binding_just_works, sources)
{
    forbidden = true;
    pinpool_pool *pool = pool_on(sources[_i], "1", NULL);
    if (source_is("vmm")) /* which needs no binding */
        ck_assert_int_eq(node_of(new_block(pool, MIB)), 1);
    else
        expect_left_to_the_kernel(pool);
}

SIM_TEST_EACH(one_node_needs_no_binding, sources)
{
    tested_source = sources[_i];
    pinpool_pool *pool = new_pool_on_host(on_source(NULL), (const char *const[]){NULL});
    new_block(pool, MIB);
    ck_assert(description_of(pool).numa_node == 0 && bindings == 0 && nodes_of_last_pin == 0);
}

TEST_EACH_WITH(SIMULATOR | LIBNUMA, the_programs_own_policy_wins_over_the_default, sources)
{
    thread_mode = BIND;
    thread_nodes = 1U << 1;
    pinpool_pool *pool = pool_on(sources[_i], "0", NULL);
    expect_left_to_the_kernel(pool);
    ck_assert(!source_is("vmm") || node_of(new_block(pool, MIB)) == 1);
    ck_assert(thread_mode == BIND && thread_nodes == 1U << 1);
}

TEST_WITH(SIMULATOR | LIBNUMA, the_programs_preferred_node_stays_a_preference)
{
    thread_mode = PREFERRED;
    thread_nodes = 1U << 1;
    pinpool_pool *pool = pool_on("vmm", "0", "decay=off");
    ck_assert_int_eq(node_of(new_block(pool, 2 * MIB)), 1);
    setenv("PINPOOL_SIM_FULL_NODE", "1", 1);
    ck_assert_int_eq(node_of(new_block(pool, 2 * MIB)), 0);
}

SIM_TEST(granules_spill_over_from_a_full_node)
{
    setenv("PINPOOL_SIM_FULL_NODE", "1", 1);
    ck_assert_int_eq(node_of(new_block(pool_on("vmm", "1", NULL), 5 * MIB)), 0);
}

TEST(a_node_that_does_not_exist_is_refused)
{
    pinpool_pool *pool;
    EXPECT(PINPOOL_ERR_INVALID, create_on_host("numa_node=2", (const char *const[]){NULL}, &pool));
    EXPECT_MESSAGE("numa_node=2 names no node");
}
