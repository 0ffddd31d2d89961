// Types, sizes, alignment and failures.
#include "support.hpp"

#include <cstring>

static_assert(!std::is_copy_constructible_v<pinpool::buffer<>>);
static_assert(!std::is_copy_assignable_v<pinpool::buffer<>>);
static_assert(std::is_nothrow_move_constructible_v<pinpool::buffer<>>);
static_assert(std::is_nothrow_move_assignable_v<pinned_vector>);
static_assert(!std::is_default_constructible_v<pinpool::allocator<int>>);
static_assert(std::is_nothrow_copy_constructible_v<pinpool::bad_alloc>);
static_assert(std::is_base_of_v<std::bad_alloc, pinpool::bad_alloc>);

template <class Call> static bool throws(pinpool_status status, const char *part, Call call)
{
    try {
        (void)call();
    } catch (const pinpool::bad_alloc &error) {
        pinpool_set_last_error("a later failure");
        return error.status() == status && std::strstr(error.what(), part);
    }
    return false;
}

static bool is_aligned(const void *address, std::size_t alignment)
{
    return address && reinterpret_cast<std::uintptr_t>(address) % alignment == 0;
}

TEST(a_buffer_counts_elements_and_is_empty_once_moved_from)
{
    cudaStream_t stream = new_stream();
    pinpool::buffer<int> buffers[2] = {{10, stream}, {0, stream}};
    REQUIRE(!buffers[1].data() && stats().live_bytes == 10 * sizeof(int));
    buffers[0][9] = 7;
    for (int source : {0, 1}) // the second is an assignment to itself
        buffers[1] = std::move(buffers[source]);
    REQUIRE(!buffers[0].data() && buffers[0].size() == 0);
    REQUIRE(buffers[1].size() == 10 && buffers[1].end()[-1] == 7);
}

TEST(allocators_are_equal_only_with_the_same_stream_and_pool)
{
    pinpool_pool *pool = nullptr;
    OK(pinpool_create(nullptr, &pool));
    pinpool::allocator<int> ints(new_stream(), pool);
    REQUIRE(ints == pinpool::allocator<char>(ints));
    REQUIRE(ints != pinpool::allocator<int>(ints.stream()));
    REQUIRE(ints != pinpool::allocator<int>(new_stream(), pool));
    {
        pinpool::memory_resource resource(ints.stream(), pool);
        REQUIRE(resource == resource && resource != pinpool::memory_resource(nullptr, pool));
        pinned_vector vector(1, ints);
        std::pmr::vector<char> pmr_vector(1, &resource);
        for (const char *data : {vector.data(), pmr_vector.data()}) {
            pinpool_block block;
            OK(pinpool_lookup(data, &block, sizeof block));
            REQUIRE(block.pool == pool);
        }
    }
    OK(pinpool_destroy(pool));
}

TEST(overaligned_types_and_requests_are_aligned)
{
    struct alignas(16384) wide {
        char byte;
    };
    pinpool::memory_resource resource(new_stream());
    pinpool::buffer<char> offset(20 << 10, resource.stream());
    pinpool::buffer<wide> wides(3, resource.stream());
    REQUIRE(is_aligned(wides.data(), alignof(wide)));
    for (std::size_t alignment = 1; alignment <= SIZE; alignment *= 2) {
        void *blocks[] = {resource.allocate(0, alignment), resource.allocate(0, alignment)};
        for (void *block : blocks) {
            REQUIRE(is_aligned(block, alignment));
            resource.deallocate(block, 0, alignment);
        }
    }
}

TEST(a_failure_throws_its_status_and_message)
{
    pinpool::memory_resource resource(new_stream());
    pinpool::allocator<int> ints(resource.stream());
    REQUIRE(throws(PINPOOL_ERR_BUDGET, "max_pinned", [&] { return ints.allocate(2 << 20); }));
    REQUIRE(throws(PINPOOL_ERR_INVALID, "overflows",
                   [&] { return ints.allocate(SIZE_MAX / sizeof(int) + 2); }));
    REQUIRE(throws(PINPOOL_ERR_INVALID, "2 MiB", [&] { return resource.allocate(1, 4 << 20); }));
}

TEST(the_twin_of_cuda_malloc_host_takes_typed_pointers)
{
    float *floats = nullptr;
    CUDA(pinpool_malloc_host(&floats, 100));
    REQUIRE(stats().live_bytes == 100);
    CUDA(pinpool_free_host(floats));
    REQUIRE(pinpool_malloc_host(&floats, 8 << 20) == cudaErrorMemoryAllocation && !floats);
    REQUIRE(pinpool_malloc_host(static_cast<int **>(nullptr), 1) == cudaErrorInvalidValue);
}
