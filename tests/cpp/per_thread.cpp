// Linked with files in which stream 0 is the legacy stream. The linker keeps one copy of each
// inline function for them all.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM 1
#include "support.hpp"

pinpool::buffer<char> buffer_on_own_stream_0()
{
    return {SIZE, nullptr};
}

void destroy_with_own_stream_0(pinpool::buffer<char> &buffer)
{
    buffer = {};
}
