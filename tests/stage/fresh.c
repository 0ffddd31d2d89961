/* Downloads into memory that was never touched. */
#include "base/files.h"
#include "base/mappings.h"
#include "stage/support.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROOM (40 * MIB)

static char *room;
static char *expected;

static size_t resident_in_room(void)
{
    return pp_mappings_resident_bytes(room, ROOM, (size_t)getpagesize());
}

static void map_room(void)
{
    room = mmap(NULL, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(room != MAP_FAILED);
}

static void download(size_t offset, size_t size)
{
    void *device = new_device_memory(size);
    expected = new_bytes(size, offset);
    CUDA(cudaMemcpy(device, expected, size, cudaMemcpyHostToDevice));
    OK(pinpool_download(new_pool("stage_threads=3"), room + offset, device, size, NULL));
    ck_assert(memcmp(room + offset, expected, size) == 0);
}

static const size_t ranges[][2] = {
    {0, ROOM}, {3 * MIB + 77, 17 * MIB}, {MIB - 1, MIB + 2}, {8 * MIB, 8 * MIB}};

/* Where the system always gives huge pages, a plain copy takes the same ones. */
TEST_EACH(no_more_becomes_resident_than_with_a_plain_copy_now_or_later, ranges)
{
    size_t offset = ranges[_i][0];
    size_t size = ranges[_i][1];
    map_room();
    memset(room + offset, 1, size);
    size_t plain = resident_in_room();
    REQUIRE(madvise(room, ROOM, MADV_DONTNEED) == 0);
    room[offset + size / 2] = 1;
    size_t sparse = resident_in_room();
    REQUIRE(madvise(room, ROOM, MADV_DONTNEED) == 0);
    download(offset, size);
    ck_assert_uint_le(resident_in_room(), plain);
    ck_assert(all_bytes_are(room, offset, 0) &&
              all_bytes_are(room + offset + size, ROOM - offset - size, 0));
    REQUIRE(madvise(room, ROOM, MADV_DONTNEED) == 0);
    room[offset + size / 2] = 1;
    ck_assert_uint_le(resident_in_room(), sparse);
}

/* TSan does not follow mremap. */
TEST_EACH_WITH(NO_SANITIZER, the_mapping_can_still_grow, ranges)
{
    map_room();
    download(ranges[_i][0], ranges[_i][1]);
    char *grown = mremap(room, ROOM, 2 * ROOM, MREMAP_MAYMOVE);
    ck_assert(grown != MAP_FAILED && memcmp(grown + ranges[_i][0], expected, ranges[_i][1]) == 0);
}

TEST_WITH(NO_SANITIZER, a_mapping_that_is_opened_bit_by_bit_can_still_grow)
{
    map_room();
    REQUIRE(mprotect(room + ROOM / 2, ROOM / 2, PROT_NONE) == 0);
    download(77, 9 * MIB);
    REQUIRE(mprotect(room + ROOM / 2, ROOM / 2, PROT_READ | PROT_WRITE) == 0);
    ck_assert(mremap(room, ROOM, 2 * ROOM, MREMAP_MAYMOVE) != MAP_FAILED);
}

static void note_advice(char *line, void *has_advice)
{
    static bool is_room;
    if (*line < 'A' || *line > 'Z')
        is_room = strtoull(line, NULL, 16) == (uintptr_t)room;
    *(bool *)has_advice |= is_room && strstr(line, "VmFlags:") && strstr(line, " hg");
}

TEST(the_programs_own_advice_stays)
{
    map_room();
    room += padding_to(room + 1, 2 * MIB) + 1;
    (void)madvise(room, 8 * MIB, MADV_HUGEPAGE);
    bool had_advice = false, has_advice = false;
    pp_read_lines(note_advice, &had_advice, "/proc/self/smaps");
    download(0, 8 * MIB);
    pp_read_lines(note_advice, &has_advice, "/proc/self/smaps");
    ck_assert(has_advice == had_advice);
}

TEST_WITH(NO_SANITIZER, many_targets_in_one_mapping_leave_it_whole)
{
    enum { PIECES = 40 };
    map_room();
    char *device = new_device_memory(ROOM);
    CUDA(cudaMemset(device, 3, ROOM));
    pinpool_copy pieces[PIECES];
    for (size_t i = 0, at = 0; i < PIECES; at += pieces[i++].size)
        pieces[i] = (pinpool_copy){room + at, device + at, i % 10 ? 513 * KIB : 5 * MIB + 1};
    OK(pinpool_download_batch(new_pool("stage_threads=3"), pieces, PIECES, 0, NULL));
    ck_assert(all_bytes_are(room, 4 * (5 * MIB + 1) + 36 * (513 * KIB), 3));
    ck_assert(mremap(room, ROOM, 2 * ROOM, MREMAP_MAYMOVE) != MAP_FAILED);
}

TEST(a_target_may_span_mappings)
{
    map_room();
    REQUIRE(madvise(room + 5 * MIB, 11 * MIB, MADV_DONTFORK) == 0);
    download(MIB + 1, 30 * MIB);
}

static void open_page(int number, siginfo_t *fault, void *unused)
{
    (void)number, (void)unused;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    mprotect((char *)fault->si_addr - (uintptr_t)fault->si_addr % page, page,
             PROT_READ | PROT_WRITE);
}

TEST_WITH(NO_SANITIZER, the_program_handles_faults_in_its_memory_on_any_thread)
{
    map_room();
    REQUIRE(mprotect(room, ROOM, PROT_NONE) == 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = open_page, .sa_flags = SA_SIGINFO},
              NULL);
    download(0, 16 * MIB);
}
