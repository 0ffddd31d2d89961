"""pinpool.torch.DataLoader beside the stock one on every kind of batch, and what it pins."""

import gc
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from judging import headline, judge, medians, random_bytes, run_named
from torch.utils import data

import pinpool.torch

MIB = 1 << 20
BATCH, SHAPE, WORKERS = 256, (3, 224, 224), 8
WARM_UP_SECONDS = 2
STOCK, PINNED, ON_DEVICE = "stock, pin_memory=True", "pinpool, pin_memory=True", "pinpool, device"
LOADERS: dict[str, Callable[..., Any]] = {
    STOCK: partial(data.DataLoader, pin_memory=True),
    PINNED: partial(pinpool.torch.DataLoader, pin_memory=True),
    ON_DEVICE: partial(pinpool.torch.DataLoader, device="cuda"),
}


class Times(NamedTuple):
    """In seconds. The first two are for each batch."""

    wall: float
    cpu: float  # the training thread's
    first: float  # from iter() to an epoch's first batch


class Threaded:
    """The strongest rival where loading releases the GIL: threads that stack into pinned memory."""

    def __init__(self, rows: list[torch.Tensor], batches: int) -> None:
        self._rows, self._batches = rows, batches

    def __len__(self) -> int:
        return self._batches

    def _load(self) -> torch.Tensor:
        batch = torch.empty(BATCH, *SHAPE, dtype=torch.uint8, pin_memory=True)
        return torch.stack(random.choices(self._rows, k=BATCH), out=batch)

    def __iter__(self) -> Iterator[torch.Tensor]:
        under_way: deque[Future[torch.Tensor]] = deque()
        with ThreadPoolExecutor(WORKERS) as threads:
            for _ in range(self._batches):
                under_way.append(threads.submit(self._load))
                if len(under_way) > 2 * WORKERS:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()


def moved(batch: Any) -> Any:
    if hasattr(batch, "to"):
        return batch.to("cuda", non_blocking=True)
    if isinstance(batch, Mapping):
        return {key: value.to("cuda", non_blocking=True) for key, value in batch.items()}
    return batch  # an array


def time_epoch(loader: Any, step: Callable[[], None]) -> Times:
    """Leaves out the first quarter, which the workers had ready."""
    moves, skipped = not getattr(loader, "device", None), len(loader) // 4
    marks: list[tuple[float, float]] = []
    begun = time.perf_counter()
    for count, batch in enumerate(loader, 1):
        if count == 1:
            first = time.perf_counter() - begun
        kept = moved(batch) if moves else batch  # noqa: F841 (as a training loop keeps it)
        step()
        if count in (skipped, len(loader)):
            cpu = time.thread_time()
            torch.cuda.synchronize()
            marks.append((time.perf_counter(), cpu if marks else time.thread_time()))
    wall, cpu = ((end - start) / (len(loader) - skipped) for start, end in zip(*marks, strict=True))
    return Times(wall, cpu, first)


def warm_up(loader: Any, step: Callable[[], None]) -> float:
    """Gives the wait for the first batch.

    One epoch is too little: a forked worker reads each page at half speed the first time.
    """
    end = time.perf_counter() + WARM_UP_SECONDS
    first = time_epoch(loader, step).first
    while time.perf_counter() < end:
        time_epoch(loader, step)
    return first


def compare(
    title: str,
    rows: Any,
    batch_size: int | None,
    batches: int,
    workers: int,
    step: Callable[[], None] = lambda: None,
    **arguments: Any,
) -> dict[str, Times]:
    print(title)
    order = data.RandomSampler(rows, replacement=True, num_samples=batches * (batch_size or 1))
    arguments.update(sampler=order, num_workers=workers, persistent_workers=workers > 0)
    loaders = {name: make(rows, batch_size, **arguments) for name, make in LOADERS.items()}
    cold = {name: warm_up(loader, step) for name, loader in loaders.items()}
    figures = medians({name: partial(time_epoch, loader, step) for name, loader in loaders.items()})
    results = {name: Times(*row) for name, row in figures.items()}
    for name, times in results.items():
        print(
            f"  {name:25} {times.wall * 1e3:7.3f} ms a batch, {times.cpu * 1e3:7.3f} of CPU; the "
            f"first after {times.first * 1e3:.1f} ms, or {cold[name] * 1e3:.0f} with new workers"
        )
    return results


