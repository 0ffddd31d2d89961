// Stands in front of PyTorch's host allocator. It hears which streams copy a pool's memory, and
// passes all else on; once it serves, it also allocates from the default pool. It needs no CUDA
// header. PYTORCH_MINOR is the minor version of the PyTorch that it is for.
#include "errors.hpp"
#include "forwarding.hpp"
#include "statistics.hpp"
#include "streams.hpp"

#include <c10/util/ScopeExit.h>
#include <pinpool/lazy.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>
#include <pthread.h>
#include <string>
#include <utility>

namespace
{

using namespace pinpool_shim;

Active active;
std::mutex stats_mutex;   // guards the allocator's view of the pool's figures
std::mutex filters_mutex; // guards the filters of the captures under way
thread_local bool serves_this_thread = false, lacked_room = false;
std::atomic<bool> used{false}; // until then, asking for figures must not make the pool

void release(void *block)
{
    pinpool_block found;
    if (pinpool_lookup(block, &found, sizeof found) == PINPOOL_OK)
        active.update([&](at::Stat &requests, at::Stat &bytes) {
            requests.decrease(1);
            bytes.decrease(found.size);
        });
    (void)pinpool_lazy_free(block, nullptr, 0); // a failure has held the block back
}

// A request that is no larger fits any idle chunk, so it never makes the pool unpin one.
constexpr size_t MIN_CHUNK = 2 << 20;

// PyTorch's own allocator keeps the tensors from before, and those that graphs make.
class Allocator final : public Forwarding
{
  public:
    using Forwarding::Forwarding;

    void serve(const char *pools_options)
    {
        std::lock_guard<std::mutex> lock(stats_mutex);
        if (!serves)
            options = pools_options;
        serves = true;
    }

    at::DataPtr allocate(size_t size) override
    {
        if (!serves && !serves_this_thread)
            return previous->allocate(size);
#if PYTORCH_MINOR >= 16
        if (private_pools_entered > 0)
            return previous->allocate(size);
#endif
        if (captures > 0 && is_for_a_graph())
            return previous->allocate(size);
        if (size > MIN_CHUNK && captures == 0)
            watch_streams();
        void *block = nullptr;
        if (size > 0) {
            pinpool_status status = pinpool_lazy_alloc(pool(), size, &block);
            if (!serves && is_lack_of_room(status)) { // the program has asked for no budget on it
                lacked_room = true;
                return previous->allocate(size);
            }
            check(status);
            active.update([&](at::Stat &requests, at::Stat &bytes) {
                requests.increase(1);
                bytes.increase(size);
            });
        }
        at::DataPtr pointer{block, block, release, at::kCPU};
        if (block && captures > 0)
            hold_if_capturing(block);
        return pointer;
    }

    void copy_data(void *to, const void *from, size_t size) const override
    {
        default_copy_data(to, from, size);
    }

    bool record_event(void *address, void *context, c10::Stream stream) override
    {
        pinpool_block block;
        if (pinpool_lookup(address, &block, sizeof block) != PINPOOL_OK || !block.device_ptr)
            return previous->record_event(address, context, stream);
        check(record_on(address, stream));
        return true;
    }

    void empty_cache() override
    {
        previous->empty_cache();
        pinpool_lazy_flush();
        if (serves && used)
            check(pinpool_trim(pool(), 0));
    }

    at::HostStats get_stats() override
    {
        at::HostStats stats = previous->get_stats();
        if (!serves)
            return stats;
        std::lock_guard<std::mutex> lock(stats_mutex);
        read_pool();
        Figures sums = figures_of(stats);
        active.update([&](const at::Stat &requests, const at::Stat &bytes) {
            add(sums.active_requests, requests);
            add(sums.active_bytes, bytes);
        });
        add(sums.pins, pinned.pins);
        add(sums.pinned_bytes, pinned.bytes);
        stats.num_host_alloc = sums.pins.allocated;
        stats.num_host_free = sums.pins.freed;
        return stats;
    }

    void reset_accumulated_stats() override
    {
        previous->reset_accumulated_stats();
        reset_all(&at::Stat::reset_accumulated);
    }

    void reset_peak_stats() override
    {
        previous->reset_peak_stats();
        if (serves && used)
            check(pinpool_reset_peak(pool()));
        reset_all(&at::Stat::reset_peak);
    }

#if PYTORCH_MINOR >= 11
    void begin_allocate_to_pool(c10::MempoolId_t id,
                                std::function<bool(c10::Stream)> filter) override
    {
        previous->begin_allocate_to_pool(id, filter);
        std::lock_guard<std::mutex> lock(filters_mutex);
        filters.emplace(id, std::move(filter));
        captures++;
    }

    void end_allocate_to_pool(c10::MempoolId_t id) override
    {
        previous->end_allocate_to_pool(id);
        {
            std::lock_guard<std::mutex> lock(filters_mutex);
            // A capture may have begun before this allocator came.
            if (auto found = filters.find(id); found != filters.end()) {
                filters.erase(found);
                captures--;
            }
        }
        pinpool_lazy_flush();
    }
#endif

#if PYTORCH_MINOR >= 16
    // A program that asks for a private pool of pinned memory gets PyTorch's.
    void begin_allocate_current_thread_to_pool(c10::MempoolId_t id) override
    {
        previous->begin_allocate_current_thread_to_pool(id);
        private_pools_entered++;
    }

