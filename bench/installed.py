"""PyTorch's pinned tensors, with and without pinpool.torch.install()."""

import ctypes
import multiprocessing
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from judging import judge, run_named

import pinpool.torch

KIB, MIB = 1 << 10, 1 << 20
PEER = "PyTorch"
# PyTorch has these settings from 2.16 on.
TUNED_PEERS = {
    "PyTorch, not rounding": "pinned_max_round_threshold_mb:1",
    "PyTorch, not caching": "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:1",
}
TURNS, ROUNDS_PER_TURN = 200, 1000

# Each request's size, and how many of the newest blocks stay live for it.
Requests = Iterator[tuple[int, int]]


def weights(seed: int) -> Requests:
    layer = [32 * MIB] * 4 + [86 * MIB] * 3 + [8 * KIB] * 2
    return ((size, 1000) for size in [250 * MIB, *layer * 12])


def batches(seed: int) -> Requests:
    draw = random.Random(seed).random
    return ((int(2 ** (6 * draw()) * MIB), 7) for _ in range(2000))


def phases(seed: int) -> Requests:
    return ((3 * MIB << phase, kept) for phase in range(9) for kept in range(256 >> phase))


def growing(seed: int) -> Requests:
    return ((size * MIB, 0) for size in range(1, 257))


class Workload(NamedTuple):
    requests: Callable[[int], Requests]
    seeds: int
    must: dict[str, float]
    ever_pinned_limit: float | None


WORKLOADS = [
    Workload(weights, 1, {"shared": 1.02, "vmm": 1.01}, None),
    Workload(batches, 9, {"shared": 1.6, "vmm": 1.5}, 3),
    Workload(phases, 1, {"shared": 1.6, "vmm": 1.05}, 8),
    Workload(growing, 1, {"shared": 2.0, "vmm": 1.05}, 8),
]


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def footprint(workload: Workload, seed: int) -> tuple[float, float]:
    """The peak of pinned bytes, and those ever pinned, over the peak of live bytes."""
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    live: deque[torch.Tensor] = deque()
    peak_live = 0
    for size, kept in workload.requests(seed):
        while len(live) > kept:
            live.popleft()
        live.append(pinned(size))
        peak_live = max(peak_live, sum(tensor.nbytes for tensor in live))
    stats = torch.cuda.host_memory_stats()
    return stats["allocated_bytes.peak"] / peak_live, stats["allocated_bytes.allocated"] / peak_live


def start(contender: str) -> None:
    if not contender.startswith(PEER):
        pinpool.torch.install(source=contender)
    torch.zeros(1).cuda()


@contextmanager
def processes(*contenders: str) -> Iterator[dict[str, Callable[..., Any]]]:
    def call(process: ProcessPoolExecutor, *task: Any) -> Any:
        return process.submit(*task).result()

    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        started, starts = {}, []
        for name in contenders:
            os.environ["PYTORCH_ALLOC_CONF"] = TUNED_PEERS.get(name, "")
            started[name] = stack.enter_context(ProcessPoolExecutor(1, spawn, start, (name,)))
            starts.append(started[name].submit(int))
        for ready in starts:
            ready.result()
        yield {name: partial(call, process) for name, process in started.items()}


def bench_memory() -> None:
    print("installed-memory: peak pinned bytes over peak live bytes")
    tuned = [*TUNED_PEERS] if torch.__version__ >= "2.16" else []
    if not tuned:
        print("  PyTorch's thresholds are skipped: they need 2.16")
    with processes("shared", "vmm", PEER, *tuned) as contenders:
        for workload in WORKLOADS:
            for name, call in contenders.items():
                runs = [call(footprint, workload, seed) for seed in range(workload.seeds)]
                peak, ever = statistics.median(r[0] for r in runs), max(r[1] for r in runs)
                print(f"  {workload.requests.__name__:8} {name:21} {peak:.3f}, {ever:.2f} in all")
                if must := workload.must.get(name):
                    judge(f"a peak of at most {must}", peak, peak <= must)
                if must and (limit := workload.ever_pinned_limit):
                    judge(f"ever pinned under {limit}", ever, ever < limit)


def nanoseconds(size: int, device: torch.Tensor | None) -> float:
    begun = time.perf_counter_ns()
    for _ in range(ROUNDS_PER_TURN):
        if device is None:
            pinned(size)
        else:
            device.copy_(pinned(size), non_blocking=True)
    torch.cuda.synchronize()
    return (time.perf_counter_ns() - begun) / ROUNDS_PER_TURN


def install_beside_pytorchs() -> list[Callable[[], None]]:
    """Gives a function that switches to pinpool, and one that switches back."""
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++20", "-w", "-fPIC", "-shared", "-o", f"{folder}/switch.so"]
        command += [str(Path(__file__).with_name("switch.cpp")), f"-I{root}/include"]
        subprocess.run([*command, f"-L{root}/lib", "-ltorch_cpu", "-lc10"], check=True)
        switch = ctypes.CDLL(f"{folder}/switch.so")
    switch.current_allocator.restype = ctypes.c_void_p
    pytorchs = switch.current_allocator()
    pinpool.torch.install()

    def use(allocator: int) -> None:
        switch.use_allocator(ctypes.c_void_p(allocator))
        if switch.current_allocator() != allocator:
            sys.exit("PyTorch did not take the allocator")

    return [partial(use, switch.current_allocator()), partial(use, pytorchs)]


def bench_calls() -> None:
    """The allocator is a tenth of the time, and a shared host's noise is more than that.

    So both run in one process, in short turns whose order alternates, and are compared in pairs.
    """
    print("installed-calls: torch.empty(pin_memory=True) and its end, from Python")
    switches = install_beside_pytorchs()
    for size, copies in ((4 * KIB, False), (MIB, False), (4 * KIB, True)):
        device = torch.empty(size, dtype=torch.uint8, device="cuda") if copies else None
        times: tuple[list[float], list[float]] = [], []
        for turn in range(TURNS + 1):
            for contender in (turn % 2, 1 - turn % 2):
                switches[contender]()
                times[contender].append(nanoseconds(size, device))
        ours, peers = (contenders_times[1:] for contenders_times in times)  # after a warm-up
        low, ratio, high = statistics.quantiles(map(operator.truediv, peers, ours))
        work = f"{size // KIB} KiB{', copied' if copies else ''}"
        print(
            f"  {work:14} pinpool {statistics.median(ours):.0f} ns, PyTorch "
            f"{statistics.median(peers):.0f} ns; half of the ratios are {low:.3f} to {high:.3f}"
        )
        judge("no slower than PyTorch", ratio, ratio >= 1)


if __name__ == "__main__":
    run_named({"installed-memory": bench_memory, "installed-calls": bench_calls})
