/* A thread cancelled inside a call would leave a lock held, or its stack in a list. */
#ifndef PINPOOL_BASE_CANCEL_H
#define PINPOOL_BASE_CANCEL_H

#include <pthread.h>

static inline int disable_cancellation(void)
{
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    return state;
}

static inline void restore_cancellation(const int *state)
{
    pthread_setcancelstate(*state, NULL);
}

/* Lasts until the end of the enclosing block. */
#define DEFER_CANCELLATION()                                                                       \
    const int cancel_state __attribute__((cleanup(restore_cancellation), unused)) =                \
        disable_cancellation()

#endif
