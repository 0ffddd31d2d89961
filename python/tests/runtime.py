"""CUDA's runtime through ctypes: the simulator, or the real one."""

import ctypes
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import pinpool
from pinpool import _runtime

KIB, MIB = 1 << 10, 1 << 20
PACKAGE = Path(pinpool.__file__).parent


def _load_runtime():
    for name in filter(None, [os.environ.get("PINPOOL_CUDART"), *_runtime.candidates()]):
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise ImportError("there is no CUDA runtime")


cudart = _load_runtime()
libc = ctypes.CDLL(None)
SIMULATED = hasattr(cudart, "pinpool_sim")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
FORKING = "import multiprocessing; multiprocessing.set_start_method('fork')\n"
prelude = ""  # puts a program in the mode of the pass that is running

# Why a test is skipped on the simulator, or on a GPU.
CUPYS_RUNTIME = "CuPy links a CUDA runtime of its own"
CAPTURE_KERNEL = "PyTorch launches a kernel when it begins a capture"
TWO_GPUS = "it uses two GPUs"


def call(name, *arguments):
    assert getattr(cudart, name)(*arguments) == 0, name


def made_by(name, *arguments):
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result.value


class Stream:
    def __init__(self):
        self.handle = made_by("cudaStreamCreateWithFlags", 1)

    def __cuda_stream__(self):
        return 0, self.handle

    def synchronize(self):
        call("cudaStreamSynchronize", c_void_p(self.handle))

    def copy(self, device, address):
        target, source = c_void_p(device.address), c_void_p(address)
        call("cudaMemcpyAsync", target, source, c_size_t(device.size), 1, c_void_p(self.handle))

    @contextmanager
    def capturing(self):
        """Gives a function that destroys the graph."""
        graph = c_void_p()
        call("cudaStreamBeginCapture", c_void_p(self.handle), 0)
        try:
            yield partial(call, "cudaGraphDestroy", graph)
        finally:
            call("cudaStreamEndCapture", c_void_p(self.handle), byref(graph))

    def launch(self, destroy_graph):
        """Runs the graph that capturing gave that function for."""
        executable = made_by("cudaGraphInstantiate", destroy_graph.args[1], c_size_t(0))
        call("cudaGraphLaunch", c_void_p(executable), c_void_p(self.handle))
        self.synchronize()
        call("cudaGraphExecDestroy", c_void_p(executable))


def _handle_of(stream):
    return c_void_p(getattr(stream, "cuda_stream", stream))


@contextmanager
def stopped(stream, patience=20):
    """Holds a stream until the end of the with statement, and then lets it finish."""
    semaphore = ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    call("cudaLaunchHostFunc", _handle_of(stream), libc.sem_wait, semaphore)
    # A test that waits for the stream by mistake then fails, rather than hangs.
    watchdog = threading.Timer(patience, libc.sem_post, (semaphore,))
    watchdog.start()
    try:
        yield
        assert not watchdog.finished.is_set(), "something waited for the stopped stream"
    finally:
        watchdog.cancel()
        libc.sem_post(semaphore)
        call("cudaStreamSynchronize", _handle_of(stream))


class Bystander:
    """A stalled stream of PyTorch's own, which touches no tensor. Nothing may wait for it."""

    PRIORITY = -3  # which no test asks for

    def __init__(self):
        self._stall = ExitStack()
        self._stream = None

    def _begin(self):
        self._stall.enter_context(stopped(self._stream, 200))

    @contextmanager
    def stalling(self):
        import torch

        self._stream = torch.cuda.Stream(0, self.PRIORITY)
        synchronize = torch.cuda.synchronize
        torch.cuda.synchronize = self.resting()(synchronize)
        try:
            with self._stall:
                self._begin()
                yield
        finally:
            torch.cuda.synchronize, self._stream = synchronize, None

    @contextmanager
    def resting(self):
        """For what waits for the whole GPU by its nature, such as cudaFreeHost."""
        self._stall.close()
        try:
            yield
        finally:
            if self._stream:
                self._begin()


bystander = Bystander()


def has_shim():
    return pinpool.torch._allocator.shim.listen()


def keep_busy(stream, seconds):
    """As a kernel would. CUDA may run host functions one at a time, so hold one stream only."""
    call("cudaLaunchHostFunc", _handle_of(stream), libc.usleep, c_void_p(int(seconds * 1e6)))


class DeviceArray:
    def __init__(self, size):
        self.size = size
        self.address = made_by("cudaMalloc", c_size_t(size))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }

    def read(self):
        with bystander.resting():
            call("cudaDeviceSynchronize")
        host = ctypes.create_string_buffer(self.size)
        call("cudaMemcpy", host, c_void_p(self.address), c_size_t(self.size), 2)
        return host.raw


def _read_each(folder, read):
    """Another thread may close a file, or end, between the listing and the reading."""
    found = []
    for entry in Path("/proc/self", folder).iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found.append(read(entry))
    return found


def open_files():
    """Each descriptor's file name and status."""
    return _read_each("fd", lambda link: (os.readlink(link), link.stat()))


def thread_names():
    """By the threads' ids."""
    return dict(_read_each("task", lambda task: (int(task.name), (task / "comm").read_text())))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run_python(program, *options, wrapper=(), **keywords):
    """Runs it in a process of its own, which must succeed. Gives what it printed."""
    command = [
        *wrapper,
        sys.executable,
        *options,
        "-c",
        FORKING + prelude + textwrap.dedent(program),
    ]
    keywords.setdefault("cwd", Path(__file__).parent)
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def fork_reader(array, value):
    """The child closes its other descriptors. Gives a call that has it compare, and exit."""
    ours, childs = socket.socketpair()
    if not (child := os.fork()):
        os.closerange(3, childs.fileno())
        os.closerange(childs.fileno() + 1, 4096)
        childs.send(b"x")
        os._exit(not childs.recv(1) or not (array == value).all())
    childs.close()
    ours.recv(1)
    return lambda: ours.send(b"x") and os.waitpid(child, 0)[1] == 0


def calls_on_this_thread():
    """The tenth member of struct pinpool_sim."""
    return (ctypes.CFUNCTYPE(ctypes.c_uint64) * 10).in_dll(cudart, "pinpool_sim")[9]()
