/*
 * pinpool for C++17: an owning buffer, a standard allocator and a memory resource.
 *
 * Each is given a stream. Memory that it releases is not reused before the work enqueued on that
 * stream until then has completed. The stream and the pool must outlive the memory. A release may
 * come from any thread, but makes CUDA calls, so it is not for a host function. It may change
 * pinpool_last_error, and holds the block if its record fails.
 *
 * Here 0, cudaStreamLegacy and cudaStreamPerThread each stand for all default streams. Such a
 * release records on the legacy stream of each device in use, which is a barrier between its
 * blocking streams. If one of those is capturing, the free is put off, as a lazy one is.
 *
 * Memory that is released while its stream captures is held by that graph. Releasing a block that a
 * graph holds waits for all earlier GPU work. If a container outlives the capture, or another
 * thread releases it while your per-thread stream captures, call pinpool_record during the capture.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_HPP
#define PINPOOL_HPP

#if __cplusplus < 201703L
#error "pinpool.hpp needs C++17; pinpool.h works with any standard"
#endif

#include <pinpool.h>
#include <pinpool/compat.h>
#include <pinpool/lazy.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory_resource>
#include <new>
#include <type_traits>
#include <utility>

namespace pinpool
{

/* Thrown by a failed allocation. Nothing else here throws. */
class bad_alloc : public std::bad_alloc
{
  public:
    bad_alloc(pinpool_status status, const char *message) noexcept : status_(status)
    {
        (void)std::snprintf(message_, sizeof message_, "%s", message);
    }

    pinpool_status status() const noexcept
    {
        return status_;
    }

    const char *what() const noexcept override
    {
        return message_;
    }

  private:
    pinpool_status status_;
    char message_[512]; /* not a string: the heap may be what ran out */
};

namespace detail
{

inline void *allocate(pinpool_pool *pool, std::size_t size, std::size_t alignment)
{
    constexpr std::size_t always_given = 64;
    void *block = nullptr;
    pinpool_lazy_flush(); /* for releases that a capture put off */
    pinpool_status status = pool ? PINPOOL_OK : pinpool_default(nullptr, &pool);
    if (status == PINPOOL_OK)
        status = alignment <= always_given
                     ? pinpool_alloc(pool, size, &block)
                     : pinpool_alloc_ex(pool, size, alignment, PINPOOL_WAIT_DEFAULT, &block);
    if (status != PINPOOL_OK)
        throw bad_alloc(status, pinpool_last_error());
    return block;
}

/*
 * Which default stream a copy went to depends on the file, the thread and the current device that
 * enqueued it, and a destructor knows none of them. An event on a device's legacy stream follows
 * the work of all its default streams, so this records on that of every device in use.
 */
inline void free_after_default_streams(void *block) noexcept
{
    constexpr int most_devices = 64;
    pinpool_device_stream legacy[most_devices];
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) {
        (void)cudaGetLastError();
        count = 0;
    }
    if (count == 0 || count > most_devices) {
        (void)pinpool_free_host(block);
        return;
    }
    for (int device = 0; device < count; device++)
        legacy[device] = {nullptr, device};
    (void)pinpool_lazy_free(block, legacy, static_cast<std::size_t>(count));
}

/*
 * A failed record holds the block, so there is nothing to report. No name here is a macro that
 * follows CUDA_API_PER_THREAD_DEFAULT_STREAM: this is the same function in every file.
 */
inline void release(void *block, cudaStream_t stream) noexcept
{
    if (!block)
        return;
    bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
    /* Of the default streams, only the thread's own can be capturing. */
    pinpool_status status = pinpool_record_per_thread(block, is_default ? nullptr : stream);
    /*
     * Under capture the record gave the block to the graph, and no event can mark the work from
     * before the capture. Asking the runtime about the stream could create a context.
     */
    if (status == PINPOOL_OK && pinpool_wait(block, 0) == PINPOOL_ERR_BUSY)
        (void)pinpool_free_host(block);
    else if (status == PINPOOL_OK && is_default)
        free_after_default_streams(block);
    else
        (void)pinpool_free(block);
}

} // namespace detail

/*
 * A standard allocator. It has no default constructor, so that no container is without a stream.
 * The stream follows the memory through a move or a swap; a copy assignment keeps the target's.
 * Two are equal if their streams and pools are.
 */
