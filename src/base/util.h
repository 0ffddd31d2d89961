/* Units, arithmetic and compiler hints. */
#ifndef PINPOOL_BASE_UTIL_H
#define PINPOOL_BASE_UTIL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* The library's own units, whatever the kernel's page size is. */
#define PAGE_SHIFT 12
#define PAGE_BYTES ((size_t)1 << PAGE_SHIFT)
#define GRANULE_SHIFT 21
#define GRANULE_BYTES ((size_t)1 << GRANULE_SHIFT)
#define CACHE_LINE 64

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define NOINLINE __attribute__((noinline))
#define ALWAYS_INLINE inline __attribute__((always_inline))

/* Static room for such variables can run out, and then dlopen fails. The driver's must not. */
#ifdef PINPOOL_INTERPOSER
#define FAST_TLS
#else
#define FAST_TLS __attribute__((tls_model("initial-exec")))
#endif

#define ARRAY_LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member)                                                        \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* For values that order nothing: counters, hints, and fields that another word validates. */
#define LOAD_RELAXED(object) atomic_load_explicit(object, memory_order_relaxed)
#define STORE_RELAXED(object, value) atomic_store_explicit(object, value, memory_order_relaxed)

/* Internal invariants only: a caller's mistake gets a status. On with --enable-assertions. */
#ifdef PINPOOL_ASSERTIONS
#include <assert.h>
#define ASSERT(condition) assert(condition)
#else
#define ASSERT(condition) ((void)sizeof(condition))
#endif

/* For each turn of a spinning loop. */
static inline void relax_processor(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* A difference that stops at 0. */
static inline size_t less(size_t value, size_t amount)
{
    return value > amount ? value - amount : 0;
}

/* unit is a power of two. */
static inline size_t round_up(size_t value, size_t unit)
{
    return (value + unit - 1) & ~(unit - 1);
}

static inline size_t round_down(size_t value, size_t unit)
{
    return value & ~(unit - 1);
}

/* How far address lies below the next multiple of alignment. */
static inline size_t padding_to(const void *address, size_t alignment)
{
    return -(uintptr_t)address & (alignment - 1);
}

static inline unsigned floor_log2(size_t value)
{
    return 63U - (unsigned)__builtin_clzll(value);
}

#endif
