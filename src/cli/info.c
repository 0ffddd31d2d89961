/* pinpool info: its arguments, and the order of its work. */
#include "survey.h"

#include <getopt.h>
#include <stdio.h>

static const char help[] =
    "Usage: pinpool info [OPTION]...\n"
    "Describe this host as pinpool sees it: the GPUs, each source and its rates, NUMA, the limits\n"
    "and the default budget, with advice where something is slow or missing.\n"
    "\n"
    "  --device N   the GPU to measure on (0)\n"
    "  --size SIZE  bytes to pin and copy for each rate (256M, or a quarter of the default "
    "budget)\n"
    "  --quick      measure no rate\n"
    "  --json       print the result as JSON\n"
    "  --help       print this\n"
    "\n"
    "Exit status: 0, also on a host with no GPU; 2 wrong usage; 3 the output could not be "
    "written;\n"
    "4 --device names no GPU.\n";

struct arguments {
    int device; /* -1 unless it was given */
    size_t size;
    bool quick;
    bool json;
    bool help;
};

static enum outcome parse_arguments(int argc, char **argv, struct arguments *arguments)
{
    static const struct option options[] = {
        {"device", required_argument, NULL, 'd'}, {"size", required_argument, NULL, 's'},
        {"quick", no_argument, NULL, 'q'},        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},         {NULL, 0, NULL, 0},
    };
    enum outcome outcome = SUCCEEDED;
    for (int option;
         outcome == SUCCEEDED && (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        arguments->quick |= option == 'q';
        arguments->json |= option == 'j';
        arguments->help |= option == 'h';
        if (option == 'd')
            outcome = parse_device(optarg, &arguments->device);
        else if (option == 's')
            outcome = parse_size("--size", optarg, &arguments->size);
        else if (option == '?') /* getopt has said what is wrong */
            outcome = complain(FAILED_USAGE, "see pinpool info --help");
    }
    if (outcome == SUCCEEDED && optind < argc)
        return complain(FAILED_USAGE, "info takes no \"%s\"; see pinpool info --help",
                        argv[optind]);
    return outcome;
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
    enum outcome outcome = parse_arguments(argc, argv, &arguments);
    if (outcome == SUCCEEDED && arguments.help)
        (void)fputs(help, stdout);
    if (outcome != SUCCEEDED || arguments.help)
        return outcome;
    outcome = survey_host(&survey);
    if (outcome != SUCCEEDED)
        return outcome;
    if (arguments.device >= survey.gpu_count)
        return refuse_device(arguments.device, survey.gpu_count);
    if (arguments.size > survey.default_budget)
        return complain(FAILED_USAGE, "--size is more than the default budget of %.0f MiB",
                        mebibytes(survey.default_budget));
    survey.device = arguments.device < 0 ? 0 : arguments.device;
    survey.measured_bytes = size_to_measure(&arguments, &survey);
    survey_sources(&survey);
    survey_advise(&survey);
    (arguments.json ? survey_print_json : survey_print_text)(&survey);
    return check_pool(pinpool_shutdown());
}
