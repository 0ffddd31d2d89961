/*
 * The uses that were recorded under stream capture.
 *
 * Such work runs whenever its graph is launched, so no event can mark its end. Each use gives the
 * graph a token instead. CUDA copies the token to every clone and executable, and tells us when the
 * last of them is gone and its launches have ended. It does that on any thread, perhaps inside one
 * of the program's CUDA calls, so ending a hold makes no CUDA call and takes no lock that spans
 * one.
 *
 * One lock serves every pool, because a token can outlive its pool.
 */
#ifndef PINPOOL_STREAM_GRAPH_HOLDS_H
#define PINPOOL_STREAM_GRAPH_HOLDS_H

#include "base/hash.h"
#include "base/list.h"
#include "gpu/gpu.h"

/* Told of each hold that has an owner. Both run under RANK_GRAPHS. */
struct hold_watcher {
    void (*begin)(void *context, void *owner);
    void (*end)(void *context, void *owner);
    void *context;
};

struct graph_holds {
    struct hold_watcher watcher;
    struct list all;
    struct hash_table by_fence;
    size_t owned;
};

void pp_graph_holds_init(struct graph_holds *holds, struct hold_watcher watcher);
/* The holds that are left will end unnoticed. */
void pp_graph_holds_destroy(struct graph_holds *holds);
void pp_graph_holds_enter_child(void);

/* Takes either an owner or a fence's position. After a failure the watcher is told nothing. */
pinpool_status pp_graph_holds_add(struct graph_holds *holds, gpu_stream stream, void *owner,
                                  uint64_t fence);
bool pp_graph_holds_has_fence(struct graph_holds *holds, uint64_t fence);
/* When the oldest hold that has an owner began, or 0 if there is none. */
int64_t pp_graph_holds_oldest_tick(struct graph_holds *holds);
/* Counts the holds that have an owner. Once that is 0, no earlier one will reach the watcher. */
size_t pp_graph_holds_owned(struct graph_holds *holds);

#endif
