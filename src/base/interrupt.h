/* Lets a language's runtime end a thread's wait, as on Ctrl-C. */
#ifndef PINPOOL_BASE_INTERRUPT_H
#define PINPOOL_BASE_INTERRUPT_H

#include <pinpool.h>
#include <stdbool.h>

bool pp_interrupt_is_set(void);
/* Runs this thread's check if it is due. Call it in every round of a wait. */
pinpool_status pp_interrupt_poll(void);

#endif
