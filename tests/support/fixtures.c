#include "support/fixtures.h"

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static sem_t resumed;
static bool stream_is_stopped;

/* Destroy waits for pending blocks, and cudaFree for the device. */
static void resume_if_stopped(void)
{
    if (stream_is_stopped)
        resume_stream();
}

static void destroy_pool(void *pool)
{
    resume_if_stopped();
    OK(pinpool_destroy(pool));
}

const char *on_source(const char *options)
{
    static _Thread_local char text[256];
    (void)snprintf(text, sizeof text, "source=%s,%s", tested_source, options ? options : "");
    return text;
}

const char *call_on_source(const char *call)
{
    static const char *const kin[][3] = {
        {"cudaHostAlloc", "cudaHostRegister", "cuMemCreate"},
        {"cudaFreeHost", "cudaHostUnregister", "cuMemUnmap"},
        {"cudaHostGetDevicePointer", "cudaHostGetDevicePointer", "cuMemSetAccess"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(kin); i++) {
        if (strcmp(call, kin[i][0]) == 0)
            return kin[i][source_is("vmm") ? 2 : source_is("register") || source_is("shared")];
    }
    return call;
}

pinpool_pool *new_pool(const char *options)
{
    pinpool_pool *pool;
    OK(pinpool_create(on_source(options), &pool));
    defer(destroy_pool, pool);
    return pool;
}

pinpool_stats stats_of(pinpool_pool *pool)
{
    pinpool_stats stats;
    OK(pinpool_get_stats(pool, &stats, sizeof stats));
    return stats;
}

pinpool_description description_of(pinpool_pool *pool)
{
    pinpool_description description;
    OK(pinpool_describe(pool, &description, sizeof description));
    return description;
}

void *must_alloc(pinpool_pool *pool, size_t size)
{
    void *block;
    OK(pinpool_alloc(pool, size, &block));
    REQUIRE(block != NULL);
    return block;
}

static void free_block(void *block)
{
    OK(pinpool_free(block));
}

void *new_block(pinpool_pool *pool, size_t size)
{
    void *block = must_alloc(pool, size);
    defer(free_block, block);
    return block;
}

void *free_one_on(pinpool_pool *pool, size_t size, cudaStream_t stream)
{
    void *block = must_alloc(pool, size);
    OK(pinpool_free_async(block, stream));
    return block;
}

void hide_gpus(void)
{
    setenv(sim ? "PINPOOL_SIM_DEVICES" : "CUDA_VISIBLE_DEVICES", sim ? "0" : "", 1);
}

uint64_t cuda_calls(void)
{
    return sim ? sim->calls_on_this_thread() : 0;
}

static void destroy_stream(void *stream)
{
    resume_if_stopped();
    CUDA(cudaStreamDestroy(stream));
}

cudaStream_t new_stream(void)
{
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    defer(destroy_stream, stream);
    return stream;
}

static void free_device_memory(void *memory)
{
    resume_if_stopped();
    CUDA(cudaFree(memory));
}

void *new_device_memory(size_t size)
{
    void *memory;
    CUDA(cudaMalloc(&memory, size));
    defer(free_device_memory, memory);
    return memory;
}

bool all_bytes_are(const void *memory, size_t size, int value)
{
    const unsigned char *bytes = memory;
    return size == 0 ||
           (bytes[0] == (unsigned char)value && memcmp(bytes, bytes + 1, size - 1) == 0);
}

bool device_bytes_are(const void *device_memory, size_t size, int value)
{
    void *copy = malloc(size);
    REQUIRE(copy != NULL);
    CUDA(cudaMemcpy(copy, device_memory, size, cudaMemcpyDeviceToHost));
    bool same = all_bytes_are(copy, size, value);
    free(copy);
    return same;
}

static void wait_until_resumed(void *unused)
{
    (void)unused;
    while (sem_wait(&resumed) != 0) {
    }
}

__attribute__((constructor)) static void make_semaphore(void)
{
    sem_init(&resumed, 0, 0);
}

void stop_stream(cudaStream_t stream)
{
    REQUIRE(!stream_is_stopped);
    stream_is_stopped = true;
    CUDA(cudaLaunchHostFunc(stream, wait_until_resumed, NULL));
}

void resume_stream(void)
{
    stream_is_stopped = false;
    sem_post(&resumed);
}

static void *sleep_and_resume(void *unused)
{
    sleep_ms(200);
    resume_stream();
    return unused;
}

pthread_t resume_later(void)
{
    return start_thread(sleep_and_resume, NULL);
}

cudaStream_t new_stopped_stream(void)
{
    cudaStream_t stream = new_stream();
    stop_stream(stream);
    return stream;
}

void resume_and_finish(cudaStream_t stream)
{
    resume_stream();
    CUDA(cudaStreamSynchronize(stream));
}

cudaGraph_t end_capture(cudaStream_t stream)
{
    cudaGraph_t graph;
    CUDA(cudaStreamEndCapture(stream, &graph));
    return graph;
}

cudaGraphExec_t instantiate(cudaGraph_t graph)
{
    cudaGraphExec_t executable;
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    return executable;
}

pthread_t start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

void *join_thread(pthread_t thread)
{
    void *result;
    REQUIRE(pthread_join(thread, &result) == 0);
    return result;
}

size_t resident_bytes(void)
{
    char line[256];
    FILE *file = fopen("/proc/self/statm", "r");
    REQUIRE(file && fgets(line, sizeof line, file) && fclose(file) == 0);
    return strtoull(strchr(line, ' '), NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

void sleep_ms(long milliseconds)
{
    nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, NULL);
}

static void *run_request(void *argument)
{
    struct allocation *request = argument;
    request->status =
        pinpool_alloc_ex(request->pool, request->size, 0, request->timeout_ms, &request->ptr);
    request->returned = true;
    return NULL;
}

void start_request(struct allocation *request)
{
    request->thread = start_thread(run_request, request);
}

void start_waiting_request(struct allocation *request)
{
    uint64_t before = stats_of(request->pool).total_waits;
    start_request(request);
    while (stats_of(request->pool).total_waits == before) {
        REQUIRE(!request->returned);
        sleep_ms(1);
    }
}

pinpool_status finish_request(struct allocation *request)
{
    join_thread(request->thread);
    return request->status;
}

void expect_served(struct allocation *request)
{
    OK(finish_request(request));
    OK(pinpool_free(request->ptr));
}
