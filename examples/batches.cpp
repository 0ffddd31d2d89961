// Sends batches from short-lived vectors, and reads them back into a buffer.
#include <cstdio>
#include <pinpool.hpp>
#include <stdexcept>
#include <vector>

static void check(cudaError_t error)
{
    if (error != cudaSuccess)
        throw std::runtime_error(cudaGetErrorString(error));
}

int main()
try {
    constexpr std::size_t batches = 100, length = 4096, bytes = length * sizeof(std::size_t);
    cudaStream_t stream;
    void *device;
    check(cudaStreamCreate(&stream));
    check(cudaMalloc(&device, batches * bytes));

    pinpool::allocator<std::size_t> pinned(stream);
    for (std::size_t i = 0; i < batches; i++) {
        std::vector<std::size_t, pinpool::allocator<std::size_t>> batch(length, i, pinned);
        check(cudaMemcpyAsync(static_cast<char *>(device) + i * bytes, batch.data(), bytes,
                              cudaMemcpyHostToDevice, stream));
    } // Nothing waits here. The vector's memory is reused once its copy has completed.

    pinpool::buffer<std::size_t> all(batches * length, stream);
    check(cudaMemcpyAsync(all.data(), device, batches * bytes, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    for (std::size_t i = 0; i < all.size(); i++) {
        if (all[i] != i / length)
            throw std::runtime_error("a batch was corrupted");
    }
    std::printf("%zu batches arrived intact\n", batches);
} catch (const std::exception &error) {
    (void)std::fprintf(stderr, "batches: %s\n", error.what());
    return 1;
}
