/* Programs that are awkward for an interposer. Each checks its own bytes. Usage: cases NAME */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pinpool.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE ((size_t)5 << 20)
#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

static _Noreturn void fail(const char *condition)
{
    (void)fprintf(stderr, "not so: %s\n", condition);
    _exit(1);
}

static void *round_trip(void *unused)
{
    char *source = malloc(SIZE), *target = malloc(SIZE), *device;
    CHECK(source && target && !cudaMalloc((void **)&device, SIZE));
    for (size_t i = 0; i < SIZE; i++)
        source[i] = (char)(i % 251);
    CHECK(!cudaMemcpy(device, source, SIZE, cudaMemcpyHostToDevice));
    CHECK(!cudaMemcpy(target, device, SIZE, cudaMemcpyDeviceToHost));
    CHECK(memcmp(source, target, SIZE) == 0 && !cudaFree(device));
    free(source);
    free(target);
    return unused;
}

static void copies(void)
{
    round_trip(NULL);
}

static void in_child(void (*work)(void))
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        work();
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void copy_after_fork(void)
{
    static char host[SIZE];
    CHECK(cudaMemcpy(host, host, SIZE, cudaMemcpyHostToDevice) != cudaSuccess);
}

static void forks(void)
{
    in_child(copies);
    copies();
    in_child(copy_after_fork);
    copies();
}

static void *copy_for_ever(void *device)
{
    static char host[SIZE];
    while (cudaMemcpy(device, host, SIZE, cudaMemcpyHostToDevice) == cudaSuccess) {
    }
    return NULL;
}

static void exits_under_copies(void)
{
    void *device;
    pthread_t thread;
    CHECK(!cudaMalloc(&device, SIZE));
    CHECK(!pthread_create(&thread, NULL, copy_for_ever, device) && !pthread_detach(thread));
    copies();
}

static void threads(void)
{
    pthread_t all[4];
    for (size_t i = 0; i < 4; i++)
        CHECK(!pthread_create(&all[i], NULL, round_trip, NULL));
    for (size_t i = 0; i < 4; i++)
        CHECK(!pthread_join(all[i], NULL));
}

static void *driver_call(const char *name)
{
    void *call = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
    CHECK(call);
    return call;
}

/* More than the interposer has room for at once, and no primary context. */
static void contexts(void)
{
    CUresult (*init)(unsigned), (*create)(CUcontext *, unsigned, CUdevice), (*destroy)(CUcontext);
    CUresult (*get_state)(CUdevice, unsigned *, int *);
    *(void **)&init = driver_call("cuInit");
    *(void **)&create = driver_call("cuCtxCreate_v2");
    *(void **)&destroy = driver_call("cuCtxDestroy_v2");
    *(void **)&get_state = driver_call("cuDevicePrimaryCtxGetState");
    CUcontext outer, inner;
    CHECK(!init(0) && !create(&outer, 0, 0));
    for (int i = 0; i < (dlsym(RTLD_DEFAULT, "pinpool_sim") ? 70 : 2); i++) {
        void *left;
        CHECK(!create(&inner, 0, 0) && !cudaMallocHost(&left, SIZE));
        copies();
        CHECK(!destroy(inner));
    }
    copies();
    unsigned flags;
    int is_active;
    CHECK(!destroy(outer) && !get_state(0, &flags, &is_active) && !is_active);
}

static void own_pool(void)
{
    pinpool_pool *pool;
    pinpool_stats stats;
    void *block;
    copies();
    CHECK(!pinpool_default("max_pinned=8M", &pool) && !pinpool_alloc(pool, SIZE, &block));
    copies();
    CHECK(!pinpool_get_stats(pool, &stats, sizeof stats) && stats.total_blocks == 1);
    CHECK(!pinpool_free(block) && !pinpool_shutdown());
    copies();
}

static void nap(void *unused)
{
    (void)unused;
    usleep(100000);
}

static atomic_bool is_held;

static void hold(void *unused)
{
    (void)unused;
    for (int waited = 0; is_held && waited < 20000; waited++)
        usleep(1000);
    is_held = false;
}

