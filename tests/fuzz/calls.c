/* A libFuzzer target: its input is a sequence of calls, which must agree with the model. */
#include "model/steps.h"

#include <dlfcn.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    sim = dlsym(RTLD_DEFAULT, "pinpool_sim");
    REQUIRE(sim != NULL);
    run_sequence(data, size);
    return 0;
}
