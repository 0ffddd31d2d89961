/* A user's program that includes no CUDA header. It is both C99 and C++. */
#include <pinpool.h>
#include <pinpool/channel.h>
#include <pinpool/stage.h>
#include <stdio.h>

int main(void)
{
    pinpool_pool *pool;
    void *block;
    if (pinpool_create("source=pageable", &pool) ||
        pinpool_alloc_ex(pool, 100, 0, PINPOOL_WAIT_FOREVER, &block) ||
        pinpool_upload(pool, NULL, block, 0, NULL) || pinpool_channel_destroy(NULL) ||
        pinpool_free_async(block, NULL) || pinpool_destroy(pool)) {
        puts(pinpool_last_error());
        return 1;
    }
    puts(pinpool_version());
    return 0;
}
