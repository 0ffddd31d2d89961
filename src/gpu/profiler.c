#include "gpu/profiler.h"

#include <stdatomic.h>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxInitialize(reserved) ((void)0)
#define nvtxRangePushA(name) (name)
#define nvtxRangePop() 0
#endif

/*
 * NVTX would initialize itself at its first call. But other threads then read its table while it is
 * written, or spin until it is done, which in a forked child is never. Here they lose their range.
 */
static bool is_ready(void)
{
    enum { UNSTARTED, STARTING, READY };
    static atomic_int state;
    int seen = state;
    if (seen != UNSTARTED || !atomic_compare_exchange_strong(&state, &seen, STARTING))
        return seen == READY;
    nvtxInitialize(NULL);
    state = READY;
    return true;
}

bool pp_profiler_begin(const char *name)
{
    if (!is_ready())
        return false;
    (void)nvtxRangePushA(name);
    return true;
}

void pp_profiler_end(bool has_begun)
{
    if (has_begun)
        (void)nvtxRangePop();
}
