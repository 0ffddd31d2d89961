/* Takes the default pool to its budget, and prints a report: workload text|json destroy|exit */
#include "support/expect.h"

#include <pinpool/report.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sem_t resumed;

static void hold_stream(void *unused)
{
    (void)unused;
    while (sem_wait(&resumed) != 0) {
    }
}

int main(int count, char **arguments)
{
    REQUIRE(count == 3 && sem_init(&resumed, 0, 0) == 0);
    pinpool_pool *pool;
    cudaStream_t stream;
    void *small;
    void *large;
    char *text;
    OK(pinpool_default("max_pinned=2M", &pool));
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(pinpool_alloc(pool, 100, &small));
    OK(pinpool_alloc(pool, MIB, &large));
    CUDA(cudaLaunchHostFunc(stream, hold_stream, NULL));
    OK(pinpool_free_async(large, stream));
    EXPECT(PINPOOL_ERR_TIMEOUT, pinpool_alloc_ex(pool, MIB, 0, 50, &large));
    bool json = strcmp(arguments[1], "json") == 0;
    OK(pinpool_report(pool, json ? PINPOOL_REPORT_JSON : PINPOOL_REPORT_TEXT, &text));
    REQUIRE(fputs(text, stdout) >= 0 && sem_post(&resumed) == 0);
    free(text);
    CUDA(cudaStreamSynchronize(stream));
    CUDA(cudaStreamDestroy(stream));
    if (strcmp(arguments[2], "destroy") == 0) {
        OK(pinpool_free(small));
        OK(pinpool_shutdown());
    }
    return 0;
}
