// Calls PyTorch's host allocator as its operators do, which needs no GPU.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdio>

namespace
{

at::HostAllocator *host()
{
    return at::getHostAllocator(at::kCUDA);
}

unsigned long long last_graph = 1000;
c10::StreamId current_stream = 0;

// PyTorch's own streams need a driver.
struct SimulatedStreams : c10::impl::NoOpDeviceGuardImpl<at::kCUDA> {
    c10::Stream getStream(c10::Device) const noexcept override
    {
        return c10::Stream(c10::Stream::UNSAFE, {at::kCUDA, 0}, current_stream);
    }

    void *getStreamNativeHandle(c10::Stream stream) const override
    {
        return reinterpret_cast<void *>(stream.id()); // NOLINT(performance-no-int-to-ptr)
    }
};

} // namespace

extern "C" {

void simulate_current_stream(c10::StreamId handle)
{
    static auto *streams = new SimulatedStreams;
    current_stream = handle;
    c10::impl::DeviceGuardImplRegistrar registration(at::kCUDA, streams);
}

at::DataPtr *allocate(size_t size, char *error, size_t error_size)
{
    try {
        return new at::DataPtr(host()->allocate(size));
    } catch (const c10::OutOfMemoryError &refusal) {
        (void)std::snprintf(error, error_size, "%s", refusal.what_without_backtrace());
        return nullptr;
    }
}

void *address_of(at::DataPtr *pointer)
{
    return pointer->get();
}

void release(at::DataPtr *pointer)
{
    delete pointer;
}

// An external stream's id is its handle.
int name_stream(void *address, void *context, c10::StreamId handle)
{
    c10::Stream stream(c10::Stream::UNSAFE, {at::kCUDA, 0}, handle);
    return host()->record_event(address, context, stream);
}

void begin_graph()
{
    host()->begin_allocate_to_pool({++last_graph, 0}, [](c10::Stream) { return false; });
}

void end_graph()
{
    host()->end_allocate_to_pool({last_graph, 0});
    host()->release_pool({last_graph, 0});
}

void empty_cache_and_reset()
{
    host()->empty_cache();
    host()->reset_accumulated_stats();
    host()->reset_peak_stats();
}

void read_stats(int64_t *figures)
{
    at::HostStats stats = host()->get_stats();
    for (const at::Stat &stat : {stats.active_bytes, stats.allocated_bytes, stats.allocations}) {
        for (int64_t figure : {stat.current, stat.peak, stat.allocated, stat.freed})
            *figures++ = figure;
    }
}
}
