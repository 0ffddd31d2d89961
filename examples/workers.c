/*
 * A loader with worker processes. Each fills batches straight into pinned memory, and sends their
 * tokens down a pipe. The parent copies each batch to the GPU, and never touches its bytes.
 */
#include <cuda_runtime_api.h>
#include <pinpool/channel.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ; /* NOLINT(readability-redundant-declaration): only with _GNU_SOURCE */

enum { WORKERS = 4, BATCHES = 32, BATCH_BYTES = 1 << 20 };

struct message {
    pinpool_token token;
    size_t index;
};

static void check(bool failed, const char *reason)
{
    if (failed) {
        (void)fprintf(stderr, "workers: %s\n", reason);
        exit(1);
    }
}

static void check_pool(pinpool_status status)
{
    check(status != PINPOOL_OK, pinpool_last_error());
}

static void check_cuda(cudaError_t error)
{
    check(error != cudaSuccess, cudaGetErrorString(error));
}

/* A worker makes no CUDA call. Its standard output is the pipe. */
static int work(const char *address, size_t first)
{
    pinpool_producer *producer;
    check_pool(pinpool_producer_connect(address, &producer));
    for (struct message message = {.index = first}; message.index < BATCHES;
         message.index += WORKERS) {
        void *batch;
        check_pool(
            pinpool_producer_alloc(producer, BATCH_BYTES, 60000, &batch)); /* waits if full */
        memset(batch, (int)message.index, BATCH_BYTES); /* decode your samples here */
        check_pool(pinpool_producer_publish(producer, batch, &message.token));
        check(write(STDOUT_FILENO, &message, sizeof message) != sizeof message,
              "the pipe is closed");
    }
    return (int)pinpool_producer_close(producer);
}

/* Gives the pipe's reading end. A fork would do as well as a spawn. */
static int start_workers(char *program, const pinpool_channel *channel)
{
    int ends[2];
    char address[64];
    posix_spawn_file_actions_t actions;
    (void)snprintf(address, sizeof address, "%s", pinpool_channel_address(channel));
    check(pipe(ends) || posix_spawn_file_actions_init(&actions) ||
              posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO),
          "cannot make a pipe");
    for (int i = 0; i < WORKERS; i++) {
        char *arguments[] = {program, address, (char[]){(char)('0' + i), '\0'}, NULL};
        check(posix_spawnp(&(pid_t){0}, program, &actions, NULL, arguments, environ),
              "cannot start a worker");
    }
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    return ends[0];
}

static bool batch_is_intact(const char *device, size_t index)
{
    static char copy[BATCH_BYTES];
    check_cuda(cudaMemcpy(copy, device + index * BATCH_BYTES, BATCH_BYTES, cudaMemcpyDeviceToHost));
    return copy[0] == (char)index && memcmp(copy, copy + 1, BATCH_BYTES - 1) == 0;
}

int main(int count, char **arguments)
{
    if (count == 3)
        return work(arguments[1], strtoul(arguments[2], NULL, 10));
    pinpool_pool *pool;
    pinpool_channel *channel;
    cudaStream_t stream;
    char *device;
    check_cuda(cudaStreamCreate(&stream));
    check_cuda(cudaMalloc((void **)&device, (size_t)BATCHES * BATCH_BYTES));
    check_pool(pinpool_default(NULL, &pool));
    check_pool(pinpool_channel_create(pool, 8 * (size_t)BATCH_BYTES, &channel));

    int tokens = start_workers(arguments[0], channel);
    for (struct message message; read(tokens, &message, sizeof message) == sizeof message;) {
        void *batch;
        size_t size;
        check_pool(pinpool_channel_claim(channel, message.token, &batch, &size));
        check_cuda(cudaMemcpyAsync(device + message.index * BATCH_BYTES, batch, size,
                                   cudaMemcpyHostToDevice, stream));
        check_pool(pinpool_free_async(batch, stream)); /* the workers' again after the copy */
    }
    for (int status; wait(&status) > 0;)
        check(status != 0, "a worker failed");

    check_cuda(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < BATCHES; i++)
        check(!batch_is_intact(device, i), "a batch was corrupted");
    check_cuda(cudaFree(device));
    check_pool(pinpool_channel_destroy(channel));
    check_pool(pinpool_shutdown());
    printf("%d batches from %d workers arrived intact\n", BATCHES, WORKERS);
    return 0;
}
