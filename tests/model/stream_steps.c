/* What the program does with its streams and graphs, between its calls of the library. */
#include "model/steps.h"

static struct lane *pick_open_lane(void)
{
    size_t index = pick(LANES);
    while (!lanes[index].is_open)
        index = (index + 1) % LANES;
    return &lanes[index];
}

struct lane *pick_lane(void)
{
    struct lane *lane = pick_open_lane();
    if (!lane->is_capturing && pick(4) > 0)
        lane_add_gate(lane);
    return lane;
}

void step_advance(void)
{
    struct lane *lane = &PICK_FROM(lanes);
    lane_advance(lane, 1 + (unsigned)pick(4));
}

/* The new stream gets the old one's handle, perhaps while that still has work. */
void step_replace_stream(void)
{
    struct lane *old = pick_open_lane();
    for (struct lane *lane = lanes; lane < lanes + LANES && old->stream && !old->is_capturing;
         lane++) {
        if (!lane->is_open && lane->passed == lane->gates) {
            lane_close(old);
            lane_open(lane);
            return;
        }
    }
}

static void begin_capture(struct model_graph *graph)
{
    static const enum cudaStreamCaptureMode modes[] = {cudaStreamCaptureModeGlobal,
                                                       cudaStreamCaptureModeThreadLocal,
                                                       cudaStreamCaptureModeRelaxed};
    struct lane *lane = pick_open_lane();
    if (!lane->stream || lane->is_capturing)
        return;
    lane_begin_capture(lane, PICK_FROM(modes));
    *graph = (struct model_graph){.capturing = lane};
}

static void launch(struct model_graph *graph)
{
    struct lane *lane = pick_lane();
    if (lane->is_capturing)
        return;
    lane_add_gate(lane); /* also makes the lane's device the current one */
    CUDA(cudaGraphLaunch(graph->executable, lane->stream));
    graph->launches.gate[lane - lanes] = lane->gates;
}

static void end_capture(struct model_graph *graph)
{
    graph->graph = lane_end_capture(graph->capturing);
    graph->capturing = NULL;
}

static void destroy_graph(struct model_graph *graph)
{
    CUDA(cudaGraphDestroy(graph->graph));
    graph->graph = NULL;
}

static void destroy_executable(struct model_graph *graph)
{
    CUDA(cudaGraphExecDestroy(graph->executable));
    graph->executable = NULL;
}

void end_graph(struct model_graph *graph)
{
    if (graph->capturing)
        end_capture(graph);
    if (graph->graph)
        destroy_graph(graph);
    if (graph->executable)
        destroy_executable(graph);
}

void step_graph(void)
{
    struct model_graph *graph = &PICK_FROM(model.graphs);
    bool builds = pick(2);
    if (graph_is_gone(graph))
        begin_capture(graph);
    else if (graph->capturing)
        end_capture(graph);
    else if (graph->graph && !graph->executable && builds)
        CUDA(cudaGraphInstantiate(&graph->executable, graph->graph, 0));
    else if (graph->executable && builds)
        launch(graph);
    else if (graph->graph)
        destroy_graph(graph);
    else if (graph->executable)
        destroy_executable(graph);
}
