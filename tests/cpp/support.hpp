// Each test runs in a process of its own, named by the program's argument.
#ifndef PINPOOL_TESTS_CPP_SUPPORT_HPP
#define PINPOOL_TESTS_CPP_SUPPORT_HPP

#include <pinpool.hpp>

#include <vector>

#define REQUIRE(...) require(static_cast<bool>(__VA_ARGS__), __FILE__, __LINE__, #__VA_ARGS__)
#define CUDA(...) REQUIRE((__VA_ARGS__) == cudaSuccess)
#define OK(...) REQUIRE((__VA_ARGS__) == PINPOOL_OK)
#define TEST(name)                                                                                 \
    static void name();                                                                            \
    [[maybe_unused]] static const bool added_##name = add_test(#name, name);                       \
    static void name()

constexpr std::size_t SIZE = 256 << 10;
using pinned_vector = std::vector<char, pinpool::allocator<char>>;

void require(bool holds, const char *file, int line, const char *condition);
bool add_test(const char *name, void (*run)()) noexcept;

cudaStream_t new_stream();
pinpool_stats stats();
// Overwrites every block of SIZE bytes that the default pool will hand out now.
void scribble();

// A copy of SIZE bytes to the device that cannot begin before resume. One at a time.
class stuck_copy
{
  public:
    // Allocates, so it comes before any stream is stopped.
    stuck_copy();
    void start(const void *from, cudaStream_t stream);
    static void resume();
    // Scribbles, resumes, and says whether the device got bytes of this value.
    bool delivers(char value);

  private:
    void *device_ = nullptr;
    int ordinal_ = 0;
};

#endif
