/* What the parts of the pinpool command share. Like any client, they see only include/. */
#ifndef PINPOOL_CLI_CLI_H
#define PINPOOL_CLI_CLI_H

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <getopt.h>
#include <pinpool.h>
#include <stdbool.h>
#include <time.h>

#define MIB ((size_t)1 << 20)
#define SIMULATED_WARNING "This is the SIMULATED CUDA runtime: the rates say nothing about a GPU."

static inline double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline bool runtime_is_simulated(void)
{
    return dlsym(RTLD_DEFAULT, "pinpool_sim") != NULL;
}

enum outcome {
    SUCCEEDED = 0,
    FAILED_VERIFICATION = 1,
    FAILED_USAGE = 2,
    FAILED_IO = 3,
    FAILED_GPU = 4,
};

/* Prints "pinpool: message" on standard error, and gives outcome. */
enum outcome complain(enum outcome outcome, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Complains that what was done to a file failed, with errno's reason. */
enum outcome cannot(const char *verb, const char *name);
/* These complain unless the call succeeded. */
enum outcome check_cuda(cudaError_t error, const char *doing);
enum outcome check_pool(pinpool_status status);

/* Draws on standard error if that is a terminal. total is 0 when it is not known. */
void progress_show(uint64_t done, uint64_t total);
void progress_clear(void);

struct syntax {
    const char *help;
    const char *operand;          /* as the help names it; NULL if the command takes none */
    const struct option *options; /* with "help" as 'h' */
    enum outcome (*take)(int option, const char *value, void *arguments);
};

/*
 * Whether the command is to run. If not, it has printed the help or complained: see outcome.
 * The operand is left in argv[optind].
 */
bool parse_arguments(const struct syntax *syntax, int argc, char **argv, void *arguments,
                     enum outcome *outcome);
/* These complain of a value that they do not accept. */
enum outcome parse_size(const char *flag, const char *text, size_t *size);
enum outcome parse_device(const char *text, int *device);
enum outcome refuse_device(int device, int count);

enum outcome info_command(int argc, char **argv);
enum outcome plot_command(int argc, char **argv);
enum outcome stage_command(int argc, char **argv);

#endif
