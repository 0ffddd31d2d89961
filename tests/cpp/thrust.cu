// Built by the C++ compiler with Thrust's host back end, and by nvcc with its static runtime.
#include "support.hpp"

#include <thrust/host_vector.h>

using host_vector = thrust::host_vector<char, pinpool::allocator<char>>;

TEST(a_host_vector_protects_its_copy_when_it_grows_or_is_destroyed)
{
    stuck_copy copy;
    pinpool::allocator<char> allocator(new_stream());
    {
        host_vector vector(SIZE, 1, allocator);
        copy.start(vector.data(), allocator.stream());
        vector.resize(2 * SIZE, 1);
        REQUIRE(copy.delivers(1));
        copy.start(vector.data(), allocator.stream());
    }
    REQUIRE(copy.delivers(1));
}

TEST(a_host_vectors_stream_follows_its_memory)
{
    stuck_copy copy;
    pinpool::allocator<char> busy(new_stream());
    pinpool::allocator<char> idle(new_stream());
    for (bool swapped : {true, false}) {
        host_vector source(SIZE, 1, busy);
        {
            host_vector target(SIZE, 2, idle);
            copy.start(source.data(), busy.stream());
            if (swapped)
                target.swap(source);
            else
                target = std::move(source);
        }
        REQUIRE(copy.delivers(1));
    }
}

#ifdef __CUDACC__
#include <thrust/device_vector.h>

TEST(a_host_vector_goes_to_a_device_vector_and_back)
{
    pinpool::allocator<char> allocator(nullptr);
    host_vector sent(SIZE, 5, allocator);
    host_vector received(SIZE, 0, allocator);
    thrust::device_vector<char> device = sent;
    thrust::copy(device.begin(), device.end(), received.begin());
    REQUIRE(received[0] == 5 && received[SIZE - 1] == 5);
}
#endif