    void end_allocate_current_thread_to_pool(c10::MempoolId_t id) override
    {
        previous->end_allocate_current_thread_to_pool(id);
        private_pools_entered = std::max(private_pools_entered - 1, 0);
    }
#endif

  private:
    // A kernel may read such a tensor at each replay, so only the graph's own pool may reuse it.
    bool is_for_a_graph()
    {
        std::lock_guard<std::mutex> lock(filters_mutex);
        return std::any_of(filters.begin(), filters.end(),
                           [](const auto &entry) { return entry.second(current_stream()); });
    }

    // For a capture that has no such pool.
    static void hold_if_capturing(void *block)
    {
        check(record_on(block, current_stream()));
    }

    static pinpool_status record_on(const void *address, c10::Stream stream)
    {
        return pinpool_lazy_record(address, {handle_of(stream), stream.device_index()});
    }

    // A child that was forked before CUDA began may pin, but not in its parent's pool.
    pinpool_pool *pool()
    {
        pinpool_pool *found = nullptr;
        pinpool_status status = pinpool_lazy_default(nullptr, &found);
        if (status == PINPOOL_ERR_FORKED)
            return childs_pool();
        check(status);
        if (!used)
            used = true;
        return found;
    }

    pinpool_pool *childs_pool()
    {
        pinpool_pool *known = own_pool;
        pinpool_description description;
        if (known && pinpool_describe(known, &description, sizeof description) == PINPOOL_OK)
            return known;
        const char *conf = std::getenv("PINPOOL_CONF");
        pinpool_pool *made = nullptr;
        // The trace's file is the parent's.
        check(pinpool_create(("source=shared_or_hostalloc," + (serves ? options : "") + "," +
                              (conf ? conf : "") + ",trace=off")
                                 .c_str(),
                             &made));
        used = true;
        if (own_pool.compare_exchange_strong(known, made))
            return made;
        (void)pinpool_destroy(made);
        return known;
    }

    // Needs stats_mutex.
    void read_pool()
    {
        pinpool_stats stats{};
        pinpool_lazy_flush();
        if (used)
            check(pinpool_get_stats(pool(), &stats, sizeof stats));
        pinned.follow(stats);
    }

    void reset_all(void (at::Stat::*reset)())
    {
        if (!serves)
            return;
        std::lock_guard<std::mutex> lock(stats_mutex);
        read_pool();
        active.update([&](at::Stat &requests, at::Stat &bytes) {
            for (at::Stat *stat : {&requests, &bytes, &pinned.pins, &pinned.bytes})
                (stat->*reset)();
        });
    }

    std::atomic<bool> serves{false};
    std::string options; // for a forked child; fixed once it serves
    std::atomic<int> captures{0};
    std::multimap<std::pair<unsigned long long, unsigned long long>,
                  std::function<bool(c10::Stream)>>
        filters;
    std::atomic<pinpool_pool *> own_pool{nullptr};
    Pinned pinned; // needs stats_mutex
    static inline thread_local int private_pools_entered = 0;
};

// What a storage in a block is resized with, so that it stays in a pool.
struct Resizer final : c10::Allocator {
    at::DataPtr allocate(size_t size) override
    {
        auto restore = c10::make_scope_exit(
            [outer = std::exchange(serves_this_thread, true)] { serves_this_thread = outer; });
        return at::getHostAllocator(at::kCUDA)->allocate(size);
    }

    void copy_data(void *to, const void *from, size_t size) const override
    {
        default_copy_data(to, from, size);
    }
};

// It is never destroyed, because tensors die until the very end of the process.
Allocator *ours;

} // namespace

extern "C" {

int pinpool_torch_is_listening()
{
    return ours && at::getHostAllocator(at::kCUDA) == ours;
}

// It takes the priority of the one that it stands in front of, so that it keeps out no other
// library's. Calls come one at a time.
int pinpool_torch_listen()
{
    at::HostAllocator *previous = at::getHostAllocator(at::kCUDA);
    if (!previous || previous == ours)
        return previous != nullptr;
    if (!ours)
        (void)pthread_atfork(nullptr, nullptr, [] {
            active.enter_child();
            new (&stats_mutex) std::mutex;
            new (&filters_mutex) std::mutex;
        });
    ours = new Allocator(previous);
    for (int priority = 0; priority <= UINT8_MAX && !pinpool_torch_is_listening(); priority++)
        at::setHostAllocator(at::kCUDA, ours, static_cast<uint8_t>(priority));
    return pinpool_torch_is_listening();
}

void pinpool_torch_serve(const char *options)
{
    ours->serve(options);
    at::setHostAllocator(at::kCUDA, ours, 1);
}

// True if the pool has had room for all that this thread asked for since the last call.
int pinpool_torch_serve_this_thread(int serves)
{
    serves_this_thread = serves;
    return !std::exchange(lacked_room, false);
}

c10::Allocator *pinpool_torch_resizer()
{
    static auto *resizer = new Resizer;
    return resizer;
}

int pinpool_torch_has_pinned()
{
    return used;
}

// This only saves time, so a failure is left to the allocation that follows.
int pinpool_torch_watch_streams(size_t size)
{
    try {
        if (size > MIN_CHUNK)
            watch_streams();
        return 1;
    } catch (const std::exception &) {
        return 0;
    }
}
}
