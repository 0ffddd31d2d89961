/* The program's own memory, pinned where it is. */
#include "support/child.h"
#include "support/fixtures.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <pinpool/report.h>
#include <pinpool/stage.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/vfs.h>
#include <unistd.h>

static pinpool_pool *pool;

static char *new_pages(size_t size, int sharing)
{
    char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(pages, MAP_FAILED);
    return memset(pages, 5, size);
}

static bool is_pinned(const void *memory)
{
    struct cudaPointerAttributes attributes;
    CUDA(cudaPointerGetAttributes(&attributes, memory));
    return attributes.type == cudaMemoryTypeHost;
}

static const struct {
    size_t offset;
    size_t size;
    int sharing;
} ranges[] = {{0, 1, MAP_PRIVATE},
              {4095, 2, MAP_PRIVATE},
              {123, 5 * MIB + 7, MAP_PRIVATE},
              {64, 3 * MIB, MAP_SHARED}};

TEST_EACH(any_range_is_pinned_found_and_counted_until_it_is_unregistered, ranges)
{
    pool = new_pool(NULL);
    size_t size = ranges[_i].size;
    char *memory = new_pages(6 * MIB, ranges[_i].sharing) + ranges[_i].offset;
    OK(pinpool_register(pool, memory, size, 0));
    pinpool_block found;
    OK(pinpool_lookup(memory + size - 1, &found, sizeof found));
    ck_assert(found.base == memory && found.size == size && found.pool == pool && found.device_ptr);
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_lookup(memory + size, &found, sizeof found));
    ck_assert(is_pinned(memory) && all_bytes_are(memory, size, 5));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes,
                      round_up(ranges[_i].offset + size, source_is("vmm") ? 2 * MIB : 4 * KIB));
    EXPECT(PINPOOL_ERR_BUSY, pinpool_destroy(pool));
    EXPECT_MESSAGE("unregister");
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_free(memory));
    EXPECT_MESSAGE("pinpool_unregister");
    OK(pinpool_unregister(memory));
    ck_assert(!is_pinned(memory) && stats_of(pool).pinned_bytes == 0);
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_record(memory, NULL));
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_unregister(memory));
}

TEST(neighbours_share_a_page_but_no_byte)
{
    pool = new_pool("max_pinned=2M");
    char *page = new_pages(8 * KIB, MAP_PRIVATE);
    for (size_t i = 1; i < 30; i++)
        OK(pinpool_register(pool, page + 100 * i, 100, 0));
    const size_t overlaps[][2] = {{0, 101}, {2999, 50}, {0, 8 * KIB}, {150, 1}, {100, 100}};
    for (size_t i = 0; i < ARRAY_LENGTH(overlaps); i++) {
        EXPECT(PINPOOL_ERR_INVALID,
               pinpool_register(pool, page + overlaps[i][0], overlaps[i][1], 0));
        EXPECT_MESSAGE("overlap");
    }
    EXPECT(PINPOOL_ERR_UNKNOWN_POINTER, pinpool_unregister(page + 101));
    for (size_t i = 1; i < 30; i++) {
        pinpool_block found;
        OK(pinpool_lookup(page + 100 * i + 99, &found, sizeof found));
        OK(pinpool_unregister(found.base));
    }
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
}

static void expect_refusal(void *memory, size_t size, unsigned flags, const char *cause)
{
    size_t before = stats_of(pool).pinned_bytes;
    EXPECT(PINPOOL_ERR_INVALID, pinpool_register(pool, memory, size, flags));
    EXPECT_MESSAGE(cause);
    ck_assert(stats_of(pool).pinned_bytes == before && cudaGetLastError() == cudaSuccess);
}

TEST(what_cannot_be_pinned_is_a_clear_error)
{
    pool = new_pool(NULL);
    char *pages = new_pages(MIB, MAP_PRIVATE);
    expect_refusal(NULL, 1, 0, "no range");
    expect_refusal(pages, 0, 0, "no range");
    expect_refusal(pages, SIZE_MAX, 0, "no range");
    expect_refusal(pages, 1, 2, "flags");
    expect_refusal((char *)new_block(pool, KIB) + 1, 10, 0, "overlap");
    CUDA(cudaHostRegister(pages, 100, 0));
    expect_refusal(pages + 99, 100, 0, "overlap");
    CUDA(cudaHostUnregister(pages));
    ck_assert_int_eq(mprotect(pages + 4 * KIB, 4 * KIB, PROT_READ), 0);
    expect_refusal(pages, MIB, 0, "read-only");
    ck_assert_int_eq(mprotect(pages + 4 * KIB, 4 * KIB, PROT_NONE), 0);
    expect_refusal(pages, MIB, PINPOOL_REGISTER_READ_ONLY, "not readable");
    ck_assert_int_eq(munmap(pages + 4 * KIB, 4 * KIB), 0);
    expect_refusal(pages, MIB, 0, "not mapped");
    OK(pinpool_unregister(NULL));
}

