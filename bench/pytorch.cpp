// PyTorch's pinned allocator, called as its own operators call it. bench/run builds this.
#include "allocator.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>

namespace
{

at::HostAllocator *host;
c10::DeleterFnPtr deleter;

void reset()
{
    at::globalContext().lazyInitDevice(at::kCUDA);
    host = at::getHostAllocator(at::kCUDA);
    deleter = host->allocate(1).get_deleter();
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    host->empty_cache();
    host->reset_accumulated_stats();
    host->reset_peak_stats();
}

buffer allocate(size_t size)
{
    at::DataPtr pointer = host->allocate(size);
    return {pointer.get(), pointer.release_context()};
}

void release(buffer block)
{
    deleter(block.context);
}

void release_async(buffer block, cudaStream_t stream)
{
    host->record_event(block.data, block.context, c10::cuda::getStreamFromExternal(stream, 0));
    release(block);
}

footprint measure()
{
    auto pinned = host->get_stats().allocated_bytes;
    return {static_cast<size_t>(pinned.peak), static_cast<size_t>(pinned.allocated), 0};
}

} // namespace

extern "C" const allocator pytorch_allocator = {"stock", reset,         allocate,
                                                release, release_async, measure};
