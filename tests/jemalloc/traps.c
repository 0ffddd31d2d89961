/* The ways in which jemalloc, left to itself, would misuse pinned memory. */
#include "jemalloc/support.h"

#include <stdio.h>
#include <stdlib.h>

TEST(metadata_stays_out_of_the_pool_and_growth_is_exact)
{
    set_up(NULL, 4);
    ck_assert_uint_eq(stats_of(pool).total_blocks, 0);
    void *objects[40];
    for (size_t i = 0; i < ARRAY_LENGTH(objects); i++)
        objects[i] = must_get(MIB);
    /* jemalloc pads a large object by a page. */
    ck_assert_uint_eq(stats_of(pool).live_bytes, ARRAY_LENGTH(objects) * (MIB + 4 * KIB));
    for (size_t i = 0; i < ARRAY_LENGTH(objects); i++)
        OK(pinpool_jemalloc_free(objects[i]));
}

/* A page that was advised away would read as zeros, and no longer be the one that the GPU sees. */
TEST(a_purge_leaves_the_pages_alone_and_the_last_piece_frees_the_block)
{
    set_up(NULL, 1);
    char *whole = memset(must_get(MIB), 7, MIB);
    OK(pinpool_jemalloc_free(whole));
    void *part = must_get(100 * KIB);
    OK(pinpool_jemalloc_trim(allocator));
    ck_assert_uint_eq(stats_of(pool).total_blocks, 1);
    ck_assert(is_pinned(whole + MIB / 2) && all_bytes_are(whole + MIB / 2, MIB / 2, 7));
    OK(pinpool_jemalloc_free(part));
    OK(pinpool_jemalloc_trim(allocator));
    ck_assert_uint_eq(stats_of(pool).live_bytes, 0);
}

TEST(the_purged_rest_of_a_block_is_used_again)
{
    set_up("max_pinned=64M", 1);
    void *kept[200];
    for (size_t i = 0; i < ARRAY_LENGTH(kept); i++) {
        if (i < 8)
            OK(pinpool_jemalloc_free(must_get(6 * MIB)));
        kept[i] = memset(must_get(128 * KIB), (int)i, 128 * KIB);
        OK(pinpool_jemalloc_trim(allocator));
    }
    for (size_t i = 0; i < ARRAY_LENGTH(kept); i++) {
        REQUIRE(all_bytes_are(kept[i], 128 * KIB, (int)i));
        OK(pinpool_jemalloc_free(kept[i]));
    }
}

static void free_object(void *object)
{
    OK(pinpool_jemalloc_free(object));
}

/* A jemalloc that is built for pages of 64 KiB, as on Arm, asks so for every extent. */
TEST(the_purged_rest_is_used_again_at_a_larger_alignment)
{
    set_up("source=vmm", 1);
    int flags;
    OK(pinpool_jemalloc_flags(allocator, &flags));
    OK(pinpool_jemalloc_free(must_get(MIB)));
    void *parts[] = {must_get(56 * KIB), must_get(64 * KIB)}; /* 128 KiB with their padding */
    OK(pinpool_jemalloc_trim(allocator));
    flags = (flags & ~MALLOCX_ALIGN(64)) | MALLOCX_ALIGN(64 * KIB);
    for (size_t blocks = 1; blocks <= 2; blocks++) { /* the second finds the rest misaligned */
        void *object = mallocx(256 * KIB, flags);
        ck_assert(is_pinned(object) && padding_to(object, 64 * KIB) == 0);
        ck_assert_uint_eq(stats_of(pool).total_blocks, blocks);
        defer(free_object, object);
    }
    OK(pinpool_jemalloc_free(parts[0]));
    OK(pinpool_jemalloc_free(parts[1]));
}

TEST(a_record_of_an_inner_address_harms_nothing_else)
{
    set_up(NULL, 1);
    char *object = must_get(KIB);
    cudaStream_t stream = new_stopped_stream();
    OK(pinpool_jemalloc_record(object + 64, stream));
    OK(pinpool_jemalloc_free(object));
    OK(pinpool_jemalloc_trim(allocator));
    void *ordinary[500];
    for (size_t i = 0; i < ARRAY_LENGTH(ordinary); i++)
        ordinary[i] = memset(malloc(256), 17, 256);
    resume_and_finish(stream);
    OK(pinpool_jemalloc_trim(allocator));
    for (size_t i = 0; i < ARRAY_LENGTH(ordinary); i++) {
        REQUIRE(all_bytes_are(ordinary[i], 256, 17));
        free(ordinary[i]);
    }
    /* The page's next use finds the word at rest, and frees it. */
    OK(pinpool_trim(pool, SIZE_MAX));
    ck_assert_ptr_eq(must_get(KIB), object);
    OK(pinpool_jemalloc_free(object));
}

