// The calls of PyTorch's host allocator that the shim passes on unchanged.
#ifndef PINPOOL_SHIM_FORWARDING_HPP
#define PINPOOL_SHIM_FORWARDING_HPP

#include <ATen/core/CachingHostAllocator.h>

#include <vector>

namespace pinpool_shim
{

class Forwarding : public at::HostAllocator
{
  public:
    explicit Forwarding(at::HostAllocator *previous) : previous(previous)
    {
    }

#if PYTORCH_MINOR >= 11
    void release_pool(c10::MempoolId_t id) override
    {
        previous->release_pool(id);
    }
#endif

#if PYTORCH_MINOR >= 14
    // The memory snapshot shows PyTorch's own blocks.
    void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn recorder,
                        size_t max_entries, c10::CachingDeviceAllocator::RecordContext when,
                        bool clears) override
    {
        previous->record_history(enabled, recorder, max_entries, when, clears);
    }

    bool is_history_enabled() const override
    {
        return previous->is_history_enabled();
    }

    std::vector<at::HostSegmentInfo> get_segments() override
    {
        return previous->get_segments();
    }

    std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override
    {
        return previous->get_traces();
    }

    void record_external_register(void *address, size_t size) override
    {
        previous->record_external_register(address, size);
    }

    void record_external_unregister(void *address) override
    {
        previous->record_external_unregister(address);
    }
#endif

#if PYTORCH_MINOR >= 16
    void create_pool(c10::MempoolId_t id) override
    {
        previous->create_pool(id);
    }

    int get_pool_use_count(c10::MempoolId_t id) override
    {
        return previous->get_pool_use_count(id);
    }

    bool retain_pool(c10::MempoolId_t id) override
    {
        return previous->retain_pool(id);
    }

    bool is_host_mem_pool(c10::MempoolId_t id) override
    {
        return previous->is_host_mem_pool(id);
    }
#endif

  protected:
    at::HostAllocator *const previous;
};

} // namespace pinpool_shim

#endif
