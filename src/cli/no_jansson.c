/* Takes the place of trace.c in a build without Jansson. */
#include "trace.h"

enum outcome trace_read(struct trace *trace, const struct input *input)
{
    (void)trace;
    return complain(FAILED_USAGE,
                    "cannot read %s: this pinpool was built without Jansson. Install it (apt-get "
                    "install libjansson-dev), then configure --with-jansson and build again",
                    input->name);
}
