// The pool's counters, in the form of PyTorch's host_memory_stats().
#ifndef PINPOOL_SHIM_STATISTICS_HPP
#define PINPOOL_SHIM_STATISTICS_HPP

#include <ATen/core/CachingHostAllocator.h>
#include <pinpool.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace pinpool_shim
{

// The figures that HostStats has, by the names that it has had.
struct Figures {
    at::Stat &active_requests, &active_bytes, &pins, &pinned_bytes;
};

inline Figures figures_of(at::HostStats &stats)
{
#if PYTORCH_MINOR < 10
    return {stats.allocation, stats.allocated_bytes, stats.segment, stats.reserved_bytes};
#else
    return {stats.active_requests, stats.active_bytes, stats.allocations, stats.allocated_bytes};
#endif
}

// What PyTorch calls active. One short lock costs less than an atomic for each figure.
class Active
{
  public:
    template <typename Change> void update(Change change)
    {
        while (locked.exchange(true))
            std::this_thread::yield();
        change(requests, bytes);
        locked.store(false, std::memory_order_release); // the next holder sees the change
    }

    // The thread that held the lock is not in the child.
    void enter_child()
    {
        locked = false;
    }

  private:
    std::atomic<bool> locked{false};
    at::Stat requests, bytes;
};

inline void add(at::Stat &sum, const at::Stat &part)
{
    sum.current += part.current;
    sum.peak += part.peak;
    sum.allocated += part.allocated;
    sum.freed += part.freed;
}

// Moves a Stat on by what the pool's own counters have gained.
inline void advance(at::Stat &stat, uint64_t allocated, uint64_t current)
{
    stat.allocated += static_cast<int64_t>(allocated);
    stat.freed += stat.current + static_cast<int64_t>(allocated - current);
    stat.current = static_cast<int64_t>(current);
    stat.peak = std::max(stat.peak, stat.current);
}

struct Pinned {
    at::Stat pins, bytes;
    pinpool_stats last{};

    // The pool keeps no peak of its pins, so that one is the highest seen here.
    void follow(const pinpool_stats &stats)
    {
        if (stats.pin_calls < last.pin_calls) // it is another pool now
            last = {};
        advance(pins, stats.pin_calls - last.pin_calls,
                stats.pin_calls - std::min(stats.unpin_calls, stats.pin_calls));
        advance(bytes, stats.total_pinned_bytes - last.total_pinned_bytes, stats.pinned_bytes);
        bytes.peak = static_cast<int64_t>(stats.peak_pinned_bytes);
        last = stats;
    }
};

} // namespace pinpool_shim

#endif
