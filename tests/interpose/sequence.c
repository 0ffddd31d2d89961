/*
 * Makes a random sequence of CUDA calls, and prints each one's code and a sum of what it gave. With
 * and without the interposer, the output must be the same. Usage: sequence SEED STEPS
 */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define ROOM (7 * MIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SHOW(call) printf("%s: %d\n", #call, (int)(call))

enum { ORDINARY, PINNED, PARTLY_PINNED, HOSTS };
enum { STREAMS = 5 };

static uint64_t seed;
static char *hosts[HOSTS];
static char *device;
static char *read_back;
static cudaStream_t streams[STREAMS];
static void *driver;

static size_t below(size_t limit)
{
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(seed >> 33) % limit;
}

static unsigned long long sum_of(const char *bytes, size_t size)
{
    uint64_t sum = 0;
    for (uint64_t word, at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        sum = sum * 31 + word;
    }
    return sum;
}

static void scribble(char *bytes)
{
    for (size_t at = 0; at < ROOM; at += 4096)
        memset(bytes + at, (int)below(256), 4096);
}

static void set_up(void)
{
    SHOW(cudaMalloc((void **)&device, ROOM));
    SHOW(cudaMemset(device, 0, ROOM));
    SHOW(cudaMallocHost((void **)&read_back, ROOM));
    SHOW(cudaHostUnregister(read_back)); /* a pool's first block begins a registered range */
    SHOW(cudaMallocHost((void **)&hosts[PINNED], ROOM));
    SHOW(cudaHostRegister(hosts[PARTLY_PINNED], 2 * MIB, 0));
    scribble(hosts[PINNED]);
    streams[1] = cudaStreamLegacy;
    streams[2] = cudaStreamPerThread;
    SHOW(cudaStreamCreateWithFlags(&streams[3], cudaStreamDefault));
    SHOW(cudaStreamCreateWithFlags(&streams[4], cudaStreamNonBlocking));
    SHOW(cudaDeviceSynchronize());
}

/* On the copy's own stream, with no other wait. */
static void show_memory(cudaStream_t stream)
{
    SHOW(cudaMemcpyAsync(read_back, device, ROOM, cudaMemcpyDeviceToHost, stream));
    SHOW(cudaStreamSynchronize(stream));
    printf("device %llx, hosts", sum_of(read_back, ROOM));
    for (size_t i = 0; i < HOSTS; i++)
        printf(" %llx", sum_of(hosts[i], ROOM));
    printf(", last error %d\n", (int)cudaGetLastError());
}

static void nap(void *unused)
{
    (void)unused;
    usleep(3000);
}

static void nap_and_fill(void *host)
{
    nap(NULL);
    memset(host, 0x5a, ROOM);
}

/* As a program that is linked to the driver would find it. */
static int copy_by_driver(const char *name, bool is_async, void *to, const void *from, size_t size,
                          cudaStream_t stream)
{
    char symbol[64];
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    const char *variant = is_async ? "_ptsz" : "_ptds";
#else
    const char *variant = "";
#endif
    (void)sprintf(symbol, "cuMemcpy%s%s%s%s", name, is_async ? "Async" : "", *name ? "_v2" : "",
                  variant);
    int (*copy)(void *, const void *, size_t, cudaStream_t);
    *(void **)&copy = dlsym(driver, symbol);
    return copy(to, from, size, stream);
}

static void copy(void)
{
    static const size_t sizes[] = {0, 100, MIB - 1, MIB, 2 * MIB, 4 * MIB, 5 * MIB, 6 * MIB};
    bool is_up = below(2), is_async = below(2), names_direction = below(3);
    size_t kind = below(3) ? ORDINARY : below(HOSTS);
    size_t size = sizes[below(COUNT(sizes))] + (below(2) ? below(MIB / 2) : 0);
    char *host = hosts[kind] + below(MIB / 2);
    char *on_device = below(12) ? device + below(MIB / 2) : NULL;
    cudaStream_t stream = is_async ? streams[below(STREAMS)] : NULL;
    size_t earlier_work = below(4);
    if (earlier_work == 0) {
        SHOW(cudaLaunchHostFunc(stream, nap, NULL));
        SHOW(cudaMemsetAsync(device, (int)below(256), ROOM, stream));
    } else if (earlier_work == 1 && !is_async) { /* CUDA promises this order only here */
        SHOW(cudaLaunchHostFunc(stream, nap_and_fill, hosts[kind]));
    }
    void *to = is_up ? on_device : host;
    void *from = is_up ? host : on_device;
    enum cudaMemcpyKind way = !names_direction && on_device ? cudaMemcpyDefault
                              : is_up                       ? cudaMemcpyHostToDevice
                                                            : cudaMemcpyDeviceToHost;
    const char *name = way == cudaMemcpyDefault ? "" : is_up ? "HtoD" : "DtoH";
    printf("%zu bytes %s, host %zu, async %d\n", size, is_up ? "up" : "down", kind, is_async);
    int error = below(3) == 0 ? copy_by_driver(name, is_async, to, from, size, stream)
                : is_async    ? (int)cudaMemcpyAsync(to, from, size, way, stream)
                              : (int)cudaMemcpy(to, from, size, way);
    printf("copy: %d\n", error);
    if (!is_async && !error && size > 0) {
        printf("at once %llx\n", sum_of(host, size));
        scribble(hosts[kind]);
    }
    show_memory(stream);
    scribble(hosts[kind]);
}

/* The graph reads the source at its launch, if CUDA lets it be captured at all. */
static void capture(void)
{
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable;
    cudaStream_t stream = streams[4];
    SHOW(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    SHOW(cudaMemcpyAsync(device, hosts[ORDINARY], 5 * MIB, cudaMemcpyHostToDevice, stream));
    SHOW(cudaStreamEndCapture(stream, &graph));
    scribble(hosts[ORDINARY]);
    if (graph && cudaGraphInstantiateWithFlags(&executable, graph, 0) == cudaSuccess) {
        SHOW(cudaGraphLaunch(executable, stream));
        SHOW(cudaStreamSynchronize(stream));
        SHOW(cudaGraphExecDestroy(executable));
        SHOW(cudaGraphDestroy(graph));
    }
    show_memory(stream);
}

static void describe(char *block, size_t size)
{
    CUresult (*get_range)(char **, size_t *, char *);
    CUresult (*get_attributes)(unsigned, const CUpointer_attribute *, void **, char *);
    *(void **)&get_range = dlsym(driver, "cuMemGetAddressRange_v2");
    *(void **)&get_attributes = dlsym(driver, "cuPointerGetAttributes");
    static const CUpointer_attribute keys[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                               CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    char *inside = block + below(size), *mapped = NULL, *bases[2] = {0};
    size_t lengths[2] = {0};
    unsigned flags = 0;
    SHOW(cudaHostGetFlags(&flags, inside));
    SHOW(cudaHostGetDevicePointer((void **)&mapped, inside, 0));
    SHOW(get_range(&bases[0], &lengths[0], inside));
    SHOW(get_attributes(2, keys, (void *[]){(void *)&bases[1], &lengths[1]}, inside));
    printf("flags %u, aligned %d, mapped %d, ranges %d %zu %d %zu\n", flags,
           (uintptr_t)block % 256 == 0, mapped == inside, bases[0] == block, lengths[0],
           bases[1] == block, lengths[1]);
}

/* Only the free's wait lets the block's last copy finish before the next block is written. */
static void use_pinned_memory(void)
{
    size_t size = 2 + below(ROOM >> (4 * below(4)));
    unsigned flags = (unsigned)below(5);
    char *block = NULL;
    SHOW(cudaHostAlloc((void **)&block, size, flags));
    describe(block, size);
    SHOW(cudaHostUnregister(block));
    SHOW(cudaHostRegister(block, size, 0));
    SHOW(cudaFreeHost(block + 1));
    SHOW(cudaLaunchHostFunc(streams[4], nap, NULL));
    SHOW(cudaMemcpyAsync(device, memset(block, 1, size), size, cudaMemcpyHostToDevice, streams[4]));
    SHOW(cudaFreeHost(block));
    SHOW(cudaHostAlloc((void **)&block, size, flags));
    SHOW(cudaFreeHost(memset(block, 2, size)));
    SHOW(cudaFreeHost(block));
    show_memory(streams[4]);
}

int main(int argc, char **argv)
{
    driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (argc != 3 || !driver)
        return 2;
    seed = strtoull(argv[1], NULL, 10);
    hosts[ORDINARY] = aligned_alloc(MIB, ROOM);
    hosts[PARTLY_PINNED] = aligned_alloc(MIB, ROOM);
    scribble(hosts[ORDINARY]);
    scribble(hosts[PARTLY_PINNED]);
    set_up();
    for (long step = 0, steps = strtol(argv[2], NULL, 10); step < steps; step++) {
        size_t choice = below(16);
        if (step == steps / 2) {
            SHOW(cudaDeviceReset());
            set_up();
        }
        (choice == 0 ? capture : choice < 3 ? use_pinned_memory : copy)();
    }
    return 0;
}
