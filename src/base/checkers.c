#include "base/checkers.h"

#ifdef PINPOOL_VALGRIND
#include <valgrind/memcheck.h>
#define TELL_VALGRIND(request) request
#else
#define TELL_VALGRIND(request) ((void)0)
#endif

/* Weak, so that one build of the library serves programs with ASan and without. */
__attribute__((weak, visibility("default"))) void
__asan_poison_memory_region(const volatile void *memory, size_t size);
__attribute__((weak, visibility("default"))) void
__asan_unpoison_memory_region(const volatile void *memory, size_t size);

void pp_checkers_allow(void *memory, size_t size)
{
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(memory, size);
    TELL_VALGRIND((void)VALGRIND_MAKE_MEM_DEFINED(memory, size));
}

void pp_checkers_forbid(void *memory, size_t size)
{
    if (__asan_poison_memory_region)
        __asan_poison_memory_region(memory, size);
    TELL_VALGRIND((void)VALGRIND_MAKE_MEM_NOACCESS(memory, size));
}

void pp_checkers_begin_block(void *block, size_t size)
{
    TELL_VALGRIND(VALGRIND_MALLOCLIKE_BLOCK(block, size, 0, 1));
    pp_checkers_allow(block, size);
}

void pp_checkers_end_block(void *block, size_t size)
{
    TELL_VALGRIND(VALGRIND_FREELIKE_BLOCK(block, 0));
    pp_checkers_forbid(block, size);
}
