/* pinpool stage: its arguments, and the order of its work. */
#include "report.h"

#include <getopt.h>
#include <stdio.h>

static const char help[] =
    "Usage: pinpool stage [OPTION]... FILE\n"
    "Stream FILE (- for standard input) to the GPU in batches with pinpool_upload_file, whose\n"
    "threads read into pinned slices. Do the same on one thread from pageable memory, and with a\n"
    "cudaHostAlloc for each batch. Verify what each left on the device, and print their rates.\n"
    "\n"
    "  --batch SIZE    bytes in a batch, such as 512K or 64M (8M)\n"
    "  --direct        have the pool's reads bypass the page cache, and so measure the disk\n"
    "  --device N      the GPU to use (0)\n"
    "  --pool OPTIONS  the pool's options, such as max_pinned=64M; PINPOOL_CONF wins over them\n"
    "  --json          print the result as JSON\n"
    "  --help          print this\n"
    "\n"
    "Each part of the file is read once before it is timed, so the rates leave out the disk.\n"
    "Exit status: 0 verified, 1 the device's bytes differ, 2 wrong usage, 3 a read or write\n"
    "failed, 4 no GPU, or CUDA or the pool failed.\n";

struct arguments {
    const char *path;
    size_t batch_size;
    int device;
    const char *pool_options;
    bool direct;
    bool json;
    bool help;
};

static enum outcome parse_option(int option, struct arguments *arguments)
{
    switch (option) {
    case 'b':
        return parse_size("--batch", optarg, &arguments->batch_size);
    case 'd':
        return parse_device(optarg, &arguments->device);
    case 'p':
        arguments->pool_options = optarg;
        return SUCCEEDED;
    case 'D':
        arguments->direct = true;
        return SUCCEEDED;
    case 'j':
        arguments->json = true;
        return SUCCEEDED;
    case 'h':
        arguments->help = true;
        return SUCCEEDED;
    default: /* getopt has said what is wrong */
        return complain(FAILED_USAGE, "see pinpool stage --help");
    }
}

static enum outcome parse_arguments(int argc, char **argv, struct arguments *arguments)
{
    static const struct option options[] = {
        {"batch", required_argument, NULL, 'b'},
        {"device", required_argument, NULL, 'd'},
        {"pool", required_argument, NULL, 'p'},
        {"json", no_argument, NULL, 'j'},
        {"direct", no_argument, NULL, 'D'},
        {"help", no_argument, NULL, 'h'},
        {NULL, 0, NULL, 0},
    };
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        enum outcome outcome = parse_option(option, arguments);
        if (outcome != SUCCEEDED || arguments->help)
            return outcome;
    }
    if (argc - optind != 1)
        return complain(FAILED_USAGE, "stage takes one FILE; see pinpool stage --help");
    arguments->path = argv[optind];
    return SUCCEEDED;
}

static enum outcome select_device(int device)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess || count == 0)
        return complain(FAILED_GPU,
                        "no usable GPU on this host (%s); scripts/with-sim, in pinpool's source, "
                        "runs this command on a simulated one",
                        cudaGetErrorString(error));
    if (device >= count)
        return refuse_device(device, count);
    return check_cuda(cudaSetDevice(device), "use the GPU");
}

static enum outcome stage(const struct arguments *arguments, struct input *input)
{
    pinpool_pool *pool;
    struct upload_result result;
    enum outcome outcome = select_device(arguments->device);
    if (outcome == SUCCEEDED)
        outcome = check_pool(pinpool_default(arguments->pool_options, &pool));
    if (outcome == SUCCEEDED)
        outcome = upload_all(input, pool, arguments->batch_size, arguments->direct, &result);
    if (outcome == SUCCEEDED)
        (arguments->json ? report_as_json : report_as_text)(input, &result);
    pinpool_status status = pinpool_shutdown();
    return outcome == SUCCEEDED ? check_pool(status) : outcome;
}

enum outcome stage_command(int argc, char **argv)
{
    struct arguments arguments = {.batch_size = 8 * MIB};
    enum outcome outcome = parse_arguments(argc, argv, &arguments);
    if (arguments.help)
        (void)fputs(help, stdout);
    if (outcome != SUCCEEDED || arguments.help)
        return outcome;
    struct input input;
    outcome = input_open(&input, arguments.path);
    if (outcome == SUCCEEDED)
        outcome = stage(&arguments, &input);
    input_close(&input);
    return outcome;
}
