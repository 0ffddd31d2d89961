/* A transfer's share of the pool: how many slices it gets, and how large. */
#ifndef PINPOOL_STAGE_SLICES_H
#define PINPOOL_STAGE_SLICES_H

#include "stage/transfer.h"

/* Waits only for the first. With fewer slices than it would like, a transfer is merely slower. */
pinpool_status pp_slices_take(struct transfer *transfer);
/* Frees them behind the lane's copies. The transfer may have none. */
void pp_slices_give_back(struct transfer *transfer);

#endif