TEST(a_shared_file_is_pinned_for_writing_only_if_it_lies_in_memory)
{
    pool = new_pool(NULL);
    char path[] = "mapped-XXXXXX";
    int file = mkstemp(path);
    struct statfs system;
    ck_assert(file >= 0 && ftruncate(file, MIB) == 0 && fstatfs(file, &system) == 0);
    void *mapped = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    pinpool_status status = pinpool_register(pool, mapped, MIB, 0);
    unlink(path);
    close(file);
    EXPECT(system.f_type == TMPFS_MAGIC ? PINPOOL_OK : PINPOOL_ERR_INVALID, status);
    if (status != PINPOOL_OK) {
        EXPECT_MESSAGE(path);
        OK(pinpool_register(pool, mapped, MIB, PINPOOL_REGISTER_READ_ONLY));
    }
    OK(pinpool_unregister(mapped));
}

static const int protections[] = {PROT_READ | PROT_WRITE, PROT_READ};

/* As safetensors maps its files. */
TEST_EACH(a_private_mapping_of_a_file_is_never_pinned_as_read_only, protections)
{
    pool = new_pool(NULL);
    char path[] = "mapped-XXXXXX";
    int file = mkstemp(path);
    ck_assert(file >= 0 && unlink(path) == 0 &&
              write(file, new_pages(MIB, MAP_PRIVATE), MIB) == MIB);
    char *mapped = mmap(NULL, MIB, protections[_i], MAP_PRIVATE, file, 0);
    OK(pinpool_register(pool, mapped + 9, MIB - 9, PINPOOL_REGISTER_READ_ONLY));
    void *device = new_device_memory(MIB);
    CUDA(cudaMemcpy(device, mapped + 9, MIB - 9, cudaMemcpyHostToDevice));
    ck_assert(is_pinned(mapped + 9) && device_bytes_are(device, MIB - 9, 5));
    ck_assert_int_eq(pread(file, mapped, 1, 0), protections[_i] & PROT_WRITE ? 1 : -1);
    OK(pinpool_unregister(mapped + 9));
    ck_assert_int_eq(mprotect(mapped, 4 * KIB, protections[1 - _i]), 0);
    expect_refusal(mapped, MIB, PINPOOL_REGISTER_READ_ONLY, "each by itself");
    close(file);
}

TEST(an_old_kernel_pins_no_private_page_that_a_fork_could_part)
{
    pool = new_pool(NULL);
    new_block(pool, 1);
    char *private = new_pages(MIB, MAP_PRIVATE), *shared = new_pages(MIB, MAP_SHARED);
    ck_assert_int_ge(personality(UNAME26), 0); /* which makes uname say 2.6 */
    ck_assert_int_eq(madvise(private, MIB / 2, MADV_DONTFORK), 0);
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_register(pool, private, MIB, 0));
    EXPECT_MESSAGE("before Linux 5.12");
    OK(pinpool_register(pool, private, MIB / 2, 0));
    OK(pinpool_register(pool, private + MIB / 2, MIB / 2, PINPOOL_REGISTER_READ_ONLY));
    OK(pinpool_register(pool, shared, MIB, 0));
    OK(pinpool_unregister(private));
    OK(pinpool_unregister(private + MIB / 2));
    OK(pinpool_unregister(shared));
}

TEST(it_shares_the_budget_with_blocks)
{
    pool = new_pool("max_pinned=8M");
    char *memory = new_pages(10 * MIB, MAP_PRIVATE);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_register(pool, memory, 10 * MIB, 0));
    void *block = must_alloc(pool, 6 * MIB);
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_register(pool, memory, 6 * MIB, 0));
    EXPECT_MESSAGE("a registration of");
    OK(pinpool_free(block));
    OK(pinpool_register(pool, memory, 6 * MIB, 0));
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 4 * MIB, &block));
    OK(pinpool_unregister(memory));
    OK(pinpool_free(must_alloc(pool, 8 * MIB)));
    ck_assert_uint_le(stats_of(pool).peak_pinned_bytes, 8 * MIB);
}

static const bool either[] = {false, true};

TEST_EACH(unregistering_waits_for_a_copy_that_took_no_slice, either)
{
    pool = new_pool("min_staged=1M");
    char *memory = new_pages(5 * MIB, MAP_PRIVATE) + 3;
    void *device = new_device_memory(4 * MIB);
    OK(pinpool_register(pool, memory, 4 * MIB, 0));
    cudaStream_t stream = new_stopped_stream();
    if (either[_i]) {
        pinpool_copy copy = {device, memory, 4 * MIB};
        OK(pinpool_upload_batch(pool, &copy, 1, PINPOOL_COPY_ASYNC, stream));
    } else {
        CUDA(cudaMemcpyAsync(device, memory, 4 * MIB, cudaMemcpyHostToDevice, stream));
        OK(pinpool_record(memory + MIB, stream));
    }
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_wait(memory, 0));
    char *report;
    OK(pinpool_report(pool, PINPOOL_REPORT_JSON, &report));
    free(report);
    pthread_t resumer = resume_later();
    OK(pinpool_unregister(memory));
    memset(memory, 6, 4 * MIB);
    join_thread(resumer);
    CUDA(cudaStreamSynchronize(stream));
    ck_assert(device_bytes_are(device, 4 * MIB, 5) && stats_of(pool).total_blocks == 0);
}

