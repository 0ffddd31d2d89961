"""Pinning under install() with no option, beside PyTorch with and without cudaHostRegister."""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from judging import headline, judge, medians, run_named
from large_pools import OURS, SETTINGS, STOCK, seconds_to_fork
from workloads import on_gpu

import pinpool.torch

MIB, GIB = 1 << 20, 1 << 30
LENGTHS = (500, 850, 650, 1024)

Race = Callable[..., dict[str, list[float]]]


def start(contender: str) -> None:
    if contender == OURS:
        pinpool.torch.install()
    torch.zeros(1).cuda()


@contextmanager
def contenders() -> Iterator[Race]:
    """PyTorch reads its settings once, so each has a process."""

    def run_in(process: ProcessPoolExecutor, *task: Any) -> Any:
        return process.submit(*task).result()

    spawn, processes, starts = multiprocessing.get_context("spawn"), {}, []
    with ExitStack() as stack:
        for name, settings in SETTINGS.items():
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
            processes[name] = stack.enter_context(ProcessPoolExecutor(1, spawn, start, (name,)))
            starts.append(processes[name].submit(int))
        for ready in starts:
            ready.result()
        yield lambda *task: medians({n: partial(run_in, p, *task) for n, p in processes.items()})


def release() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()


def peak_pinned() -> float:
    return float(torch.cuda.host_memory_stats()["allocated_bytes.peak"])


def pin(size: int) -> list[float]:
    """The pages are written afterwards, outside the timing."""
    release()
    begun = time.perf_counter()
    kept = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(4 * GIB // size)]
    seconds = time.perf_counter() - begun
    pinned_bytes = sum(tensor.fill_(1).nbytes for tensor in kept)
    # PyTorch's registered memory is copied, which takes seconds.
    forking = float("nan") if os.environ["PYTORCH_CUDA_ALLOC_CONF"] else seconds_to_fork()
    return [pinned_bytes / seconds / 1e9, forking * 1e3, peak_pinned() / pinned_bytes]


def bench_pin() -> None:
    with contenders() as race:
        for size, must in ((4 * GIB, 6), (36 * MIB, 4)):
            print(f"default-pin: 4 GiB as tensors of {size // MIB} MiB")
            figures = race(pin, size)
            for name, (rate, forking, ratio) in figures.items():
                print(f"  {name:21} {rate:5.1f} GB/s, {ratio:.2f} times their size; ", end="")
                print(f"a fork takes {forking:.1f} ms")
            ratio = figures[OURS][0] / figures[STOCK][0]
            judge(f"times stock, {must}", ratio, ratio >= must)
            judge("times stock, 12", ratio, ratio >= 12, is_goal=True)
            more = figures[OURS][1] - figures[STOCK][1]
            judge("ms more than stock for a fork, 5", more, more <= 5)


def bench_kept() -> None:
    """Pinning a GiB for every size would take minutes, so tests/contract has that sweep."""
    print("kept: a GiB of equal blocks; the worst of the sizes that are hardest to fit")
    sizes = (MIB, 13 * MIB + 1, 22 * MIB, 33 * MIB, 65 * MIB + 1, 200 * MIB)
    for source in ("shared", "register", "hostalloc", "vmm"):
        ratios, bounds = [], []
        for size in sizes:
            pool = pinpool.Pool(source=source)
            kept = len([pool.alloc(size) for _ in range(-(-GIB // size))]) * size
            peak = pool.stats().peak_pinned_bytes
            pool.close()
            ratios.append(peak / kept)
            bounds.append(peak / (1.05 * kept + 64 * MIB))
        print(f"  {source}")
        judge("over 1.05 times their size and 64 MiB, 1", max(bounds), max(bounds) <= 1)
        judge("times their size, 1.01", max(ratios), max(ratios) <= 1.01, is_goal=True)


def first_steps() -> list[float]:
    """From nothing pinned. The last figure is of the gradients, which used the saved tensors."""
    model = on_gpu()
    release()
    begun = time.perf_counter()
    for length in LENGTHS:
        model.zero_grad()
        tokens = torch.arange(length, device="cuda")[None]
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        checksum = model.lm_head.weight.grad.double().abs().sum().item()
    return [time.perf_counter() - begun, peak_pinned() / GIB, checksum]


def bench_activations() -> None:
    print(f"activations: the first steps of save_on_cpu(pin_memory=True), on {LENGTHS} tokens")
    with contenders() as race:
        figures = race(first_steps)
    for name, (seconds, pinned, _) in figures.items():
        print(f"  {name:21} {seconds:5.2f} s, {pinned:.1f} GiB pinned")
    headline("The first steps of offloading activations", "s", figures[OURS][0], figures[STOCK][0])
    difference = abs(figures[OURS][2] - figures[STOCK][2])
    judge("difference of the gradients, 0", difference, difference == 0)
    ratio = figures[STOCK][0] / figures[OURS][0]
    judge("times stock, 2.5", ratio, ratio >= 2.5)
    judge("times stock, 5", ratio, ratio >= 5, is_goal=True)


if __name__ == "__main__":
    run_named({"default-pin": bench_pin, "kept": bench_kept, "activations": bench_activations})