def judge_both(what: str, figure: float, must: float, goal: float) -> None:
    """The goal lies on the good side of the must."""
    sign = 1 if goal > must else -1
    judge(f"{what} {must}", figure, sign * figure >= sign * must)
    judge(f"{what} {goal}", figure, sign * figure >= sign * goal, is_goal=True)


@cache
def images() -> list[torch.Tensor]:
    return list(random_bytes(54 * BATCH, *SHAPE))


@cache
def seconds_for_pinned_copy() -> float:
    pinned = torch.ones(BATCH, *SHAPE, dtype=torch.uint8, pin_memory=True)

    def copy() -> list[float]:
        torch.cuda.synchronize()
        begun = time.perf_counter()
        for _ in range(50):
            pinned.to("cuda", non_blocking=True)
        torch.cuda.synchronize()
        return [(time.perf_counter() - begun) / 50]

    seconds = medians({"": copy})[""][0]
    print(f"  the pinned rate is {pinned.nbytes / seconds / 1e9:.1f} GB/s")
    return seconds


def timed_collate(samples: list[Any]) -> tuple[Any, float]:
    begun = time.perf_counter()
    return data.default_collate(samples), time.perf_counter() - begun


def seconds_to_stack() -> float:
    """In one worker, while the others do the same. It shows what the host's memory allows."""
    order = data.RandomSampler(images(), replacement=True, num_samples=512 * BATCH)
    loader = LOADERS[ON_DEVICE](
        images(), BATCH, sampler=order, num_workers=WORKERS, collate_fn=timed_collate
    )
    return statistics.median([float(seconds) for _, seconds in loader][256:])


@cache
def images_8() -> float:
    return compare("images-8: 38 MB of uint8", images(), BATCH, 128, WORKERS)[ON_DEVICE].wall


def bench_images() -> None:
    plain = images_8()
    judge_both("of the pinned rate,", seconds_for_pinned_copy() / plain, 0.75, 0.9)
    stacking = seconds_to_stack() * 1e3
    print(f"  a worker stacks a batch in {stacking:.1f} ms, which allows {stacking / WORKERS:.2f}")
    with one_thread():
        threaded = medians({"": partial(time_epoch, Threaded(images(), 128), lambda: None)})[""][0]
    print(f"  on {WORKERS} plain threads: {threaded * 1e3:.3f} ms a batch")
    loader = LOADERS[ON_DEVICE](images(), BATCH, True, num_workers=WORKERS, persistent_workers=True)
    second = [time_epoch(loader, lambda: None).wall for _ in range(2)][1]
    print(
        f"  a short data set's second epoch: {seconds_for_pinned_copy() / second:.0%} of the rate"
    )


def bench_image_kinds() -> None:
    from torchvision import tv_tensors

    plain = images_8()
    pictures = [tv_tensors.Image(image) for image in images()]
    subclass = compare("subclass: tv_tensors.Image", pictures, BATCH, 128, WORKERS)[ON_DEVICE].wall
    judge_both("over a plain batch's time,", subclass / plain, 2, 1.1)
    arrays = [image.numpy() for image in images()]
    times = compare("arrays: by numpy.stack", arrays, BATCH, 48, WORKERS, collate_fn=np.stack)
    judge_both("times the stock loader,", times[STOCK].wall / times[ON_DEVICE].wall, 3, 8)


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def bench_no_workers() -> None:
    for rows, size in ((images(), BATCH), (list(random_bytes(8192, 3, 256, 256)), 128)):
        with one_thread():
            title = f"images-0: {size} of {tuple(rows[0].shape)}; no workers, one thread"
            alone = compare(title, rows, size, 32, 0)[ON_DEVICE].wall
        share = size * rows[0].nbytes / (BATCH * images()[0].nbytes)
        judge_both("of the pinned rate,", share * seconds_for_pinned_copy() / alone, 0.4, 0.8)


def bench_columns() -> None:
    for size in (8, 32):
        rows = [{str(key): torch.rand(size * 32) for key in range(200)} for _ in range(16)]
        times = compare(f"columns: 200 tensors of {size} KiB", rows, 8, 32, WORKERS)
        stock = times[STOCK].cpu
        judge_both("CPU time over stock's,", times[ON_DEVICE].cpu / stock, 0.5, 0.25)
        pinned = times[PINNED].cpu / stock
        judge("the same with pin_memory=True, 1.25", pinned, pinned <= 1.25)


