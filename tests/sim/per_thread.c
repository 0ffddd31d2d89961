/* The names that CUDA's header uses in a program compiled for per-thread default streams. */
#include "internal.h"

#define OWN(stream) ((stream) ? (stream) : cudaStreamPerThread)
#define TWIN(name, parameters, ...)                                                                \
    EXPORT cudaError_t name##_ptsz parameters;                                                     \
    cudaError_t name##_ptsz parameters                                                             \
    {                                                                                              \
        return name(__VA_ARGS__);                                                                  \
    }

/* clang-format off */
TWIN(cudaStreamSynchronize, (cudaStream_t s), OWN(s))
TWIN(cudaStreamQuery, (cudaStream_t s), OWN(s))
TWIN(cudaStreamGetId, (cudaStream_t s, unsigned long long *id), OWN(s), id)
TWIN(cudaStreamWaitEvent, (cudaStream_t s, cudaEvent_t e, unsigned flags), OWN(s), e, flags)
TWIN(cudaStreamIsCapturing, (cudaStream_t s, enum cudaStreamCaptureStatus *out), OWN(s), out)
TWIN(cudaStreamBeginCapture, (cudaStream_t s, enum cudaStreamCaptureMode mode), OWN(s), mode)
TWIN(cudaStreamEndCapture, (cudaStream_t s, cudaGraph_t *graph), OWN(s), graph)
TWIN(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t s), graph, OWN(s))
TWIN(cudaEventRecord, (cudaEvent_t e, cudaStream_t s), e, OWN(s))
TWIN(cudaLaunchHostFunc, (cudaStream_t s, cudaHostFn_t fn, void *data), OWN(s), fn, data)
TWIN(cudaMemsetAsync, (void *to, int value, size_t n, cudaStream_t s), to, value, n, OWN(s))
TWIN(cudaMemcpyAsync, (void *to, const void *from, size_t n, enum cudaMemcpyKind k, cudaStream_t s),
     to, from, n, k, OWN(s))

EXPORT cudaError_t cudaMemset_ptds(void *to, int value, size_t size);
/* clang-format on */

cudaError_t cudaMemset_ptds(void *to, int value, size_t size)
{
    return cudaMemsetAsync(to, value, size, cudaStreamPerThread);
}
