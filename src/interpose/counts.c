/* The counts, and the hooks that are there only to time waits for the GPU. */
#include "interpose/counts.h"

#include "interpose/driver.h"

#include <pthread.h>
#include <string.h>

struct counts pinpool_interposer_counts;
bool is_counting;

static void forget_the_parents(void)
{
    if (is_counting)
        memset(&pinpool_interposer_counts, 0, sizeof pinpool_interposer_counts);
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    (void)pthread_atfork(NULL, NULL, forget_the_parents);
}

#define WAIT_HOOK(name, parameter, argument)                                                       \
    CUresult hook_##name(parameter)                                                                \
    {                                                                                              \
        int64_t begun = count_begin();                                                             \
        CUresult result = real.name(argument);                                                     \
        count_end(&pinpool_interposer_counts.waits, 0, begun);                                     \
        return result;                                                                             \
    }

WAIT_HOOK(CtxSynchronize, void, )
WAIT_HOOK(CtxSynchronize_v2, CUcontext context, context)
WAIT_HOOK(StreamSynchronize, CUstream stream, stream)
WAIT_HOOK(StreamSynchronize_ptsz, CUstream stream, stream)
WAIT_HOOK(EventSynchronize, CUevent event, event)
