/* pinpool info: its arguments, and the order of its work. */
#include "survey.h"
#include "text.h"

static const char help[] =
    "Usage: pinpool info [OPTION]...\n"
    "\n"
    "Describe this host as pinpool sees it: the GPUs, each source and its rates, NUMA, the\n"
    "limits and the default budget, with advice where something is slow or missing.\n"
    "\n"
    "  --device N   the GPU to measure on (default: 0)\n"
    "  --size SIZE  bytes to pin and copy for each rate, such as 64M (default: 256M, or a\n"
    "               quarter of the default budget if that is less)\n"
    "  --quick      try each source, but measure no rate\n"
    "  --json       print the result as JSON\n"
    "  --help       print this help\n"
    "\n"
    "Exit status: 0 success, also on a host with no GPU; 2 wrong usage; 3 the output could not\n"
    "be written; 4 --device names no GPU.\n";

struct arguments {
    int device; /* -1 unless it was given */
    size_t size;
    bool quick;
    bool json;
};

static const struct option options[] = {
    {"device", required_argument, NULL, 'd'}, {"size", required_argument, NULL, 's'},
    {"quick", no_argument, NULL, 'q'},        {"json", no_argument, NULL, 'j'},
    {"help", no_argument, NULL, 'h'},         {NULL, 0, NULL, 0},
};

static enum outcome take_option(int option, const char *value, void *to)
{
    struct arguments *arguments = to;
    if (option == 'd')
        return parse_device(value, &arguments->device);
    if (option == 's')
        return parse_size("--size", value, &arguments->size);
    arguments->quick |= option == 'q';
    arguments->json |= option == 'j';
    return SUCCEEDED;
}

static size_t size_to_measure(const struct arguments *arguments, const struct survey *survey)
{
    if (arguments->quick || survey->gpu_count == 0)
        return 0;
    if (arguments->size > 0)
        return arguments->size;
    return survey->default_budget / 4 < 256 * MIB ? survey->default_budget / 4 : 256 * MIB;
}

enum outcome info_command(int argc, char **argv)
{
    static struct survey survey;
    struct arguments arguments = {.device = -1};
    enum outcome outcome;
    if (!parse_arguments(&(struct syntax){help, NULL, options, take_option}, argc, argv, &arguments,
                         &outcome))
        return outcome;
    outcome = survey_host(&survey);
    if (outcome != SUCCEEDED)
        return outcome;
    if (arguments.device >= survey.gpu_count)
        return refuse_device(arguments.device, survey.gpu_count);
    if (arguments.size > survey.default_budget)
        return complain(FAILED_USAGE, "--size is more than the default budget of %s",
                        size_label((double)survey.default_budget).text);
    survey.device = arguments.device < 0 ? 0 : arguments.device;
    survey.measured_bytes = size_to_measure(&arguments, &survey);
    survey_sources(&survey);
    survey_advise(&survey);
    (arguments.json ? survey_print_json : survey_print_text)(&survey);
    return check_pool(pinpool_shutdown());
}
