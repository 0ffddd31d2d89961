/* pinpool plot: its arguments, and the order of its work. */
#include "output.h"
#include "svg.h"

#include <stdlib.h>
#include <string.h>

static const char help[] =
    "Usage: pinpool plot [OPTION]... TRACE\n"
    "\n"
    "Draw TRACE (- for standard input) as an SVG picture: a pool's live, pending, held, cached\n"
    "and pinned bytes over time, with its waits and its pin and unpin calls. A pool writes a\n"
    "trace when it has the option trace=PATH. Plotting needs no GPU.\n"
    "\n"
    "A trace that is cut short is drawn as far as it goes, with a note.\n"
    "\n"
    "  --output FILE  where the picture goes; a failure leaves FILE as it was (default:\n"
    "                 standard output, which must be named as - if it is a terminal)\n"
    "  --help         print this help\n"
    "\n"
    "Exit status: 0 success; 2 wrong usage, or pinpool was built without Jansson; 3 the input\n"
    "could not be read as a trace, or the output written.\n";

static const struct option options[] = {
    {"output", required_argument, NULL, 'o'},
    {"help", no_argument, NULL, 'h'},
    {NULL, 0, NULL, 0},
};

static enum outcome take_option(int option, const char *value, void *path)
{
    (void)option;
    *(const char **)path = value;
    return *value ? SUCCEEDED : complain(FAILED_USAGE, "--output takes a file's name");
}

static enum outcome draw(const struct trace *trace, const char *name, const char *path)
{
    static struct chart chart;
    struct output output;
    enum outcome outcome = output_open(&output, path);
    if (outcome != SUCCEEDED)
        return outcome;
    chart_reduce(&chart, trace);
    svg_write(output.file, basename(name), trace, &chart);
    outcome = output_close(&output);
    if (outcome == SUCCEEDED && trace->cut_short)
        return complain(SUCCEEDED, "%s is cut short, and is drawn as far as it goes", name);
    return outcome;
}

enum outcome plot_command(int argc, char **argv)
{
    const char *path = NULL;
    enum outcome outcome;
    if (!parse_arguments(&(struct syntax){help, "TRACE", options, take_option}, argc, argv, &path,
                         &outcome))
        return outcome;
    struct input input;
    struct trace trace = {0};
    outcome = input_open(&input, argv[optind]);
    if (outcome == SUCCEEDED)
        outcome = output_check(path, &input);
    if (outcome == SUCCEEDED)
        outcome = trace_read(&trace, &input);
    if (outcome == SUCCEEDED)
        outcome = draw(&trace, input.name, path);
    free(trace.events);
    input_close(&input);
    return outcome;
}
