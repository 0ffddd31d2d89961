/* The hooks of copies. */
#include "interpose/contexts.h"
#include "interpose/counts.h"

/* A program that has only smaller copies never gets a pool, whatever min_staged says. */
enum { SMALLEST_STAGED = 64 << 10 };

/* No copy below this is staged. It rises as pools decline, which saves asking them again. */
static _Atomic size_t threshold = SMALLEST_STAGED;

static inline bool is_small(size_t size)
{
    return size < atomic_load_explicit(&threshold, memory_order_relaxed); /* only a hint */
}

struct attempt {
    pinpool_outcome outcome;
    pinpool_copy_result result;
    int64_t begun;
};

/* The commonest large copy, which this passes on in half the time that asking a pool takes. */
static bool has_pinned_host(CUdeviceptr to, CUdeviceptr from, unsigned flags)
{
    CUpointer_attribute key = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 0;
    return real.PointerGetAttributes(1, &key, (void *[]){&type},
                                     flags & PINPOOL_COPY_TO_HOST ? to : from) == CUDA_SUCCESS &&
           type == CU_MEMORYTYPE_HOST;
}

/* Gives whether the copy is done with. */
static bool stage(struct attempt *attempt, COPY_PARAMETERS, unsigned flags, CUstream stream)
{
    *attempt = (struct attempt){PINPOOL_DECLINED_SMALL, .begun = count_begin()};
    if (is_small(size))
        return false;
    attempt->outcome = has_pinned_host(to, from, flags)
                           ? PINPOOL_DECLINED_MEMORY
                           : pinpool_try_copy(current_pool(), pointer_of(to), pointer_of(from),
                                              size, flags, stream, &attempt->result);
    if (attempt->outcome == PINPOOL_DECLINED_SMALL)
        threshold = size + 1;
    return attempt->outcome <= PINPOOL_COPIED_TO_HOST;
}

static CUresult finish(const struct attempt *attempt, size_t size, CUresult result)
{
    struct counts *counts = &pinpool_interposer_counts;
    count_end(&counts->copies[attempt->outcome], size, attempt->begun + attempt->result.waited_ns);
    if (is_counting)
        counts->waits.nanoseconds += attempt->result.waited_ns;
    return result;
}

#define STAGE_OR_PASS_ON(flags, stream, call)                                                      \
    if (is_small(size) && !is_counting)                                                            \
        return call;                                                                               \
    struct attempt attempt;                                                                        \
    bool is_done = stage(&attempt, to, from, size, flags, stream);                                 \
    return finish(&attempt, size, is_done ? (CUresult)attempt.result.error : (call))

#define COPY_HOOK(name, direction, zero)                                                           \
    CUresult hook_##name(COPY_PARAMETERS)                                                          \
    {                                                                                              \
        STAGE_OR_PASS_ON((direction) | PINPOOL_COPY_SYNC, CU_STREAM_##zero,                        \
                         real.name(to, from, size));                                               \
    }

#define ASYNC_COPY_HOOK(name, direction, zero)                                                     \
    CUresult hook_##name(COPY_PARAMETERS, CUstream stream)                                         \
    {                                                                                              \
        STAGE_OR_PASS_ON(direction, stream ? stream : CU_STREAM_##zero,                            \
                         real.name(to, from, size, stream));                                       \
    }

COPIES(COPY_HOOK)
ASYNC_COPIES(ASYNC_COPY_HOOK)
