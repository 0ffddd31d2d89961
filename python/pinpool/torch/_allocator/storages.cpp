// What Python cannot do to a storage: let it be resized, and hear when it lets go of its memory.
#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <libshm.h>

#include <map>
#include <mutex>
#include <pthread.h>

namespace
{

// A storage's new context. PyTorch tells kinds of memory apart by their deleters and contexts, so
// it must be of the old one's kind.
struct Guard {
    at::DataPtr holder;
};

void delete_guard(void *guard)
{
    delete static_cast<Guard *>(guard);
}

// Describes a mapped file, and maps nothing.
struct MapGuard final : at::MapAllocator, Guard {
    explicit MapGuard(const at::MapAllocator &real) : at::MapAllocator(real.filename(), 0, 0)
    {
        closed_ = true;
        flags_ = real.flags();
        size_ = real.size();
        fd_ = real.fd();
    }
};

// Opens the file again, as a process that receives the storage does.
struct ManagedMapGuard final : THManagedMapAllocator, Guard {
    ManagedMapGuard(const THManagedMapAllocator &real, size_t size)
        : THManagedMapAllocator(real.manager_handle(), real.filename(),
                                at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE,
                                size)
    {
    }
};

// Copy-on-write needs ordinary memory to be its own context, so those guards are looked up.
std::mutex table_mutex;
std::map<void *, Guard> *by_address; // never destroyed, since storages outlive it

void delete_guard_at(void *address)
{
    std::unique_lock<std::mutex> lock(table_mutex);
    auto entry = by_address->extract(address);
    lock.unlock(); // the holder's end takes the GIL
}

Guard &add_guard_at(void *address)
{
    [[maybe_unused]] static int once = pthread_atfork(
        [] { table_mutex.lock(); }, [] { table_mutex.unlock(); }, [] { table_mutex.unlock(); });
    std::lock_guard<std::mutex> lock(table_mutex);
    by_address = by_address ? by_address : new std::map<void *, Guard>;
    return (*by_address)[address];
}

bool is_guarded(const at::DataPtr &data)
{
    return data.get_deleter() == delete_guard || data.get_deleter() == delete_guard_at ||
           dynamic_cast<Guard *>(at::MapAllocator::fromDataPtr(data)) ||
           dynamic_cast<Guard *>(THManagedMapAllocator::fromDataPtr(data));
}

at::DataPtr guarded(const at::DataPtr &data, size_t size, at::DataPtr &&holder)
{
    auto with = [&](Guard &guard, void *context, at::DeleterFnPtr deleter) {
        guard.holder = std::move(holder);
        return at::DataPtr(data.get(), context, deleter, data.device());
    };
    if (auto *map = at::MapAllocator::fromDataPtr(data)) {
        auto *guard = new MapGuard(*map);
        return with(*guard, static_cast<at::MapAllocator *>(guard), data.get_deleter());
    }
    if (auto *map = THManagedMapAllocator::fromDataPtr(data)) {
        auto *guard = new ManagedMapGuard(*map, size);
        return with(*guard, static_cast<THManagedMapAllocator *>(guard), data.get_deleter());
    }
    if (data.get() == data.get_context())
        return with(add_guard_at(data.get()), data.get(), delete_guard_at);
    auto *guard = new Guard;
    return with(*guard, guard, delete_guard);
}

} // namespace

extern "C" {

c10::Allocator *pinpool_torch_resizer(); // in allocator.cpp

void pinpool_torch_make_resizable(c10::StorageImpl *storage, int is_pinned)
{
    storage->set_allocator(is_pinned ? pinpool_torch_resizer() : c10::GetCPUAllocator());
    storage->set_resizable(true);
}

// keeper takes over the storage's memory. The storage stays at its address, with holder's context.
int pinpool_torch_guard(c10::StorageImpl *storage, c10::StorageImpl *keeper,
                        c10::StorageImpl *holder)
{
    try {
        const at::DataPtr &data = storage->mutable_data_ptr(); // which ends any copy-on-write
        if (!is_guarded(data))
            keeper->set_data_ptr_noswap(storage->set_data_ptr(
                guarded(data, storage->nbytes(), std::move(holder->mutable_data_ptr()))));
        return 1;
    } catch (const std::exception &) {
        return 0;
    }
}
}
