/* Learning when a captured graph is gone. */
#include "gpu/driver.h"

#include "base/error.h"

pinpool_status pp_gpu_create_token(void (*on_release)(void *), void *argument, gpu_token *token)
{
    return CHECKED(UserObjectCreate, token, argument, on_release, 1,
                   CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
}

/* A ruined capture names no graph: its end destroys the graph, also one that the program gave. */
pinpool_status pp_gpu_share_token(gpu_token token, gpu_stream stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    pinpool_status status =
        CHECKED(StreamGetCaptureInfo, stream, &capture, NULL, &graph, NULL, NULL);
    if (status != PINPOOL_OK || capture == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
        return status;
    if (capture == CU_STREAM_CAPTURE_STATUS_NONE)
        return FAIL(PINPOOL_ERR_CUDA, "the stream's capture ended during the record");
    return CHECKED(GraphRetainUserObject, graph, token, 1, 0);
}

void pp_gpu_release_token(gpu_token token)
{
    (void)UNDO(UserObjectRelease, token, 1);
}
