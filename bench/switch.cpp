// Lets one process take turns between PyTorch's host allocator and the one that install() put in.
#include <ATen/core/CachingHostAllocator.h>

extern "C" at::HostAllocator *current_allocator()
{
    return at::getHostAllocator(at::kCUDA);
}

// The priority is install()'s. A later call wins over an equal one.
extern "C" void use_allocator(at::HostAllocator *allocator)
{
    at::setHostAllocator(at::kCUDA, allocator, 1);
}
