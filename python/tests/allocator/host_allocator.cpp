// Calls PyTorch's host allocator as its operators do.
#include <ATen/core/CachingHostAllocator.h>

#include <cstdio>

namespace
{

at::HostAllocator *host()
{
    return at::getHostAllocator(at::kCUDA);
}

unsigned long long last_graph = 1000;

} // namespace

extern "C" {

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

// The graph's own pool serves the stream of that id.
void begin_graph(c10::StreamId served)
{
#if PYTORCH_MINOR >= 11
    host()->begin_allocate_to_pool({++last_graph, 0},
                                   [=](c10::Stream stream) { return stream.id() == served; });
#endif
}

void end_graph()
{
#if PYTORCH_MINOR >= 11
    host()->end_allocate_to_pool({last_graph, 0});
    host()->release_pool({last_graph, 0});
#endif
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
#if PYTORCH_MINOR >= 10
    auto all = {stats.active_bytes, stats.allocated_bytes, stats.allocations};
#else
    auto all = {stats.allocated_bytes, stats.reserved_bytes, stats.segment};
#endif
    for (const at::Stat &stat : all) {
        for (int64_t figure : {stat.current, stat.peak, stat.allocated, stat.freed})
            *figures++ = figure;
    }
}
}