/* Unlike the legacy stream, a thread's own does not wait for the others. */
static void copies_beside_a_held_stream(void)
{
    static char host[SIZE];
    CUresult (*upload)(void *, const void *, size_t, CUstream);
    CUresult (*download)(void *, const void *, size_t);
    *(void **)&upload = driver_call("cuMemcpyHtoDAsync_v2_ptsz");
    *(void **)&download = driver_call("cuMemcpyDtoH_v2_ptds");
    void *device;
    cudaStream_t other;
    copies();
    CHECK(!cudaMalloc(&device, SIZE) && !cudaStreamCreate(&other));
    is_held = true;
    CHECK(!cudaLaunchHostFunc(other, hold, NULL));
    CHECK(!upload(device, host, SIZE, NULL) && !download(host, device, SIZE));
    CHECK(atomic_exchange(&is_held, false) && !cudaDeviceSynchronize());
}

static void copies_behind_other_work(void)
{
    static char host[2 << 20];
    void *device;
    CHECK(!cudaMalloc(&device, sizeof host) && !cudaLaunchHostFunc(NULL, nap, NULL));
    CHECK(!cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice));
    CHECK(cudaStreamQuery(NULL) == cudaSuccess);
}

static void frees_in_another_context(void)
{
    CUresult (*create)(CUcontext *, unsigned, CUdevice), (*destroy)(CUcontext);
    *(void **)&create = driver_call("cuCtxCreate_v2");
    *(void **)&destroy = driver_call("cuCtxDestroy_v2");
    char *block, *device, last = 0;
    CUcontext other;
    CHECK(!cudaMalloc((void **)&device, SIZE) && !cudaMallocHost((void **)&block, SIZE));
    CHECK(!cudaLaunchHostFunc(NULL, nap, NULL));
    CHECK(!cudaMemcpyAsync(device, memset(block, 1, SIZE), SIZE, cudaMemcpyHostToDevice, NULL));
    CHECK(!create(&other, 0, 0) && !cudaFreeHost(block) && !destroy(other));
    CHECK(!cudaMallocHost((void **)&block, SIZE));
    memset(block, 2, SIZE);
    CHECK(!cudaMemcpy(&last, device + SIZE - 1, 1, cudaMemcpyDeviceToHost) && last == 1);
}

static void frees_under_a_child(void)
{
    char *block;
    int ends[2], status;
    CHECK(!cudaMallocHost((void **)&block, SIZE) && !pipe(ends));
    memset(block, 1, SIZE);
    pid_t child = fork();
    if (child == 0)
        _exit(read(ends[0], &status, 1) != 1 || block[SIZE - 1] != 1);
    CHECK(!cudaFreeHost(block) && !cudaMallocHost((void **)&block, SIZE));
    memset(block, 2, SIZE);
    CHECK(write(ends[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
}

static void resets(void)
{
    void *block;
    CHECK(!cudaMallocHost(&block, SIZE) && !cudaDeviceReset());
    CHECK(msync(block, SIZE, MS_ASYNC) != 0); /* it is unmapped */
    CHECK(cudaFreeHost(block) == cudaErrorInvalidValue);
    copies();
}

static void reopens_standard_error(void)
{
    copies();
    CHECK(!close(STDERR_FILENO) && creat("data", 0600) == STDERR_FILENO);
    CHECK(write(STDERR_FILENO, "mine", 4) == 4);
}

static void waits(void)
{
    static char item[8];
    void *device;
    CHECK(!cudaMalloc(&device, sizeof item));
    CHECK(!cudaMemcpyAsync(item, device, sizeof item, cudaMemcpyDeviceToHost, NULL));
    CHECK(!cudaStreamSynchronize(NULL));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"copies", copies},
                 {"forks", forks},
                 {"exits", exits_under_copies},
                 {"threads", threads},
                 {"contexts", contexts},
                 {"own-pool", own_pool},
                 {"waits", waits},
                 {"other-context", frees_in_another_context},
                 {"held", copies_beside_a_held_stream},
                 {"behind", copies_behind_other_work},
                 {"child", frees_under_a_child},
                 {"resets", resets},
                 {"reopens", reopens_standard_error}};
    for (size_t i = 0; argc == 2 && i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}
