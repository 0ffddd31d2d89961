/*
 * Streams that move only when the test says so. Their work is a row of numbered gates, each a host
 * function, so the test knows exactly which records have completed.
 */
#ifndef PINPOOL_TESTS_MODEL_LANES_H
#define PINPOOL_TESTS_MODEL_LANES_H

#include "support/expect.h"

/* A lane's device is its number modulo DEVICES. The first on each is the legacy stream. */
enum { LANES = 10, DEVICES = 2 };

struct lane {
    int device;
    bool is_open; /* it has a stream; one that was destroyed may still have work */
    bool is_capturing;
    cudaStream_t stream;
    cudaEvent_t end; /* stands in for the stream while that cannot be asked */
    unsigned gates;
    unsigned passed;
    unsigned entered; /* these two are shared with the gates */
    unsigned allowed;
};

extern struct lane lanes[LANES];

void lanes_set_up(void);
void lanes_tear_down(void);
/* Makes no CUDA call, and leaves passed as it is until lanes_catch_up. */
void lanes_allow_all(void);
void lanes_catch_up(void);

void lane_open(struct lane *lane);
void lane_close(struct lane *lane);
void lane_add_gate(struct lane *lane);
/* Returns when so many more gates, and the records behind them, have completed. */
void lane_advance(struct lane *lane, unsigned gates);
void lane_begin_capture(struct lane *lane, enum cudaStreamCaptureMode mode);
cudaGraph_t lane_end_capture(struct lane *lane);

#endif
