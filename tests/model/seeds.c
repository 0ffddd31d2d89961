/* Each run is one seed: PINPOOL_MODEL_FIRST_SEED (0) plus the number in its brackets. */
#include "model/steps.h"
#include "support/harness.h"

#include <stdio.h>

enum { CHOICES_PER_SEED = 16 << 10 };

DECLARE_TEST(random_calls_agree_with_the_model, setting("PINPOOL_MODEL_SEEDS", 16), SIMULATOR)
{
    uint64_t seed = setting("PINPOOL_MODEL_FIRST_SEED", 0) + (uint64_t)_i;
    (void)snprintf(failure_context, sizeof failure_context, "seed %llu, ",
                   (unsigned long long)seed);
    static uint8_t choices[CHOICES_PER_SEED];
    for (size_t i = 0; i < sizeof choices; i++)
        choices[i] = (uint8_t)(random_below(&seed, (size_t)1 << 32) >> 24);
    printf("# %s%zu steps\n", failure_context, run_sequence(choices, sizeof choices));
}
