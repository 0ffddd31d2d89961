/* The simulator punishes what CUDA punishes. Run on a GPU, these check it against the real thing.
 */
#include "support/fixtures.h"

#include <stdlib.h>

TEST(a_copy_from_pinned_memory_reads_it_later)
{
    void *device = new_device_memory(KIB);
    void *host;
    CUDA(cudaHostAlloc(&host, KIB, cudaHostAllocDefault));
    cudaStream_t stream = new_stopped_stream();
    CUDA(cudaMemcpyAsync(device, memset(host, 1, KIB), KIB, cudaMemcpyDefault, stream));
    ck_assert_int_eq(cudaStreamQuery(stream), cudaErrorNotReady);
    CUDA(cudaGetLastError());
    memset(host, 2, KIB);
    resume_and_finish(stream);
    ck_assert(device_bytes_are(device, KIB, 2));
    CUDA(cudaFreeHost(host));
}

static void *pin_in_global_mode(void *unused)
{
    void *host;
    ck_assert_int_eq(cudaHostAlloc(&host, 2 * MIB, 0), cudaErrorStreamCaptureUnsupported);
    return unused;
}

enum offence { PIN_ELSEWHERE, ASK_FOR_ID, SYNCHRONIZE_DEVICE };
static const enum offence offences[] = {PIN_ELSEWHERE, ASK_FOR_ID, SYNCHRONIZE_DEVICE};

TEST_EACH(an_unsafe_call_ruins_a_capture, offences)
{
    cudaStream_t stream = new_stream();
    unsigned long long id;
    enum offence offence = offences[_i];
    CUDA(cudaStreamBeginCapture(stream, offence == PIN_ELSEWHERE ? cudaStreamCaptureModeGlobal
                                                                 : cudaStreamCaptureModeRelaxed));
    if (offence == PIN_ELSEWHERE)
        join_thread(start_thread(pin_in_global_mode, NULL));
    else
        ck_assert(offence == ASK_FOR_ID ? cudaStreamGetId(stream, &id) : cudaDeviceSynchronize());
    cudaGraph_t graph;
    ck_assert_int_eq(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
}

TEST(a_copy_cannot_span_two_registrations)
{
    void *device = new_device_memory(4 * MIB);
    char *host = aligned_alloc(2 * MIB, 4 * MIB);
    CUDA(cudaHostRegister(host, 2 * MIB, cudaHostRegisterDefault));
    CUDA(cudaHostRegister(host + 2 * MIB, 2 * MIB, cudaHostRegisterDefault));
    ck_assert_int_eq(cudaMemcpyAsync(device, host, 4 * MIB, cudaMemcpyHostToDevice, NULL),
                     cudaErrorInvalidValue);
    CUDA(cudaHostUnregister(host));
    CUDA(cudaHostUnregister(host + 2 * MIB));
    free(host);
}

static atomic_bool unpinned;

static void *unpin(void *host)
{
    CUDA(cudaFreeHost(host));
    unpinned = true;
    return NULL;
}

TEST(unpinning_waits_for_an_unrelated_stream)
{
    void *host;
    CUDA(cudaHostAlloc(&host, 2 * MIB, cudaHostAllocDefault));
    new_stopped_stream();
    pthread_t thread = start_thread(unpin, host);
    sleep_ms(100);
    ck_assert(!unpinned);
    resume_stream();
    join_thread(thread);
}

TEST(the_legacy_stream_waits_for_blocking_streams)
{
    cudaEvent_t event;
    CUDA(cudaEventCreate(&event));
    CUDA(cudaEventQuery(event));
    stop_stream(cudaStreamPerThread);
    CUDA(cudaEventRecord(event, cudaStreamLegacy));
    sleep_ms(20);
    ck_assert_int_eq(cudaEventQuery(event), cudaErrorNotReady);
    resume_stream();
    CUDA(cudaEventSynchronize(event));
    CUDA(cudaEventDestroy(event));
}

static void *ask_about_capture(void *stream)
{
    enum cudaStreamCaptureStatus status;
    CUDA(cudaStreamIsCapturing(stream, &status));
    return NULL;
}

SIM_TEST(a_runtime_call_on_a_new_thread_makes_a_context_on_device_0)
{
    CUDA(cudaSetDevice(1));
    cudaStream_t stream = new_stream();
    ck_assert(!sim->has_context(0));
    join_thread(start_thread(ask_about_capture, stream));
    ck_assert(sim->has_context(0));
}

SIM_TEST(an_event_works_only_on_its_own_contexts_streams)
{
    cudaEvent_t event;
    CUDA(cudaEventCreate(&event));
    CUDA(cudaSetDevice(1));
    ck_assert_int_eq(cudaEventRecord(event, new_stream()), cudaErrorInvalidResourceHandle);
    CUDA(cudaEventDestroy(event));
}