def tokens() -> list[dict[str, torch.Tensor]]:
    names = ("input_ids", "attention_mask", "labels")
    return [{name: torch.randint(50000, (2048,)) for name in names} for _ in range(512)]


def bench_tokens() -> None:
    times = compare("tokens-0: 3 x 8 x 2,048 int64, no workers", tokens(), 8, 2000, 0)
    judge_both("over stock's time,", times[ON_DEVICE].wall / times[STOCK].wall, 1.1, 1)


@cache
def cycles_per_second() -> float:
    def spin() -> list[float]:
        begun = time.perf_counter()
        torch.cuda._sleep(10**8)
        torch.cuda.synchronize()
        return [time.perf_counter() - begun]

    return 10**8 / medians({"": spin})[""][0]


def long_step() -> None:
    """5 ms on the host, and then 20 on the GPU."""
    time.sleep(0.005)
    torch.cuda._sleep(int(0.02 * cycles_per_second()))


def bench_encoding() -> None:
    from torch_geometric.data import Batch, Data  # type: ignore[import-untyped]
    from transformers import BatchEncoding

    graphs = [Data(torch.rand(500, 64), torch.randint(500, (2, 4000))) for _ in range(64)]
    kinds: dict[str, tuple[Any, Callable[..., Any]]] = {
        "a BatchEncoding": (tokens(), lambda rows: BatchEncoding(data.default_collate(rows))),
        "a graph batch": (graphs, Batch.from_data_list),
    }
    for name, (rows, collate) in kinds.items():
        times = compare(f"encoding: {name}", rows, 8, 32, 2, long_step, collate_fn=collate)
        judge_both("over stock's time,", times[ON_DEVICE].wall / times[STOCK].wall, 1.02, 1)


class Sized(data.Dataset[torch.Tensor]):
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(self.sizes[index], dtype=torch.uint8)


def peak_pinned(make: Callable[..., Any], lists: Sequence[Sequence[int]]) -> int:
    """PyTorch's own and pinpool's, for loaders that are used in turn under a GPU that lags."""
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    pool = pinpool.default_pool()
    pool.trim()
    pool.reset_peak()
    for loader in [make(Sized(sizes), None, num_workers=WORKERS) for sizes in lists]:
        for batch in loader:
            moved(batch)
            long_step()
    theirs: int = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
    return theirs + pool.stats().peak_pinned_bytes


def bench_footprint() -> None:
    numbers, count, under_way = random.Random(0), 120, 2 * WORKERS + 4
    works = {
        "even": ([[38 * 10**6] * count], 1.5, 1.0),
        "log-normal": (
            [[int(numbers.lognormvariate(0, 1) * 8 * MIB) for _ in range(count)]],
            1.5,
            1,
        ),
        "outlying": ([[400 * MIB if index == 60 else MIB for index in range(count)]], 1.5, 1),
        "growing": ([[(1 + index) * MIB // 4 for index in range(count)]], 3, 1),
        "three in turn": ([[size * MIB] * 40 for size in (9, 18, 12)], 1.5, 1.25),
    }
    for name, (lists, factor, allowance) in works.items():
        span = max(sum(sizes[at : at + under_way]) for sizes in lists for at in range(len(sizes)))
        bound = allowance * (factor * span + max(map(max, lists)) + 32 * MIB)
        print(f"footprint: {name}, whose span is {span / MIB:.0f} MiB")
        peaks = {loader: peak_pinned(make, lists) for loader, make in LOADERS.items()}
        what = f"Pinned by a loader, {name}"
        headline(what, "MiB", peaks[ON_DEVICE] / MIB, peaks[STOCK] / MIB)
        for loader, peak in peaks.items():
            print(f"  {loader:25} {peak / MIB:6.0f} MiB")
            if loader != STOCK:
                judge("over the bound, 1", peak / bound, peak <= bound)
                judge("over the span, 1.15", peak / span, peak <= 1.15 * span, is_goal=True)


if __name__ == "__main__":
    run_named(
        {
            "images": bench_images,
            "image-kinds": bench_image_kinds,
            "no-workers": bench_no_workers,
            "columns": bench_columns,
            "tokens": bench_tokens,
            "encoding": bench_encoding,
            "footprint": bench_footprint,
        }
    )