static int always(void *unused)
{
    return unused == NULL;
}

TEST(it_stays_registered_after_an_interrupt_and_while_a_graph_holds_it)
{
    pool = new_pool(NULL);
    char *memory = new_pages(MIB, MAP_PRIVATE);
    OK(pinpool_register(pool, memory, MIB, 0));
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_record(memory, stream));
    pinpool_set_interrupt(always, NULL);
    EXPECT(PINPOOL_ERR_CANCELLED, pinpool_unregister(memory));
    pinpool_set_interrupt(NULL, NULL);
    resume_and_finish(stream);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_record(memory, stream));
    cudaGraph_t graph = end_capture(stream);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_unregister(memory));
    ck_assert(is_pinned(memory));
    CUDA(cudaGraphDestroy(graph));
    OK(pinpool_unregister(memory));
}

TEST(neither_call_breaks_a_capture)
{
    pool = new_pool(NULL);
    char *memory = new_pages(MIB, MAP_PRIVATE);
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(pinpool_register(pool, memory, MIB, 0));
    OK(pinpool_unregister(memory));
    CUDA(cudaGraphDestroy(end_capture(stream)));
}

SIM_TEST(a_refusal_of_the_drivers_loses_nothing)
{
    pool = new_pool(NULL);
    char *memory = new_pages(MIB, MAP_PRIVATE);
    sim->fail_call("cudaHostRegister", 1, cudaErrorNotSupported);
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_register(pool, memory, MIB, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
    OK(pinpool_register(pool, memory, MIB, 0));
    sim->fail_call("cudaHostUnregister", 1, cudaErrorUnknown);
    EXPECT(PINPOOL_ERR_CUDA, pinpool_unregister(memory));
    OK(pinpool_unregister(memory));
}

SIM_TEST(a_use_that_cannot_be_followed_is_waited_for_with_all_others)
{
    pool = new_pool(NULL);
    char *memory = new_pages(MIB, MAP_PRIVATE);
    void *device = new_device_memory(MIB);
    OK(pinpool_register(pool, memory, MIB, 0));
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemcpyAsync(device, memory, MIB, cudaMemcpyHostToDevice, stream));
    sim->fail_call("cuEventRecord", 1, cudaErrorUnknown);
    EXPECT(PINPOOL_ERR_CUDA, pinpool_record(memory, stream));
    pthread_t resumer = resume_later();
    OK(pinpool_unregister(memory));
    memset(memory, 6, MIB);
    join_thread(resumer);
    ck_assert(device_bytes_are(device, MIB, 5));
}

static void read_and_unregister(void *memory)
{
    uint64_t calls = cuda_calls();
    REQUIRE(all_bytes_are(memory, MIB, 5));
    EXPECT(PINPOOL_ERR_FORKED, pinpool_record(memory, NULL));
    if (SANITIZED) /* whose malloc is not safe to use after a fork beside other threads */
        return;
    OK(pinpool_unregister(memory));
    pinpool_pool *own;
    OK(pinpool_create("source=pageable", &own));
    OK(pinpool_register(own, memory, MIB, 0));
    REQUIRE(cuda_calls() == calls);
}

static atomic_bool stopping;

static void *keep_registering(void *memory)
{
    while (!stopping) {
        OK(pinpool_register(pool, memory, 100, 0));
        OK(pinpool_record(memory, NULL));
        OK(pinpool_unregister(memory));
    }
    return NULL;
}

TEST(a_fork_may_come_while_other_threads_register)
{
    pool = new_pool(NULL);
    char *memory = new_pages(2 * MIB, MAP_PRIVATE);
    OK(pinpool_register(pool, memory, MIB, 0));
    pthread_t threads[] = {start_thread(keep_registering, memory + MIB),
                           start_thread(keep_registering, memory + MIB + 100)};
    for (int i = 0; i < 30; i++)
        run_in_child(read_and_unregister, memory);
    stopping = true;
    join_thread(threads[0]);
    join_thread(threads[1]);
    OK(pinpool_unregister(memory));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
}

TEST(a_pageable_pool_follows_it_with_no_gpu)
{
    hide_gpus();
    pool = new_pool("source=pageable");
    char *memory = new_pages(MIB, MAP_PRIVATE);
    OK(pinpool_register(pool, memory, MIB, 0));
    OK(pinpool_record(memory, NULL));
    OK(pinpool_unregister(memory));
}

TEST(a_block_that_is_not_pinned_can_be_pinned_in_place)
{
    pool = new_pool(NULL);
    char *block = new_block(new_pool("source=pageable"), MIB);
    EXPECT(PINPOOL_ERR_INVALID, pinpool_register(pool, block + 1, MIB, 0));
    OK(pinpool_register(pool, block, MIB, 0));
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_record(block + 9, stream));
    pthread_t resumer = resume_later();
    OK(pinpool_unregister(block));
    CUDA(cudaStreamQuery(stream));
    join_thread(resumer);
}
