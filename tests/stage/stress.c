/* Many callers at once, with odd sizes, on crowded processors. Every byte is checked. */
#include "stage/support.h"

#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#define ROOM (9 * MIB)
enum { CALLERS = 4, PIECES = 12 };

static pinpool_pool *pool;
static atomic_bool is_over;

struct caller {
    uint64_t seed;
    cudaStream_t stream;
    char *device;
    char *bytes; /* twice the room, so that each round takes others */
    char *source;
    char *target;
};

static void copy_somehow(struct caller *caller, bool is_upload, char *host, char *device,
                         size_t size)
{
    char *to = is_upload ? device : host;
    const char *from = is_upload ? host : device;
    pinpool_copy pieces[PIECES];
    pinpool_copy_result result = {0};
    switch (random_below(&caller->seed, 3)) {
    case 0:
        for (size_t i = 0, done = 0; i < PIECES; done += pieces[PIECES - ++i].size)
            pieces[PIECES - 1 - i] = (pinpool_copy){
                to + done, from + done,
                i + 1 < PIECES ? random_below(&caller->seed, (size - done) / 2 + 1) : size - done};
        OK((is_upload ? pinpool_upload_batch : pinpool_download_batch)(pool, pieces, PIECES, 0,
                                                                       caller->stream));
        return;
    case 1:
        if (pinpool_try_copy(pool, to, from, size, 0, caller->stream, &result) <=
            PINPOOL_COPIED_TO_HOST)
            break;
        /* fall through */
    default:
        OK((is_upload ? pinpool_upload : pinpool_download)(pool, to, from, size, caller->stream));
    }
    REQUIRE(result.error == 0);
}

/* Each buffer is spoilt as soon as its call has returned, which a late helper would show. */
static void *go_round(void *argument)
{
    struct caller *caller = argument;
    CUDA(cudaSetDevice(0));
    for (int round = 0; round < (SANITIZED ? 8 : sim ? 40 : 400); round++) {
        size_t size =
            1 + random_below(&caller->seed, (ROOM - 64) >> random_below(&caller->seed, 5));
        const char *expected = caller->bytes + random_below(&caller->seed, ROOM);
        char *device = caller->device + random_below(&caller->seed, 64);
        char *source = memcpy(caller->source + random_below(&caller->seed, 64), expected, size);
        char *target = caller->target + random_below(&caller->seed, 64);
        copy_somehow(caller, true, source, device, size);
        memset(source, 0, size);
        REQUIRE(all_bytes_are(caller->target, ROOM, 7));
        copy_somehow(caller, false, target, device, size);
        REQUIRE(memcmp(target, expected, size) == 0);
        memset(target, 7, size);
    }
    return NULL;
}

/* Waking takes a processor from whatever runs there, in the middle of its work. */
static void *disturb(void *unused)
{
    while (!is_over) {
        usleep(300);
        for (volatile int i = 0; i < 200000; i++) {
        }
    }
    return unused;
}

static const char *const pools[] = {
    "stage_threads=8",
    "stage_threads=4,stage_slice=128K,source=shared",
    "stage_threads=32,max_pinned=8M,source=vmm",
};

TEST_EACH(no_byte_goes_wrong_while_helpers_lose_their_processors, pools)
{
    char options[128];
    (void)snprintf(options, sizeof options, "min_staged=0,%s", pools[_i]);
    pool = new_pool(options);
    cpu_set_t cpus;
    REQUIRE(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    pthread_t threads[CALLERS + 16];
    size_t count = CALLERS + min_size((size_t)CPU_COUNT(&cpus), 16);
    struct caller callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        callers[i] =
            (struct caller){(size_t)_i * CALLERS + i + 1, i == 0 ? NULL : new_stream(),
                            new_device_memory(ROOM),      new_bytes(2 * ROOM, i),
                            new_bytes(ROOM, 0),           memset(new_bytes(ROOM, 0), 7, ROOM)};
    for (size_t i = 0; i < count; i++)
        threads[i] =
            i < CALLERS ? start_thread(go_round, &callers[i]) : start_thread(disturb, NULL);
    for (size_t i = 0; i < count; i++) {
        is_over = i >= CALLERS;
        join_thread(threads[i]);
    }
    OK(pinpool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pinned_bytes, 0);
}
