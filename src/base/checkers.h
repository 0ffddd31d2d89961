/* Tells ASan and Valgrind, if the program runs under one, which bytes may be touched. */
#ifndef PINPOOL_BASE_CHECKERS_H
#define PINPOOL_BASE_CHECKERS_H

#include <stddef.h>

void pp_checkers_allow(void *memory, size_t size);
void pp_checkers_forbid(void *memory, size_t size);
/* As those two, and Valgrind remembers the stacks. A device may fill a block, so it is defined. */
void pp_checkers_begin_block(void *block, size_t size);
void pp_checkers_end_block(void *block, size_t size);

#endif