template <class T> class allocator
{
  public:
    using value_type = T;
    using propagate_on_container_copy_assignment = std::false_type;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    using is_always_equal = std::false_type;

    /* A null pool is the default pool. */
    explicit allocator(cudaStream_t stream, pinpool_pool *pool = nullptr) noexcept
        : stream_(stream), pool_(pool)
    {
    }

    template <class U>
    allocator(const allocator<U> &other) noexcept : stream_(other.stream()), pool_(other.pool())
    {
    }

    [[nodiscard]] T *allocate(std::size_t count) const
    {
        constexpr std::size_t each = sizeof(T); // NOLINT(bugprone-sizeof-expression): any T will do
        if (count > SIZE_MAX / each)
            throw bad_alloc(PINPOOL_ERR_INVALID, "pinpool: the size in bytes overflows size_t");
        return static_cast<T *>(detail::allocate(pool_, count * each, alignof(T)));
    }

    void deallocate(T *block, std::size_t) const noexcept
    {
        detail::release(block, stream_);
    }

    cudaStream_t stream() const noexcept
    {
        return stream_;
    }

    pinpool_pool *pool() const noexcept
    {
        return pool_;
    }

  private:
    cudaStream_t stream_;
    pinpool_pool *pool_;
};

template <class T, class U> bool operator==(const allocator<T> &a, const allocator<U> &b) noexcept
{
    return a.stream() == b.stream() && a.pool() == b.pool();
}

template <class T, class U> bool operator!=(const allocator<T> &a, const allocator<U> &b) noexcept
{
    return !(a == b);
}

/* Owns an array that it neither initializes nor ever writes to. One that is moved from is empty. */
template <class T = std::byte> class buffer
{
    static_assert(std::is_trivially_copyable_v<T>, "a buffer runs no constructor or destructor");

  public:
    using value_type = T;

    buffer() noexcept = default;

    /* A null pool is the default pool. */
    buffer(std::size_t count, cudaStream_t stream, pinpool_pool *pool = nullptr)
        : data_(allocator<T>(stream, pool).allocate(count)), size_(count), stream_(stream)
    {
    }

    buffer(buffer &&other) noexcept
    {
        swap(other);
    }

    buffer &operator=(buffer &&other) noexcept
    {
        buffer(std::move(other)).swap(*this);
        return *this;
    }

    ~buffer()
    {
        detail::release(data_, stream_);
    }

    void swap(buffer &other) noexcept
    {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        std::swap(stream_, other.stream_);
    }

    /* As with unique_ptr, a const buffer's elements are not const. */
    T *data() const noexcept
    {
        return data_;
    }

    std::size_t size() const noexcept
    {
        return size_;
    }

    T *begin() const noexcept
    {
        return data_;
    }

    T *end() const noexcept
    {
        return data_ + size_;
    }

    T &operator[](std::size_t index) const noexcept
    {
        return data_[index];
    }

    cudaStream_t stream() const noexcept
    {
        return stream_;
    }

  private:
    T *data_ = nullptr;
    std::size_t size_ = 0;
    cudaStream_t stream_ = nullptr;
};

/*
 * For std::pmr containers. Give it to them directly: a pooling resource reuses memory by itself. It
 * equals only itself, so between two a move assignment writes to the elements, and a swap is
 * undefined.
 */
class memory_resource final : public std::pmr::memory_resource
{
  public:
    /* A null pool is the default pool. */
    explicit memory_resource(cudaStream_t stream, pinpool_pool *pool = nullptr) noexcept
        : stream_(stream), pool_(pool)
    {
    }

    /* An assignment would change the stream under the containers that point here. */
    memory_resource(const memory_resource &) = delete;
    memory_resource &operator=(const memory_resource &) = delete;

    cudaStream_t stream() const noexcept
    {
        return stream_;
    }

    pinpool_pool *pool() const noexcept
    {
        return pool_;
    }

  private:
    /* A resource may not give a null pointer, even for no bytes. */
    void *do_allocate(std::size_t size, std::size_t alignment) override
    {
        return detail::allocate(pool_, size > 0 ? size : 1, alignment);
    }

    void do_deallocate(void *block, std::size_t, std::size_t) noexcept override
    {
        detail::release(block, stream_);
    }

    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override
    {
        return this == &other;
    }

    cudaStream_t stream_;
    pinpool_pool *pool_;
};

} // namespace pinpool

#endif