TEST(free_extents_go_back_before_a_huge_object_takes_a_block)
{
    set_up(NULL, 1);
    for (size_t size = MIB; size <= 4 * MIB; size *= 2)
        OK(pinpool_jemalloc_free(must_get(size)));
    ck_assert_uint_le(stats_of(pool).live_bytes, 4 * MIB + 4 * KIB);
}

TEST(the_flags_keep_pinned_and_ordinary_objects_apart)
{
    set_up(NULL, 1);
    int flags;
    OK(pinpool_jemalloc_flags(allocator, &flags));
    for (size_t size = 1; size < 200 * KIB; size = size * 3 / 2 + 1) {
        free(memset(malloc(size), 1, size));
        void *pinned = mallocx(size, flags | MALLOCX_ZERO);
        REQUIRE(is_pinned(pinned) && padding_to(pinned, 64) == 0 && all_bytes_are(pinned, size, 0));
        memset(pinned, 1, size);
        if (size % 2)
            dallocx(pinned, flags);
        else
            OK(pinpool_jemalloc_free_async(pinned, NULL));
        void *ordinary = mallocx(size, 0);
        REQUIRE(!is_pinned(ordinary));
        dallocx(ordinary, 0);
    }
}

static void find_in_stats(void *wanted, const char *text)
{
    if (strstr(text, wanted))
        *(char *)wanted = '\0';
}

TEST(the_arenas_show_in_jemallocs_statistics)
{
    set_up(NULL, 1);
    void *object = must_get(100);
    unsigned arena;
    size_t size = sizeof arena;
    ck_assert_int_eq(mallctl("arenas.lookup", &arena, &size, &object, sizeof object), 0);
    char heading[32];
    (void)snprintf(heading, sizeof heading, "arenas[%u]:", arena);
    malloc_stats_print(find_in_stats, heading, "blxe");
    ck_assert_str_eq(heading, "");
    OK(pinpool_jemalloc_free(object));
}

static pthread_key_t late_key;
static int refusals;

static void allocate_while_exiting(void *object)
{
    OK(pinpool_jemalloc_free(object));
    pinpool_status status = pinpool_jemalloc_alloc(allocator, 100, &object);
    REQUIRE(status == PINPOOL_OK ? is_pinned(object)
                                 : status == PINPOOL_ERR_UNSUPPORTED && !object);
    refusals += status != PINPOOL_OK;
    OK(pinpool_jemalloc_free(object));
}

static void *exit_with_a_destructor(void *unused)
{
    pthread_setspecific(late_key, must_get(100));
    return unused;
}

TEST(a_thread_exit_destructor_never_gets_unpinned_memory)
{
    set_up(NULL, 1);
    pthread_key_create(&late_key, allocate_while_exiting);
    for (int i = 0; i < 5000; i++) /* more threads than jemalloc has caches */
        join_thread(start_thread(exit_with_a_destructor, NULL));
    ck_assert_int_eq(refusals, 5000);
    OK(pinpool_jemalloc_trim(allocator));
    ck_assert_uint_eq(stats_of(pool).live_bytes, 0);
}

static pthread_barrier_t barrier;

static void *stock_a_cache_and_stay(void *unused)
{
    OK(pinpool_jemalloc_free(must_get(100)));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return unused;
}

TEST(destroy_empties_the_caches_of_threads_that_are_still_running)
{
    set_up(NULL, 2);
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t thread = start_thread(stock_a_cache_and_stay, NULL);
    pthread_barrier_wait(&barrier);
    OK(pinpool_jemalloc_destroy(allocator));
    allocator = NULL;
    ck_assert_uint_eq(stats_of(pool).live_bytes, 0);
    pthread_barrier_wait(&barrier);
    join_thread(thread);
}
