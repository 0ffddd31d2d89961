/* A staged copy that waits for its stream. */
#include "pool/pool.h"
#include "stage/support.h"

static pinpool_pool *pool;
static cudaStream_t stream;
static void *device;
static char *host;
static pinpool_status result;

static const struct {
    size_t earlier_upload;
    size_t size;
    bool is_download;
    bool has_interrupt;
} waits[] = {
    {MIB, MIB, false, false},   /* for the earlier upload */
    {0, 8 * MIB, false, false}, /* for a slice */
    {0, MIB, true, false},
    {0, MIB, false, true},
};

static int never(void *unused)
{
    (void)unused;
    return 0;
}

static void *copy(void *index)
{
    int i = *(int *)index;
    pinpool_set_interrupt(waits[i].has_interrupt ? never : NULL, NULL);
    result = waits[i].is_download ? pinpool_download(pool, host, device, waits[i].size, stream)
                                  : pinpool_upload(pool, device, host, waits[i].size, stream);
    return NULL;
}

SIM_TEST_EACH(a_waiting_copy_keeps_its_pool_and_can_be_cancelled, waits)
{
    pool = new_pool("min_staged=0,stage_threads=2,stage_slice=256K,reserve=4M");
    device = new_device_memory(8 * MIB);
    host = new_bytes(8 * MIB, 1);
    stream = new_stopped_stream();
    OK(pinpool_upload(pool, device, host, waits[_i].earlier_upload, stream));
    int index = _i;
    pthread_t thread = start_thread(copy, &index);
    while (pool->long_calls == 0)
        sleep_ms(1);
    sleep_ms(30);
    EXPECT(PINPOOL_ERR_BUSY, pinpool_destroy(pool));
    OK(pinpool_cancel_waits(pool));
    join_thread(thread);
    ck_assert_int_eq(result, PINPOOL_ERR_CANCELLED);
    resume_and_finish(stream);
    OK(pinpool_upload(pool, device, host, 8 * MIB, stream));
    ck_assert(device_has(device, host, 8 * MIB, stream));
}
