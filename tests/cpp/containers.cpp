// Every way in which a container gives up memory that a copy is still reading.
#include "support.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <memory>

using allocator = pinpool::allocator<char>;

// The other tests would pass by luck if this did not hold.
TEST(a_free_with_no_record_does_corrupt_the_copy)
{
    stuck_copy copy;
    cudaStream_t stream = new_stream();
    char *block = allocator(stream).allocate(SIZE);
    copy.start(std::memset(block, 1, SIZE), stream);
    OK(pinpool_free(block));
    REQUIRE(!copy.delivers(1));
}

TEST(a_buffer_protects_its_copy_when_destroyed_or_assigned_to)
{
    stuck_copy copy;
    cudaStream_t stream = new_stream();
    {
        pinpool::buffer<char> first(SIZE, stream);
        std::fill(first.begin(), first.end(), 1);
        copy.start(first.data(), stream);
        pinpool::buffer<char> second(std::move(first));
    }
    REQUIRE(copy.delivers(1));

    pinpool::buffer<char> target(SIZE, stream);
    pinpool::buffer<char> other(SIZE, new_stream());
    copy.start(std::memset(target.data(), 2, SIZE), stream);
    target = std::move(other);
    REQUIRE(target.stream() != stream && stats().live_bytes == SIZE);
    REQUIRE(copy.delivers(2));
}

TEST(a_vector_protects_its_copy_when_it_grows_or_is_destroyed)
{
    stuck_copy copy;
    cudaStream_t stream = new_stream();
    auto vector = std::make_unique<pinned_vector>(SIZE, 1, allocator(stream));
    copy.start(vector->data(), stream);
    vector->push_back(1);
    REQUIRE(copy.delivers(1));

    copy.start(vector->data(), stream);
    vector.reset();
    REQUIRE(copy.delivers(1));
}

TEST(the_stream_follows_the_memory_through_a_swap_and_a_move)
{
    stuck_copy copy;
    allocator busy(new_stream());
    allocator idle(new_stream());
    for (bool swapped : {true, false}) {
        pinned_vector source(SIZE, 1, busy);
        {
            pinned_vector target(SIZE, 2, idle);
            copy.start(source.data(), busy.stream());
            if (swapped)
                target.swap(source);
            else
                target = std::move(source);
            REQUIRE(target.get_allocator() == busy);
        }
        REQUIRE(copy.delivers(1));
    }
}

TEST(an_assignment_protects_the_targets_old_memory)
{
    stuck_copy copy;
    allocator busy(new_stream());
    pinned_vector source(2 * SIZE, 2, allocator(new_stream()));
    pinned_vector target(SIZE, 1, busy);
    copy.start(target.data(), busy.stream());
    target = source;
    REQUIRE(target.get_allocator() == busy && pinned_vector(target).get_allocator() == busy);
    REQUIRE(copy.delivers(1));

    std::fill(target.begin(), target.end(), 3);
    copy.start(target.data(), busy.stream());
    target = std::move(source);
    REQUIRE(copy.delivers(3));
}

TEST(a_rebound_allocator_keeps_its_stream)
{
    stuck_copy copy;
    allocator chars(new_stream());
    std::list<std::array<char, SIZE>, pinpool::allocator<std::array<char, SIZE>>> list(1, chars);
    list.front().fill(1);
    copy.start(list.front().data(), chars.stream());
    list.clear();
    REQUIRE(copy.delivers(1));
}

TEST(a_pmr_vector_protects_its_copy_and_keeps_its_resource)
{
    stuck_copy copy;
    pinpool::memory_resource busy(new_stream());
    pinpool::memory_resource idle(new_stream());
    {
        std::pmr::vector<char> vector(SIZE, 1, &busy);
        copy.start(vector.data(), busy.stream());
        vector.resize(2 * SIZE, 1);
        REQUIRE(copy.delivers(1));

        copy.start(vector.data(), busy.stream());
        std::pmr::vector<char> other(&idle);
        other = std::move(vector);
    }
    REQUIRE(copy.delivers(1));
}
