/* pinpool run: puts the interposer beneath a command, and becomes that command. */
#include "run.h"

#include "../interpose/settings.h"

#include <dlfcn.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <link.h>
#include <pinpool/stage.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char run_help[] =
    "Usage: pinpool run [--report] [--allocations | --no-copies] [--] COMMAND [ARGUMENT]...\n"
    "\n"
    "Run an unchanged CUDA program and its children. Their large copies between a GPU and\n"
    "ordinary memory are staged through pinned memory, by several threads. Options come from\n"
    "PINPOOL_CONF. With no NVIDIA driver, the command runs as it would have.\n"
    "\n"
    "  --report       at each process's end, say where its time in CUDA went\n"
    "  --allocations  also serve cudaHostAlloc and cudaMallocHost from a pool; unlike\n"
    "                 CUDA's, such memory is not zero at first\n"
    "  --no-copies    leave CUDA alone, and only check PINPOOL_CONF and report\n"
    "  --help         print this help\n"
    "\n"
    "Exit status: the command's; or 125 if pinpool run fails, 126 if the command cannot be\n"
    "run, and 127 if it is not found.\n";

enum { RUN_FAILED = 125, CANNOT_RUN = 126, NOT_FOUND = 127 };

static void warn(const char *what, const char *why)
{
    (void)fprintf(stderr, "pinpool run: %s: %s\n", what, why);
}

/* Gives the full path of a library that was installed with libpinpool. */
static bool find_installed(const char *name, char path[PATH_MAX])
{
    Dl_info library;
    char beside[PATH_MAX];
    const char *slash =
        dladdr(pinpool_version(), &library) ? strrchr(library.dli_fname, '/') : NULL;
    (void)snprintf(beside, sizeof beside, "%.*s/pinpool-run/%s",
                   slash ? (int)(slash - library.dli_fname) : 0, slash ? library.dli_fname : "",
                   name);
    if (realpath(beside, path))
        return true;
    warn(beside, "it is missing, so the command runs without it");
    return false;
}

static bool prepend(const char *variable, const char *entry)
{
    char *value;
    if (asprintf(&value, "%s%s%s", entry, is_set(variable) ? ":" : "",
                 is_set(variable) ? getenv(variable) : "") < 0)
        return false;
    bool is_done = setenv(variable, value, 1) == 0;
    free(value);
    return is_done;
}

/* The one that the command would load, by the link that lasts through the driver's upgrades. */
static bool find_driver(char path[PATH_MAX])
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    struct link_map *map;
    char folder[PATH_MAX] = "";
    if (!driver || dlsym(driver, COUNTS_SYMBOL) ||
        dlinfo(driver, RTLD_DI_LINKMAP, (void *)&map) != 0)
        return false; /* there is none, or this command is inside another pinpool run */
    if (!dlsym(driver, "cuGetProcAddress_v2")) {
        warn(map->l_name, "it is older than CUDA 12.0, so the command runs as it would have");
        return false;
    }
    return (*map->l_name == '/' || getcwd(folder, sizeof folder)) &&
           snprintf(path, PATH_MAX, "%s%s%s", folder, *folder ? "/" : "", map->l_name) < PATH_MAX;
}

static void interpose(void)
{
    char driver[PATH_MAX];
    char interposer[PATH_MAX];
    if (!find_driver(driver) || !find_installed(INTERPOSER, interposer))
        return;
    char *entry = make_loader_folder(interposer, driver);
    if (!entry || !prepend("LD_LIBRARY_PATH", entry))
        warn("the command runs as it would have",
             "set XDG_CACHE_HOME to a folder that you can write to, and no other user can");
    free(entry);
}

/* Each process has one reporter, also inside another pinpool run. */
static void ask_for_report(void)
{
    char reporter[PATH_MAX];
    char id[24];
    (void)sprintf(id, "%ld", (long)getpid());
    const char *preloaded = getenv("LD_PRELOAD");
    bool has_reporter = preloaded && strstr(preloaded, REPORTER);
    if (setenv(REPORT_VARIABLE, id, 1) != 0 || has_reporter || !find_installed(REPORTER, reporter))
        return;
    /* LD_PRELOAD cannot quote a space. AddressSanitizer would refuse to come after the reporter. */
    if (strpbrk(reporter, " :")) {
        *strrchr(reporter, '/') = '\0';
        (void)(prepend("LD_LIBRARY_PATH", reporter) && prepend("LD_PRELOAD", REPORTER));
    } else {
        (void)prepend("LD_PRELOAD", reporter);
    }
    (void)prepend("ASAN_OPTIONS", "verify_asan_link_order=0");
}

int run_command(int argc, char **argv)
{
    static int reports, allocates, leaves_copies;
    static const struct option options[] = {{"report", no_argument, &reports, 1},
                                            {"allocations", no_argument, &allocates, 1},
                                            {"no-copies", no_argument, &leaves_copies, 1},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    opterr = 0;
    for (int option, at = 1; (option = getopt_long(argc, argv, "+h", options, NULL)) != -1;
         at = optind) {
        if (option == 'h')
            return fputs(run_help, stdout) < 0 ? RUN_FAILED : 0;
        if (option != 0) {
            warn(argv[at], "there is no such option; see pinpool run --help");
            return RUN_FAILED;
        }
    }
    if (optind == argc || (allocates && leaves_copies)) {
        warn(optind == argc ? "name a command" : "--allocations cannot go with --no-copies",
             "see pinpool run --help");
        return RUN_FAILED;
    }
    if (pinpool_create_stand_in(NULL) != PINPOOL_OK) {
        (void)fprintf(stderr, "pinpool run: %s\n", pinpool_last_error());
        return RUN_FAILED;
    }
    if (!leaves_copies)
        interpose();
    if (allocates)
        (void)setenv(ALLOCATIONS_VARIABLE, "1", 1);
    if (reports)
        ask_for_report();
    execvp(argv[optind], argv + optind);
    int error = errno;
    bool is_here = error == ENOENT && !strchr(argv[optind], '/') && access(argv[optind], F_OK) == 0;
    warn(argv[optind],
         is_here ? "it is not on PATH; put ./ or its interpreter before it" : strerror(error));
    return error == ENOENT ? NOT_FOUND : CANNOT_RUN;
}
