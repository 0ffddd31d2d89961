/* Eight processes fill a channel, and this one copies their blocks to the device. */
#include "bench.h"

#include <pinpool/channel.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define BLOCK (8 * MIB)

enum { PRODUCERS = 8, BLOCKS = 512, CHANNEL_BLOCKS = 32 };

struct message {
    pinpool_token token;
    size_t index;
};

/* Every word is its own place on the device, plus a number for the round. */
static void fill(uint64_t *words, uint64_t first)
{
#ifdef __x86_64__
    __m128i pair = _mm_set_epi64x((long long)first + 1, (long long)first);
    for (size_t i = 0; i < BLOCK / 8; i += 2, pair = _mm_add_epi64(pair, _mm_set1_epi64x(2)))
        _mm_stream_si128((void *)&words[i], pair);
    _mm_sfence();
#else
    for (size_t i = 0; i < BLOCK / 8; i++)
        words[i] = first + i;
#endif
}

static void produce(const char *address, size_t first, int tokens, int starts)
{
    pinpool_producer *producer;
    POOL(pinpool_producer_connect(address, &producer));
    for (signed char round; read(starts, &round, 1) == 1 && round >= 0;) {
        for (struct message message = {.index = first}; message.index < BLOCKS;
             message.index += PRODUCERS) {
            void *block;
            POOL(pinpool_producer_alloc(producer, BLOCK, PINPOOL_WAIT_FOREVER, &block));
            fill(block, message.index * (BLOCK / 8) + (uint64_t)round);
            POOL(pinpool_producer_publish(producer, block, &message.token));
            if (write(tokens, &message, sizeof message) != sizeof message)
                _exit(1);
        }
    }
    _exit(0);
}

static void start_round(int starts[PRODUCERS][2], signed char round)
{
    for (size_t i = 0; i < PRODUCERS; i++) {
        if (write(starts[i][1], &round, 1) != 1)
            die("write", "failed");
    }
}

static void consume(pinpool_channel *channel, int tokens, char *device)
{
    for (size_t i = 0; i < BLOCKS; i++) {
        struct message message;
        void *block;
        if (read(tokens, &message, sizeof message) != sizeof message)
            die("the producers", "have ended");
        POOL(pinpool_channel_claim(channel, message.token, &block, NULL));
        CUDA(cudaMemcpyAsync(device + message.index * BLOCK, block, BLOCK, cudaMemcpyHostToDevice,
                             stream_number(0)));
        POOL(pinpool_free_async(block, stream_number(0)));
    }
    CUDA(cudaStreamSynchronize(stream_number(0)));
}

static void verify(const char *device, uint64_t *words, uint64_t round)
{
    for (size_t block = 0; block < BLOCKS; block++) {
        CUDA(cudaMemcpy(words, device + block * BLOCK, BLOCK, cudaMemcpyDeviceToHost));
        for (size_t i = 0; i < BLOCK / 8; i++) {
            if (words[i] != block * (BLOCK / 8) + round + i)
                die("channel", "a byte differs");
        }
    }
}

static double pinned_rate(char *device, const char *pinned)
{
    double rates[1 + REPEATS];
    for (int i = 0; i <= REPEATS; i++) {
        double started = seconds_now();
        CUDA(cudaMemcpy(device, pinned, CHANNEL_BLOCKS * BLOCK, cudaMemcpyHostToDevice));
        rates[i] = CHANNEL_BLOCKS * BLOCK / (seconds_now() - started) / 1e9;
    }
    return quantile(rates + 1, REPEATS, 0.5);
}

static double channel_rate(pinpool_channel *channel, char *device, void *scratch)
{
    int tokens[2];
    int starts[PRODUCERS][2];
    for (size_t i = 0; i < PRODUCERS; i++) {
        pid_t child = (i == 0 && pipe(tokens) != 0) || pipe(starts[i]) != 0 ? -1 : fork();
        if (child < 0)
            die("fork", "failed");
        if (child == 0)
            produce(pinpool_channel_address(channel), i, tokens[1], starts[i][0]);
    }
    close(tokens[1]);
    double rates[1 + REPEATS];
    for (int round = 0; round <= REPEATS; round++) {
        double started = seconds_now();
        start_round(starts, (signed char)round);
        consume(channel, tokens[0], device);
        rates[round] = (double)BLOCKS * BLOCK / (seconds_now() - started) / 1e9;
        verify(device, scratch, (uint64_t)round);
    }
    start_round(starts, -1);
    while (wait(NULL) > 0) {
    }
    return quantile(rates + 1, REPEATS, 0.5);
}

void bench_channel(void)
{
    pinpool_pool *pool;
    pinpool_channel *channel;
    void *device;
    void *pinned;
    CUDA(cudaMalloc(&device, BLOCKS * BLOCK));
    CUDA(cudaHostAlloc(&pinned, CHANNEL_BLOCKS * BLOCK, cudaHostAllocDefault));
    POOL(pinpool_default(NULL, &pool));
    POOL(pinpool_channel_create(pool, CHANNEL_BLOCKS * BLOCK, &channel));
    double rate = channel_rate(channel, device, pinned);
    double limit = pinned_rate(device, pinned);
    FIGURE("Eight processes through a channel", "GB/s", {OURS, rate});
    judge_at_least("share of the pinned rate", rate / limit, 0.7, 0.9);
    POOL(pinpool_channel_destroy(channel));
    CUDA(cudaFreeHost(pinned));
    CUDA(cudaFree(device));
}
