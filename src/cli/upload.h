/* Three ways to get the input to the GPU, each timed and verified. */
#ifndef PINPOOL_CLI_UPLOAD_H
#define PINPOOL_CLI_UPLOAD_H

#include "input.h"

enum method { THROUGH_POOL, FROM_PAGEABLE, PIN_EACH_BATCH, METHODS };

struct upload_result {
    int device;
    char device_name[256];
    bool simulated;
    uint64_t bytes;
    size_t batch_size;
    double seconds[METHODS];
    pinpool_stats stats;
    pinpool_description pool;
};

/* Uploads all of the input to the current device, once by each method. */
enum outcome upload_all(struct input *input, pinpool_pool *pool, size_t batch_size, bool direct,
                        struct upload_result *result);

#endif
