#include "model/lanes.h"

#include <pthread.h>

struct lane lanes[LANES];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t moved = PTHREAD_COND_INITIALIZER;

static void gate(void *argument)
{
    struct lane *lane = argument;
    pthread_mutex_lock(&mutex);
    lane->entered++;
    pthread_cond_broadcast(&moved);
    while (lane->allowed < lane->entered)
        pthread_cond_wait(&moved, &mutex);
    pthread_mutex_unlock(&mutex);
}

static void allow(struct lane *lane, unsigned gates)
{
    pthread_mutex_lock(&mutex);
    lane->allowed = gates;
    pthread_cond_broadcast(&moved);
    pthread_mutex_unlock(&mutex);
}

static void mark_end(struct lane *lane)
{
    CUDA(cudaSetDevice(lane->device));
    CUDA(cudaEventRecord(lane->end, lane->stream));
}

static void catch_up(struct lane *lane)
{
    if (lane->passed == lane->allowed)
        return;
    lane->passed = lane->allowed;
    if (lane->passed < lane->gates) {
        pthread_mutex_lock(&mutex);
        while (lane->entered <= lane->passed)
            pthread_cond_wait(&moved, &mutex);
        pthread_mutex_unlock(&mutex);
        return;
    }
    if (lane->is_open && !lane->is_capturing)
        mark_end(lane);
    CUDA(cudaEventSynchronize(lane->end));
}

void lanes_set_up(void)
{
    for (int i = 0; i < LANES; i++) {
        lanes[i] = (struct lane){.device = i % DEVICES, .is_open = i < DEVICES};
        CUDA(cudaSetDevice(lanes[i].device));
        CUDA(cudaEventCreate(&lanes[i].end));
        if (i >= DEVICES && i < LANES / 2)
            lane_open(&lanes[i]);
    }
}

void lanes_tear_down(void)
{
    for (struct lane *lane = lanes; lane < lanes + LANES; lane++) {
        if (lane->is_open && lane->stream)
            lane_close(lane);
        CUDA(cudaEventDestroy(lane->end));
    }
}

void lanes_allow_all(void)
{
    for (struct lane *lane = lanes; lane < lanes + LANES; lane++)
        allow(lane, lane->gates);
}

void lanes_catch_up(void)
{
    for (struct lane *lane = lanes; lane < lanes + LANES; lane++)
        catch_up(lane);
}

void lane_open(struct lane *lane)
{
    CUDA(cudaSetDevice(lane->device));
    CUDA(cudaStreamCreateWithFlags(&lane->stream, cudaStreamNonBlocking));
    lane->is_open = true;
}

void lane_close(struct lane *lane)
{
    mark_end(lane);
    CUDA(cudaStreamDestroy(lane->stream));
    lane->is_open = false;
}

void lane_add_gate(struct lane *lane)
{
    lane->gates++;
    CUDA(cudaSetDevice(lane->device));
    CUDA(cudaLaunchHostFunc(lane->stream, gate, lane));
}

void lane_advance(struct lane *lane, unsigned gates)
{
    allow(lane, (unsigned)min_size(lane->passed + gates, lane->gates));
    catch_up(lane);
}

void lane_begin_capture(struct lane *lane, enum cudaStreamCaptureMode mode)
{
    mark_end(lane);
    CUDA(cudaStreamBeginCapture(lane->stream, mode));
    lane->is_capturing = true;
}

cudaGraph_t lane_end_capture(struct lane *lane)
{
    cudaGraph_t graph;
    CUDA(cudaStreamEndCapture(lane->stream, &graph));
    lane->is_capturing = false;
    return graph;
}
