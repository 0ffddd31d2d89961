/* The steps that a sequence is made of, and the choices that they draw on. */
#ifndef PINPOOL_TESTS_MODEL_STEPS_H
#define PINPOOL_TESTS_MODEL_STEPS_H

#include "model/callers.h"
#include "model/model.h"

/* sequence.c */

/* Any bytes are a sequence. Gives its number of steps. */
size_t run_sequence(const uint8_t *choices, size_t size);
size_t pick(size_t limit);
#define PICK_FROM(array) ((array)[pick(ARRAY_LENGTH(array))])
/* On any caller. The model is up to date afterwards. */
pinpool_status make(struct call *call);
/* Waits for what CUDA does on its own thread, then updates the model. */
void settle(void);

/* pool_steps.c */

/* Makes the pool if there is none. */
struct model_pool *pick_pool(void);
void destroy_pool(struct model_pool *owner);
void step_destroy(void);
void step_reserve(void);
void step_trim(void);
void step_decay(void);
void step_stats(void);

/* block_steps.c */

void free_block(struct model_block *block);
void step_alloc(void);
void step_free(void);
void step_record(void);
void step_wait(void);
void step_lookup(void);
void step_misuse(void);
void step_fence(void);

/* stream_steps.c */

/* An open lane, perhaps with new work on it. */
struct lane *pick_lane(void);
void end_graph(struct model_graph *graph);
void step_advance(void);
void step_replace_stream(void);
void step_graph(void);

#endif
