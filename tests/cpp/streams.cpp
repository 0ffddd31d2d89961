// Releases on another thread or device, on the default streams, and under capture.
#include "support.hpp"

#include "../sim/sim.h"

#include <cstring>
#include <dlfcn.h>
#include <future>
#include <thread>
#include <unistd.h>

// From a file in which stream 0 is the thread's own.
pinpool::buffer<char> buffer_on_own_stream_0();
void destroy_with_own_stream_0(pinpool::buffer<char> &buffer);

static const pinpool_sim *simulator()
{
    return static_cast<const pinpool_sim *>(dlsym(RTLD_DEFAULT, "pinpool_sim"));
}

static pinpool::buffer<char> ones(cudaStream_t stream)
{
    pinpool::buffer<char> buffer(SIZE, stream);
    std::memset(buffer.data(), 1, SIZE);
    return buffer;
}

static cudaGraph_t end_capture(cudaStream_t stream)
{
    cudaGraph_t graph = nullptr;
    CUDA(cudaStreamEndCapture(stream, &graph));
    return graph;
}

// CUDA lets go of a graph's blocks a moment after it is destroyed.
static void await_no_held_block()
{
    while (stats().held_bytes > 0)
        usleep(1000);
}

TEST(stream_0_is_safe_between_files_that_disagree_about_it)
{
    stuck_copy copy;
    pinpool::buffer<char> buffer = buffer_on_own_stream_0();
    copy.start(std::memset(buffer.data(), 1, SIZE), cudaStreamPerThread);
    buffer = {};
    REQUIRE(copy.delivers(1));

    buffer = ones(nullptr);
    copy.start(buffer.data(), cudaStreamLegacy);
    destroy_with_own_stream_0(buffer);
    REQUIRE(copy.delivers(1));
}

TEST(another_thread_may_release_on_any_kind_of_stream)
{
    stuck_copy copy;
    for (cudaStream_t stream : {new_stream(), cudaStreamLegacy, cudaStreamPerThread}) {
        pinpool::buffer<char> buffer = ones(stream);
        std::promise<void> warm, started, released;
        std::thread thread([&] {
            ones(stream); // makes the thread's own stream while none is stopped
            warm.set_value();
            started.get_future().wait();
            buffer = {};
            released.set_value();
        });
        warm.get_future().wait();
        copy.start(buffer.data(), stream);
        started.set_value();
        released.get_future().wait();
        REQUIRE(copy.delivers(1));
        thread.join(); // not earlier: a thread's exit may wait for its stream
    }
}

TEST(simulated_a_default_stream_is_protected_under_another_current_device)
{
    CUDA(cudaSetDevice(1));
    stuck_copy copy;
    for (cudaStream_t stream : {cudaStream_t{}, cudaStreamPerThread}) {
        pinpool::buffer<char> buffer = ones(stream);
        copy.start(buffer.data(), stream);
        CUDA(cudaSetDevice(0));
        buffer = {};
        int current = -1;
        CUDA(cudaGetDevice(&current));
        REQUIRE(current == 0 && copy.delivers(1));
    }
}

TEST(simulated_a_release_makes_no_context_on_an_unused_device)
{
    std::thread([] { ones(nullptr); }).join();
    REQUIRE(simulator()->has_context(0) && !simulator()->has_context(1));
}

TEST(simulated_a_failed_record_holds_the_block_and_does_not_throw)
{
    pinpool_pool *pool = nullptr;
    pinpool_stats after;
    OK(pinpool_create(nullptr, &pool));
    pinpool::buffer<char> buffer(SIZE, new_stream(), pool);
    simulator()->fail_call("cuEventRecord", 1, cudaErrorUnknown);
    buffer = {};
    OK(pinpool_get_stats(pool, &after, sizeof after));
    REQUIRE(after.held_bytes == SIZE && after.live_bytes == 0);
    OK(pinpool_destroy(pool));
}

TEST(a_release_under_capture_gives_the_block_to_the_graph)
{
    void *device = nullptr;
    CUDA(cudaMalloc(&device, SIZE));
    for (cudaStream_t stream : {new_stream(), cudaStreamPerThread}) {
        pinpool::buffer<char> buffer = ones(stream);
        CUDA(cudaMemset(device, 0, SIZE));
        CUDA(cudaDeviceSynchronize());
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        CUDA(cudaMemcpyAsync(device, buffer.data(), SIZE, cudaMemcpyHostToDevice, stream));
        buffer = {};
        cudaGraph_t graph = end_capture(stream);
        scribble();
        cudaGraphExec_t executable = nullptr;
        std::vector<char> arrived(SIZE);
        CUDA(cudaGraphInstantiate(&executable, graph, 0));
        CUDA(cudaGraphLaunch(executable, stream));
        CUDA(cudaStreamSynchronize(stream));
        CUDA(cudaMemcpy(arrived.data(), device, SIZE, cudaMemcpyDeviceToHost));
        REQUIRE(arrived == std::vector<char>(SIZE, 1));
        CUDA(cudaGraphExecDestroy(executable));
        CUDA(cudaGraphDestroy(graph));
        await_no_held_block();
    }
}

TEST(a_release_under_capture_protects_a_copy_from_before_it)
{
    stuck_copy copy;
    cudaStream_t stream = new_stream();
    pinpool::buffer<char> buffer = ones(stream);
    copy.start(buffer.data(), stream);
    std::thread resumer([] {
        usleep(500000);
        stuck_copy::resume();
    });
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    buffer = {};
    CUDA(cudaGraphDestroy(end_capture(stream)));
    await_no_held_block();
    REQUIRE(copy.delivers(1));
    resumer.join();
}

TEST(a_release_on_stream_0_spares_a_blocking_streams_capture)
{
    cudaStream_t blocking = nullptr;
    CUDA(cudaStreamCreate(&blocking));
    pinpool::buffer<char> buffer = ones(nullptr);
    CUDA(cudaStreamBeginCapture(blocking, cudaStreamCaptureModeGlobal));
    buffer = {};
    CUDA(cudaGraphDestroy(end_capture(blocking)));
    REQUIRE(stats().live_bytes == SIZE);
    buffer = ones(nullptr); // an allocation finishes that release
    REQUIRE(stats().live_bytes == SIZE);
}
