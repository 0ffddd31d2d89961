/*
 * What a test can ask of the simulated CUDA runtime.
 *
 * The simulator exports one symbol beside CUDA's own, pinpool_sim. A program finds it with
 * dlsym(RTLD_DEFAULT, "pinpool_sim"); on a real runtime that gives NULL.
 *
 * The environment sets the machine: PINPOOL_SIM_DEVICES (2; 0 is a host with no GPU) and
 * PINPOOL_SIM_DEVICE_MIB (4096). PINPOOL_SIM_FAIL=NAME:N or =N fails the Nth call, as fail_call
 * does. PINPOOL_SIM_FLIP=N flips one bit in the Nth copy to a device.
 *
 * PINPOOL_SIM_DRIVER is the driver's version, such as 12040 (13000). PINPOOL_SIM_LACKS lists what
 * it is without: register, vmm, host_numa (as before CUDA 12.2), and host_pointers (as under WSL).
 * PINPOOL_SIM_UNREGISTER_WAITS=1 makes cudaHostUnregister wait for the device, as cudaFreeHost
 * does. PINPOOL_SIM_NODES lists each device's NUMA node (0), and PINPOOL_SIM_FULL_NODE names one
 * that has no memory left for granules.
 */
#ifndef PINPOOL_TESTS_SIM_H
#define PINPOOL_TESTS_SIM_H

#include <stddef.h>
#include <stdint.h>

/* A call is named as CUDA names it, such as "cuEventRecord". NULL stands for any call. */
struct pinpool_sim {
    /*
     * Makes the nth such call from now, counting from 1, give error and do nothing else; 0 is none.
     * Gives what was left of the last count.
     */
    unsigned (*fail_call)(const char *call, unsigned nth, int error);
    /* The call that was last made to fail, or NULL if none was since fail_call. */
    const char *(*failed_call)(void);
    /* As after a kernel's fault: drops the device's work, and fails its calls until a reset. */
    void (*break_context)(int device);
    /* Makes the next such call hang until resume. await_hang returns once it does. */
    void (*hang)(const char *call);
    void (*await_hang)(void);
    void (*resume)(void);
    /* Returns when the user objects that are due have been destroyed. */
    void (*await_destructors)(void);
    /* Refuses pins past a total, or past a size in one call. */
    void (*limit_pins)(size_t total, size_t per_call);
    /* Aligns every later pin to 512 bytes and no more, which CUDA would be free to do. */
    void (*misalign_pins)(void);
    uint64_t (*calls_on_this_thread)(void);
    size_t (*pinned_bytes)(void);
    size_t (*events)(void);
    /* That were created, and neither destroyed nor lost with their context. */
    size_t (*streams)(void);
    /* Ranges of address space, and handles of granules. */
    size_t (*reservations)(void);
    /* Of a mapped granule; otherwise -1. */
    int (*node_at)(const void *address);
    unsigned (*unpins_waiting)(void);
    int (*has_context)(int device);
};

#endif
