/* The result of pinpool stage, on standard output. */
#ifndef PINPOOL_CLI_STAGE_REPORT_H
#define PINPOOL_CLI_STAGE_REPORT_H

#include "upload.h"

void report_as_text(const struct input *input, const struct upload_result *result);
void report_as_json(const struct input *input, const struct upload_result *result);

#endif
