#include "support.hpp"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <unistd.h>

static std::atomic<bool> resumed;

static std::map<std::string, void (*)()> &tests()
{
    static std::map<std::string, void (*)()> all;
    return all;
}

bool add_test(const char *name, void (*run)()) noexcept
{
    return tests().emplace(name, run).second;
}

void require(bool holds, const char *file, int line, const char *condition)
{
    if (holds)
        return;
    (void)std::fprintf(stderr, "%s:%d: %s is false (%s)\n", file, line, condition,
                       pinpool_last_error());
    std::_Exit(1); // exit could wait for a stopped stream
}

cudaStream_t new_stream()
{
    cudaStream_t stream = nullptr;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static pinpool_pool *pool()
{
    pinpool_pool *pool = nullptr;
    // Fixed, so that nothing pins or unpins while a stream is stopped.
    OK(pinpool_default("max_pinned=4M,reserve=4M", &pool));
    return pool;
}

pinpool_stats stats()
{
    pinpool_stats stats;
    OK(pinpool_get_stats(pool(), &stats, sizeof stats));
    return stats;
}

void scribble()
{
    std::vector<void *> blocks;
    for (void *block; pinpool_alloc_ex(pool(), SIZE, 0, 0, &block) == PINPOOL_OK;)
        blocks.push_back(std::memset(block, 0x6e, SIZE));
    REQUIRE(!blocks.empty());
    for (void *block : blocks)
        OK(pinpool_free(block));
}

stuck_copy::stuck_copy()
{
    CUDA(cudaGetDevice(&ordinal_));
    CUDA(cudaMalloc(&device_, SIZE));
    // The driver makes a thread's own stream at its first use.
    CUDA(cudaStreamSynchronize(cudaStreamPerThread));
}

static void wait_until_resumed(void *)
{
    while (!resumed)
        usleep(1000);
}

void stuck_copy::start(const void *from, cudaStream_t stream)
{
    resumed = false;
    CUDA(cudaLaunchHostFunc(stream, wait_until_resumed, nullptr));
    CUDA(cudaMemcpyAsync(device_, from, SIZE, cudaMemcpyHostToDevice, stream));
}

void stuck_copy::resume()
{
    resumed = true;
}

bool stuck_copy::delivers(char value)
{
    scribble();
    resume();
    std::vector<char> arrived(SIZE);
    CUDA(cudaSetDevice(ordinal_));
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemcpy(arrived.data(), device_, SIZE, cudaMemcpyDeviceToHost));
    return arrived == std::vector<char>(SIZE, value);
}

// With no argument, lists the tests.
int main(int argc, char **argv)
{
    if (argc < 2) {
        for (const auto &test : tests())
            std::puts(test.first.c_str());
        return 0;
    }
    alarm(900); // a release that waits for a stopped stream never returns
    REQUIRE(tests().count(argv[1]));
    pool();
    tests()[argv[1]]();
    CUDA(cudaDeviceSynchronize());
    pinpool_stats left = stats();
    REQUIRE(left.live_bytes + left.pending_bytes + left.held_bytes == 0);
    OK(pinpool_shutdown());
    CUDA(cudaGetLastError());
}
