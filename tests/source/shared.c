/* Shared huge pages, and choosing between them and cudaHostAlloc. */
#include "support/fixtures.h"

#include <dirent.h>
#include <errno.h>
#include <pinpool/lazy.h>
#include <pinpool/report.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { COLLAPSE = 25 };

static _Atomic int collapses;
static long collapse_ms = -1; /* or it is the kernel's */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
int __real_madvise(void *address, size_t size, int advice);
int __wrap_madvise(void *address, size_t size, int advice);

int __wrap_madvise(void *address, size_t size, int advice)
{
    collapses += advice == COLLAPSE;
    if (advice != COLLAPSE || collapse_ms < 0)
        return __real_madvise(address, size, advice);
    sleep_ms(collapse_ms);
    errno = ENOMEM;
    return -1;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void expect_copies_from(void *block, size_t size)
{
    void *device = new_device_memory(size);
    CUDA(cudaMemcpy(device, memset(block, 3, size), size, cudaMemcpyHostToDevice));
    ck_assert(device_bytes_are(device, size, 3));
}

TEST(huge_pages_that_are_slow_to_come_are_given_up_for_a_while)
{
    pinpool_pool *pool = new_pool("source=shared");
    collapse_ms = 100;
    expect_copies_from(new_block(pool, 128 * MIB), 128 * MIB);
    int first = collapses;
    ck_assert(first >= 1 && first <= 16); /* one for each thread */
    new_block(pool, 128 * MIB);
    ck_assert_int_eq(collapses, first);
}

TEST(huge_pages_are_asked_for_again_after_that)
{
    pinpool_pool *pool = new_pool("source=shared");
    collapse_ms = 5;
    for (int i = 0; i < 300 && collapses < 2; i++) {
        OK(pinpool_free(must_alloc(pool, 2 * MIB)));
        OK(pinpool_trim(pool, 0));
    }
    ck_assert_int_eq(collapses, 2);
}

static const char *const sharing[] = {"source=shared", "source=shared_or_hostalloc"};

TEST_EACH(a_child_shares_it_and_keeps_a_lazy_block, sharing)
{
    pinpool_pool *pool = new_pool(sharing[_i]);
    void *block;
    int go[2], status;
    OK(pinpool_lazy_alloc(pool, MIB, &block));
    ck_assert_int_eq(pipe(go), 0);
    pid_t child = fork();
    if (child == 0)
        _exit(read(go[0], &status, 1) != 1 || !all_bytes_are(block, MIB, 7));
    memset(block, 7, MIB);
    OK(pinpool_lazy_free(block, NULL, 0));
    memset(new_block(pool, MIB), 8, MIB);
    ck_assert(write(go[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
}

static size_t open_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    size_t count = 0;
    ck_assert_ptr_nonnull(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

TEST(a_chunk_needs_no_descriptor_and_is_no_file)
{
    pinpool_pool *pool = new_pool("source=shared");
    new_block(pool, 2 * MIB);
    size_t before = open_descriptors();
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}), 0);
    for (int i = 0; i < 8; i++)
        new_block(pool, 8 * MIB);
    ck_assert_uint_eq(open_descriptors(), before);
}

static void expect_source(pinpool_pool *pool, const char *source, const char *reason)
{
    ck_assert_str_eq(description_of(pool).source, source);
    ck_assert_ptr_nonnull(strstr(description_of(pool).source_reason, reason));
    for (int is_json = 0; is_json < 2; is_json++) {
        char *report;
        OK(pinpool_report(pool, is_json ? PINPOOL_REPORT_JSON : PINPOOL_REPORT_TEXT, &report));
        ck_assert(strstr(report, source) && strstr(report, reason));
        free(report);
    }
}

static const char *const drivers[][3] = {
    {"", "shared", "registers memory at its host address"},
    {"register", "hostalloc", "does not allow"},
    {"host_pointers", "hostalloc", "cannot use registered memory"},
};

SIM_TEST_EACH(the_first_pin_chooses_by_what_the_driver_can_do, drivers)
{
    setenv("PINPOOL_SIM_LACKS", drivers[_i][0], 1);
    uint64_t calls = cuda_calls();
    pinpool_pool *pool = new_pool("source=shared_or_hostalloc");
    ck_assert_ptr_nonnull(strstr(description_of(pool).source_reason, "nothing is pinned yet"));
    ck_assert_uint_eq(cuda_calls(), calls);
    expect_copies_from(new_block(pool, MIB), MIB);
    expect_source(pool, drivers[_i][1], drivers[_i][2]);
}

static const int errors[] = {cudaErrorMemoryAllocation, cudaErrorNotPermitted,
                             cudaErrorInvalidValue, cudaErrorOperatingSystem, cudaErrorUnknown};

SIM_TEST_EACH(any_failure_to_register_changes_to_hostalloc, errors)
{
    pinpool_pool *pool = new_pool("source=shared_or_hostalloc");
    void *registered = must_alloc(pool, 2 * MIB);
    sim->fail_call("cudaHostRegister", 1, errors[_i]);
    void *allocated = must_alloc(pool, 4 * MIB);
    CUDA(cudaGetLastError());
    expect_copies_from(allocated, 4 * MIB);
    expect_source(pool, "hostalloc", "has failed");
    OK(pinpool_free(registered));
    OK(pinpool_free(allocated));
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
}

SIM_TEST(a_shortage_that_hits_both_changes_nothing)
{
    pinpool_pool *pool = new_pool("source=shared_or_hostalloc");
    sim->fail_call("cudaHostRegister", 1, cudaErrorMemoryAllocation);
    sim->fail_call("cudaHostAlloc", 1, cudaErrorMemoryAllocation);
    new_block(pool, MIB);
    ck_assert_str_eq(description_of(pool).source, "shared");
}

TEST(a_bindings_default_pool_chooses_unless_a_source_is_named)
{
    pinpool_pool *pool, *again;
    OK(pinpool_lazy_default("arenas=3", &pool));
    ck_assert_str_eq(description_of(pool).source, "shared");
    OK(pinpool_default("arenas=3", &again));
    OK(pinpool_default("arenas=3,source=shared", &again));
    ck_assert_ptr_eq(again, pool);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_lazy_default("arenas=3,source=hostalloc", &again));
    OK(pinpool_shutdown());
    OK(pinpool_default("arenas=3", &pool));
    OK(pinpool_lazy_default("arenas=3", &pool));
    ck_assert_str_eq(description_of(pool).source, "hostalloc");
    OK(pinpool_shutdown());
    OK(pinpool_lazy_default("fork=exclude", &pool));
    ck_assert_str_eq(description_of(pool).source, "register");
    OK(pinpool_shutdown());
    setenv("PINPOOL_CONF", "source=hostalloc", 1);
    OK(pinpool_lazy_default(NULL, &pool));
    ck_assert_str_eq(description_of(pool).source, "hostalloc");
    ck_assert_ptr_null(description_of(pool).source_reason);
}
