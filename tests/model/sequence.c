/* Runs a sequence of steps, and checks the model and the whole heap after each. */
#include "model/heap_check.h"
#include "model/steps.h"

#include <stdio.h>
#include <string.h>

static const uint8_t *next_choice;
static size_t choices_left;

size_t pick(size_t limit)
{
    size_t value = 0;
    for (size_t range = 1; range < limit && choices_left > 0; range *= 256, choices_left--)
        value = value * 256 + *next_choice++;
    return value % limit;
}

void settle(void)
{
    sim->await_destructors();
    model_update();
}

pinpool_status make(struct call *call)
{
    caller_make(pick(CALLERS), call);
    settle();
    return call->status;
}

static void step_replace_thread(void)
{
    caller_replace(pick(CALLERS));
}

static void take_step(void)
{
    static const struct {
        void (*take)(void);
        size_t weight; /* of 256 */
    } steps[] = {
        {step_decay, 4},    {step_alloc, 66}, {step_free, 20},          {step_record, 66},
        {step_advance, 30}, {step_wait, 8},   {step_lookup, 6},         {step_misuse, 6},
        {step_fence, 10},   {step_graph, 14}, {step_replace_stream, 6}, {step_replace_thread, 2},
        {step_stats, 10},   {step_trim, 4},   {step_reserve, 2},        {step_destroy, 2},
    };
    size_t i = 0;
    for (size_t choice = pick(256); choice >= steps[i].weight; i++)
        choice -= steps[i].weight;
    steps[i].take();
    settle();
    for (struct model_pool *owner = model.pools; owner < model.pools + POOLS; owner++) {
        if (owner->pool)
            check_heap(owner->pool);
    }
}

static void wind_up(void)
{
    for (size_t i = 0; i < GRAPHS; i++)
        end_graph(&model.graphs[i]);
    for (size_t i = 0; i < POOLS; i++)
        destroy_pool(&model.pools[i]);
    callers_stop();
    lanes_allow_all();
    lanes_catch_up();
    lanes_tear_down();
    sim->await_destructors();
    OK(pinpool_shutdown());
    REQUIRE(sim->pinned_bytes() == 0 && sim->events() == 0 && sim->reservations() == 0);
}

size_t run_sequence(const uint8_t *choices, size_t size)
{
    next_choice = choices;
    choices_left = size;
    model = (struct model){0};
    /* This thread's own waits must not ruin a capture. The callers stay in the global mode. */
    CUDA(cudaThreadExchangeStreamCaptureMode(
        &(enum cudaStreamCaptureMode){cudaStreamCaptureModeRelaxed}));
    lanes_set_up();
    callers_start();
    size_t prefix = strlen(failure_context);
    size_t steps = 0;
    while (choices_left > 0) {
        (void)snprintf(failure_context + prefix, sizeof failure_context - prefix,
                       "step %zu: ", ++steps);
        take_step();
    }
    wind_up();
    failure_context[prefix] = '\0';
    return steps;
}
