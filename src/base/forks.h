/*
 * The forked children that may still read this process's shared memory.
 *
 * Time is counted in epochs, which a fork ends. A child counts until it and its own children have
 * exited or called exec, whatever they do with their descriptors.
 */
#ifndef PINPOOL_BASE_FORKS_H
#define PINPOOL_BASE_FORKS_H

#include "base/util.h"

#define EPOCH_BITS 28

/* The epochs from a block's allocation to its free. */
struct lifetime {
    uint32_t born;
    uint32_t freed;
};

#define NO_LIFETIME ((struct lifetime){UINT32_MAX, 0})

static inline struct lifetime lifetime_union(struct lifetime a, struct lifetime b)
{
    return (struct lifetime){a.born < b.born ? a.born : b.born,
                             a.freed > b.freed ? a.freed : b.freed};
}

/* Gives the present epoch. Forks are followed from the first call on. */
uint32_t pp_forks_epoch(void);
/* Notices the children that have gone. Gives how many ever have. */
uint64_t pp_forks_poll(void);
/* Whether a child that was forked in that time was running at the last poll. */
bool pp_forks_child_shares(struct lifetime lifetime);

#endif
