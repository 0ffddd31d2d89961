#include "source/source.h"
#include "support/fixtures.h"
#include "support/mock_host.h"

#include <stdlib.h>
#include <sys/prctl.h>

static const enum source_kind kinds[] = {SOURCE_HOSTALLOC, SOURCE_REGISTER, SOURCE_PAGEABLE,
                                         SOURCE_SHARED};

static void open_source(struct source *source, enum source_kind kind)
{
    struct numa_facts numa = pp_numa_facts("");
    OK(pp_source_open(
        source,
        (struct source_options){.kind = kind, .device = GPU_ANY_DEVICE, .numa_node = NODE_OF_GPU},
        &numa));
}

TEST_EACH(a_mapping_is_aligned_and_writable_to_its_end, kinds)
{
    static const size_t sizes[] = {1, 5000, MIB, 2 * MIB, 5 * MIB + 1};
    struct source source;
    open_source(&source, kinds[_i]);
    for (size_t i = 0; i < 2 * ARRAY_LENGTH(sizes); i++) {
        size_t alignment = i % 2 ? PAGE_BYTES : GRANULE_BYTES;
        struct mapping mapping;
        OK(source.ops->pin(&source, sizes[i / 2], alignment, &mapping));
        ck_assert_uint_eq(padding_to(mapping.base, alignment), 0);
        ck_assert_uint_eq(mapping.size, sizes[i / 2]);
        ck_assert(mapping.base + sizes[i / 2] <= (char *)mapping.raw + mapping.raw_size);
        ck_assert_int_eq(mapping.device_base != NULL, kinds[_i] != SOURCE_PAGEABLE);
        memset(mapping.base, 1, sizes[i / 2]);
        OK(source.ops->unpin(&source, &mapping));
    }
    pp_source_close(&source);
}

TEST(more_than_the_address_space_is_no_memory)
{
    struct source source;
    struct mapping mapping;
    open_source(&source, SOURCE_PAGEABLE);
    EXPECT(PINPOOL_ERR_NO_MEMORY, source.ops->pin(&source, (size_t)1 << 60, PAGE_BYTES, &mapping));
    EXPECT_MESSAGE("host memory");
}

TEST(registering_works_without_huge_pages_and_on_one_processor)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    ck_assert_int_eq(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), 0);
    void *device = new_device_memory(64 * MIB);
    size_t before = resident_bytes();
    void *block = new_block(new_pool("source=register"), 64 * MIB);
    ck_assert_uint_ge(resident_bytes(), before + 60 * MIB);
    CUDA(cudaMemcpy(device, memset(block, 3, 64 * MIB), 64 * MIB, cudaMemcpyHostToDevice));
    ck_assert(device_bytes_are(device, 64 * MIB, 3));
}

TEST(the_default_source_is_hostalloc_and_auto_says_what_it_picked)
{
    pinpool_pool *pool;
    OK(pinpool_default(NULL, &pool));
    ck_assert_str_eq(description_of(pool).source, "hostalloc");
    ck_assert_str_eq(description_of(new_pool("source=auto")).source, "shared");
}

static const struct driver {
    const char *lacks;
    const char *best;
    const char *refused;
    const char *reason;
} drivers[] = {
    {"vmm", "shared", "source=vmm", "no virtual memory management on GPU 0"},
    {"host_numa", "shared", "source=vmm", "12.2"},
    {"register", "hostalloc", "source=register", "no cudaHostRegister"},
    {"vmm,register", "hostalloc", "source=register", "source=auto"},
};

SIM_TEST_EACH(a_source_that_the_driver_lacks_is_refused_or_passed_over, drivers)
{
    setenv("PINPOOL_SIM_LACKS", drivers[_i].lacks, 1);
    pinpool_pool *pool;
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_create(drivers[_i].refused, &pool));
    EXPECT_MESSAGE(drivers[_i].reason);
    pool = new_pool("source=auto");
    ck_assert_str_eq(description_of(pool).source, drivers[_i].best);
    ck_assert(!sim->has_context(0));
    memset(new_block(pool, MIB), 1, MIB);
}

TEST(without_a_gpu_auto_is_pageable)
{
    hide_gpus();
    pinpool_pool *pool = new_pool("source=auto");
    ck_assert_str_eq(description_of(pool).source, "pageable");
    free_one_on(pool, MIB, NULL);
    EXPECT(PINPOOL_ERR_NO_DEVICE, pinpool_create("source=auto,device=0", &pool));
}

TEST(on_auto_cuda_gives_a_blocks_own_device_address)
{
    char *block = new_block(new_pool("source=auto"), MIB);
    void *mapped;
    CUDA(cudaHostGetDevicePointer(&mapped, block + 4096, 0));
    ck_assert_ptr_eq(mapped, block + 4096);
}
