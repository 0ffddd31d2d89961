/* The pinpool command. */
#include "cli.h"
#include "run.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

static const char help[] =
    "Usage: pinpool COMMAND [OPTION]...\n"
    "\n"
    "Speed up a CUDA program, look at a host, or draw what a pool did. pinpool is a caching\n"
    "allocator for pinned host memory. \"pinpool COMMAND --help\" describes each command.\n"
    "\n"
    "  run PROGRAM  run an unchanged program with faster copies\n"
    "  info         describe the GPUs, the sources and the limits of this host\n"
    "  stage FILE   stream a file to the GPU through the pool, and verify it\n"
    "  plot TRACE   draw a pool's trace as an SVG picture\n"
    "  --version    print the library's version\n"
    "  --help       print this help\n";

static enum outcome run(int argc, char **argv)
{
    if (argc < 2) {
        (void)fputs(help, stderr);
        return FAILED_USAGE;
    }
    if (strcmp(argv[1], "info") == 0)
        return info_command(argc - 1, argv + 1);
    if (strcmp(argv[1], "stage") == 0)
        return stage_command(argc - 1, argv + 1);
    if (strcmp(argv[1], "plot") == 0)
        return plot_command(argc - 1, argv + 1);
    if (strcmp(argv[1], "--version") == 0)
        printf("pinpool %s\n", pinpool_version());
    else if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        (void)fputs(help, stdout);
    else
        return complain(FAILED_USAGE, "there is no command \"%s\"; see pinpool --help", argv[1]);
    return SUCCEEDED;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "run") == 0)
        return run_command(argc - 1, argv + 1);
    (void)signal(SIGXFSZ, SIG_IGN); /* ulimit -f then fails a call, which can be reported */
    enum outcome outcome = run(argc, argv);
    if ((fflush(stdout) != 0 || ferror(stdout)) && outcome == SUCCEEDED)
        outcome = cannot("write", "standard output");
    return (int)outcome;
}
