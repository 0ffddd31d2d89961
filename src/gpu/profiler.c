#include "gpu/profiler.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) (name)
#define nvtxRangePop() 0
#endif

void pp_profiler_begin(const char *name)
{
    (void)nvtxRangePushA(name);
}

void pp_profiler_end(void)
{
    (void)nvtxRangePop();
}
