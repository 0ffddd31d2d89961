"""Pinning under install() with no option, beside PyTorch with and without cudaHostRegister."""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from judging import OURS, STOCK, figure, judge, medians, run_named
from workloads import on_gpu

import pinpool.torch

MIB, GIB = 1 << 20, 1 << 30
LENGTHS = (500, 850, 650, 1024)
REGISTERING = "registering"
SETTINGS = {
    STOCK: "",
    REGISTERING: "pinned_use_cuda_host_register:True,pinned_num_register_threads:16",
    OURS: "",
}

Figures = dict[str, list[float]]


def start(contender: str) -> None:
    if contender == OURS:
        pinpool.torch.install()
    torch.zeros(1).cuda()


@cache
def processes() -> dict[str, ProcessPoolExecutor]:
    """PyTorch reads its settings once, so each contender has a process."""
    spawn, made, starts = multiprocessing.get_context("spawn"), {}, []
    for name, settings in SETTINGS.items():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
        made[name] = ProcessPoolExecutor(1, spawn, start, (name,))
        starts.append(made[name].submit(int))
    for ready in starts:
        ready.result()
    return made


def race(work: Callable[[str], list[float]]) -> Figures:
    def run_in(name: str) -> Any:
        return processes()[name].submit(work, name).result()

    for warm_up in [process.submit(work, name) for name, process in processes().items()]:
        warm_up.result()
    return medians({name: partial(run_in, name) for name in SETTINGS}, are_warm=True)


def column(figures: Mapping[str, list[float]], index: int) -> dict[str, float]:
    """Without a contender that took no part, and so gave 0."""
    return {name: row[index] for name, row in figures.items() if row[index]}


def judge_gain(ratio: float, must: float, goal: float) -> None:
    judge(f"times stock, {must}", ratio, ratio >= must)
    judge(f"times stock, {goal}", ratio, ratio >= goal, is_goal=True)


def release() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()


def peak_pinned() -> float:
    return float(torch.cuda.host_memory_stats()["allocated_bytes.peak"])


def milliseconds_to_fork(contender: str) -> float:
    if contender == REGISTERING:  # the fork would copy its memory, which takes seconds
        return 0
    begun = time.perf_counter()
    child = os.fork() or os._exit(0)
    seconds = time.perf_counter() - begun
    os.waitpid(child, 0)
    return seconds * 1e3


def amount(contender: str, ours: int) -> int:
    """PyTorch pins at a steady rate, and takes up to a second for each GiB."""
    return ours if contender == OURS else GIB


def pin(most: int, contender: str) -> list[float]:
    """The pages are written afterwards, outside the timing."""
    release()
    size = min(most, total := amount(contender, 4 * GIB))
    begun = time.perf_counter()
    kept = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(total // size)]
    seconds = time.perf_counter() - begun
    total = sum(tensor.fill_(1).nbytes for tensor in kept)
    return [total / seconds / 1e9, milliseconds_to_fork(contender), peak_pinned() / total]


def bench_pin() -> None:
    for size, work, must in ((4 * GIB, "one tensor", 6), (36 * MIB, "tensors of 36 MiB", 4)):
        figures = race(partial(pin, size))
        figure(f"Pinning 4 GiB as {work}", "GB/s", column(figures, 0))
        judge_gain(figures[OURS][0] / figures[STOCK][0], must, 12)
        figure(f"A fork after {work}", "ms", column(figures, 1))
        more = figures[OURS][1] - figures[STOCK][1]
        judge("ms more than stock, 5", more, more <= 5)
        figure(f"Pinned for {work}", "times live", column(figures, 2))


@contextmanager
def bystander() -> Iterator[list[float]]:
    """Gives the times of another thread's CUDA calls."""
    times, stopping = [0.0], threading.Event()
    stream, target = torch.cuda.Stream(), torch.empty(1024, device="cuda")

    def stand_by() -> None:
        with torch.cuda.stream(stream):
            while not stopping.wait(0.0002):
                for call in (target.zero_, stream.synchronize):
                    begun = time.perf_counter()
                    call()
                    times.append(time.perf_counter() - begun)

    (thread := threading.Thread(target=stand_by)).start()
    time.sleep(0.1)
    times[:] = [0.0]
    yield times
    stopping.set()
    thread.join()


def reserve(contender: str) -> list[float]:
    """In blocks of 1 GiB. PyTorch pins each by itself, so one shows its stall too."""
    release()
    count = amount(contender, 32 * GIB) // GIB
    pool = pinpool.Pool(source="register", fork="exclude", reserve_chunk="1G")
    take = partial(torch.empty, GIB, dtype=torch.uint8, pin_memory=True)
    with bystander() as stalls:
        begun = time.perf_counter()
        if contender == OURS:
            pool.reserve(count * GIB)
            take = partial(pinpool.torch.empty, GIB, torch.uint8, pool=pool)
        blocks = [take() for _ in range(count)]
        seconds = time.perf_counter() - begun
    blocks = [block.fill_(1) for block in blocks]
    forking = milliseconds_to_fork(contender)
    del blocks
    release()
    pool.close()
    return [count * GIB / seconds / 1e9, forking, max(stalls) * 1e3]


def bench_reserve() -> None:
    figures = race(reserve)
    rate, forking, stall = figures[OURS]
    figure("Reserving 32 GiB", "GB/s", column(figures, 0))
    judge_gain(rate / figures[STOCK][0], 7, 12)
    figure("A fork after the reserve", "ms", column(figures, 1))
    judge("ms for a fork, 50", forking, forking < 50)
    figure("The stall during the reserve", "ms", column(figures, 2))
    judge("ms of stall, 60", stall, stall < 60)
    judge("ms of stall, 5", stall, stall < 5, is_goal=True)


def pin_filled(contender: str) -> list[float]:
    release()
    tensor = torch.ones(amount(contender, 8 * GIB), dtype=torch.uint8)
    address, begun = tensor.data_ptr(), time.perf_counter()
    pinned = pinpool.torch.pin_in_place(tensor) if contender == OURS else tensor.pin_memory()
    seconds = time.perf_counter() - begun
    assert pinned.is_pinned()
    return [tensor.nbytes / seconds / 1e9, pinned.data_ptr() != address]


def bench_in_place() -> None:
    figures = race(pin_filled)
    figure("Pinning 8 GiB that the program has filled", "GB/s", column(figures, 0))
    judge_gain(figures[OURS][0] / figures[STOCK][0], 5, 10)
    judge("second copies, 0", figures[OURS][1], figures[OURS][1] == 0)


def first_steps(contender: str) -> list[float]:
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
    figures = race(first_steps)
    figure("The first steps of offloading activations", "s", column(figures, 0))
    judge_gain(figures[STOCK][0] / figures[OURS][0], 2.5, 5)
    figure("Pinned for those steps", "GiB", column(figures, 1))
    difference = abs(figures[OURS][2] - figures[STOCK][2])
    judge("difference of the gradients, 0", difference, difference == 0)


if __name__ == "__main__":
    run_named(
        {
            "default": bench_pin,
            "reserve": bench_reserve,
            "in-place": bench_in_place,
            "activations": bench_activations,  # last, since its model would slow the forks
        }
    )
