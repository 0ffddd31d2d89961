/* pinpool stage: its arguments, and the order of its work. */
#include "stage_report.h"

static const char help[] =
    "Usage: pinpool stage [OPTION]... FILE\n"
    "\n"
    "Stream FILE (- for standard input) to the GPU in batches with pinpool_upload_file, whose\n"
    "threads read into pinned slices. Do the same on one thread from pageable memory, and with\n"
    "a cudaHostAlloc for each batch. Verify what each left on the GPU, and print their rates.\n"
    "\n"
    "Each part of the file is read once before it is timed, so the rates leave out the disk.\n"
    "\n"
    "  --device N      the GPU to measure on (default: 0)\n"
    "  --batch SIZE    bytes in a batch, such as 512K or 64M (default: 8M)\n"
    "  --direct        have the pool's reads bypass the page cache, and so measure the disk\n"
    "  --pool OPTIONS  the pool's options, such as max_pinned=64M; PINPOOL_CONF wins over them\n"
    "  --json          print the result as JSON\n"
    "  --help          print this help\n"
    "\n"
    "Exit status: 0 success; 1 the GPU's bytes differ from the file's; 2 wrong usage; 3 the\n"
    "input could not be read, or the output written; 4 there is no GPU, or CUDA or the pool\n"
    "failed.\n";

struct arguments {
    size_t batch_size;
    int device;
    const char *pool_options;
    bool direct;
    bool json;
};

static const struct option options[] = {
    {"batch", required_argument, NULL, 'b'},
    {"device", required_argument, NULL, 'd'},
    {"pool", required_argument, NULL, 'p'},
    {"json", no_argument, NULL, 'j'},
    {"direct", no_argument, NULL, 'D'},
    {"help", no_argument, NULL, 'h'},
    {NULL, 0, NULL, 0},
};

static enum outcome take_option(int option, const char *value, void *to)
{
    struct arguments *arguments = to;
    if (option == 'b')
        return parse_size("--batch", value, &arguments->batch_size);
    if (option == 'd')
        return parse_device(value, &arguments->device);
    if (option == 'p')
        arguments->pool_options = value;
    arguments->direct |= option == 'D';
    arguments->json |= option == 'j';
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
    enum outcome outcome;
    if (!parse_arguments(&(struct syntax){help, "FILE", options, take_option}, argc, argv,
                         &arguments, &outcome))
        return outcome;
    struct input input;
    outcome = input_open(&input, argv[optind]);
    if (outcome == SUCCEEDED)
        outcome = stage(&arguments, &input);
    input_close(&input);
    return outcome;
}
