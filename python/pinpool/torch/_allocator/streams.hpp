// PyTorch's streams, as pinpool knows them.
#ifndef PINPOOL_SHIM_STREAMS_HPP
#define PINPOOL_SHIM_STREAMS_HPP

#include "errors.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pinpool/lazy.h>

#include <atomic>
#include <limits>
#include <set>
#include <vector>

#if PYTORCH_MINOR < 11
// CUDAStream::stream, whose header needs CUDA's. That class holds only a Stream.
CUstream_st *cuda_stream_of(const c10::Stream *) __asm__("_ZNK3c104cuda10CUDAStream6streamEv");
#endif

namespace pinpool_shim
{

inline CUstream_st *handle_of(c10::Stream stream)
{
#if PYTORCH_MINOR < 11
    return cuda_stream_of(&stream);
#else
    return static_cast<CUstream_st *>(stream.native_handle());
#endif
}

inline c10::Stream current_stream()
{
    auto *cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
    return cuda->getStream(cuda->getDevice());
}

// PyTorch hands out a fixed set for each priority, in turn. Other threads' draws take some out of
// each round, so there are many rounds.
inline void watch_streams_of(c10::Device device)
{
    constexpr int HIGHEST_PRIORITY = -3, DRAWS = 32 * 32;
    auto *cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
    std::set<CUstream_st *> handles{nullptr};
    for (int priority = HIGHEST_PRIORITY; priority <= 0; priority++) {
        for (int draw = 0; draw < DRAWS; draw++)
            handles.insert(handle_of(cuda->getNewStream(device, priority)));
    }
    std::vector<pinpool_device_stream> streams;
    streams.reserve(handles.size());
    for (CUstream_st *handle : handles)
        streams.push_back({handle, device.index()});
    check(pinpool_lazy_watch(streams.data(), streams.size()));
}

// So that the pool's growth does not wait for their work.
inline void watch_streams()
{
    static std::atomic<bool> is_watched[std::numeric_limits<c10::DeviceIndex>::max()];
    c10::DeviceIndex count = c10::impl::getDeviceGuardImpl(at::kCUDA)->deviceCount();
    for (c10::DeviceIndex gpu = 0; gpu < count; gpu++) {
        if (!is_watched[gpu] && at::detail::getCUDAHooks().hasPrimaryContext(gpu)) {
            watch_streams_of({at::kCUDA, gpu});
            is_watched[gpu] = true;
        }
    }
}

} // namespace pinpool_shim

#endif
