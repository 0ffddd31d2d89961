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
from judging import OURS, STOCK, figure, judge, medians, random_bytes, run_named
from torch.utils import data

import pinpool.torch

MIB = 1 << 20
BATCH, SHAPE, WORKERS = 256, (3, 224, 224), 8
WARM_UP_SECONDS = 2
STOCK_BATCHES = 3 * WORKERS  # it reaches its pace at once, and takes up to 0.1 s for each
IMAGES_8 = "A batch of 38 MB from 8 workers"
PINNED = "pinpool, pin_memory=True"
LOADERS: dict[str, Callable[..., Any]] = {
    STOCK: partial(data.DataLoader, pin_memory=True),
    PINNED: partial(pinpool.torch.DataLoader, pin_memory=True),
    OURS: partial(pinpool.torch.DataLoader, device="cuda"),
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
    """Leaves out the first quarter, or a batch of each worker: those they had ready."""
    moves, skipped = not getattr(loader, "device", None), max(len(loader) // 4, WORKERS)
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


def warm_up(loader: Any, step: Callable[[], None], seconds: float) -> None:
    end = time.perf_counter() + seconds
    time_epoch(loader, step)
    while time.perf_counter() < end:
        time_epoch(loader, step)


def compare(
    work: str,
    rows: Any,
    batch_size: int,
    batches: int,
    workers: int,
    step: Callable[[], None] = lambda: None,
    names: Sequence[str] = (STOCK, OURS),
    **arguments: Any,
) -> dict[str, Times]:
    arguments.update(num_workers=workers, persistent_workers=workers > 0)
    # For a large data set one epoch is too little: a forked worker first reads at half speed.
    is_large = workers > 0 and batch_size == BATCH
    epochs = {}
    for name in names:
        count = min(batches, STOCK_BATCHES) if is_large and name == STOCK else batches
        order = data.RandomSampler(rows, replacement=True, num_samples=count * batch_size)
        loader = LOADERS[name](rows, batch_size, sampler=order, **arguments)
        warm_up(loader, step, WARM_UP_SECONDS if is_large else 0)
        epochs[name] = partial(time_epoch, loader, step)
    figures = medians(epochs, are_warm=True)
    results = {name: Times(*row) for name, row in figures.items()}
    print_figures(work, "ms", {name: times.wall * 1e3 for name, times in results.items()})
    return results


def print_figures(work: str, unit: str, values: Mapping[str, float]) -> None:
    figure(work, unit, {name: values[name] for name in (STOCK, OURS)})
    if PINNED in values:
        figure(f"{work}, pinned", unit, {STOCK: values[STOCK], OURS: values[PINNED]})


def judge_both(what: str, value: float, must: float, goal: float) -> None:
    """The goal lies on the good side of the must."""
    sign = 1 if goal > must else -1
    judge(f"{what} {must}", value, sign * value >= sign * must)
    judge(f"{what} {goal}", value, sign * value >= sign * goal, is_goal=True)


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
    loader = LOADERS[OURS](
        images(), BATCH, sampler=order, num_workers=WORKERS, collate_fn=timed_collate
    )
    return statistics.median([float(seconds) for _, seconds in loader][256:])


@cache
def images_8() -> float:
    times = compare(IMAGES_8, images(), BATCH, 128, WORKERS, names=[*LOADERS])
    print_figures(
        "The wait for an epoch's first", "ms", {n: t.first * 1e3 for n, t in times.items()}
    )
    return times[OURS].wall


def bench_images() -> None:
    plain = images_8()
    judge_both("of the pinned rate,", seconds_for_pinned_copy() / plain, 0.75, 0.9)
    stacking = seconds_to_stack() * 1e3
    print(f"  a worker stacks a batch in {stacking:.1f} ms, which allows {stacking / WORKERS:.2f}")
    with one_thread():
        threaded = medians({"": partial(time_epoch, Threaded(images(), 128), lambda: None)})[""][0]
    for work in (IMAGES_8, f"{IMAGES_8}, pinned"):
        figure(work, "ms", {"on plain threads": threaded * 1e3})
    loader = LOADERS[OURS](images(), BATCH, True, num_workers=WORKERS, persistent_workers=True)
    second = [time_epoch(loader, lambda: None).wall for _ in range(2)][1]
    share = seconds_for_pinned_copy() / second
    figure("A short data set's second epoch", "% of the pinned rate", {OURS: 100 * share})


def bench_image_kinds() -> None:
    from torchvision import tv_tensors

    plain = images_8()
    pictures = [tv_tensors.Image(image) for image in images()]
    subclass = compare("Images as tv_tensors.Image", pictures, BATCH, 64, WORKERS)[OURS].wall
    judge_both("over a plain batch's time,", subclass / plain, 2, 1.1)
    arrays = [image.numpy() for image in images()]
    times = compare("Images as a NumPy array", arrays, BATCH, 32, WORKERS, collate_fn=np.stack)
    judge_both("times the stock loader,", times[STOCK].wall / times[OURS].wall, 3, 8)


def bench_floats() -> None:
    floats = list(torch.rand(len(images()) // 4, *SHAPE))
    times = compare("Images as floats", floats, BATCH, 32, WORKERS)
    gain, share = (
        times[STOCK].wall / times[OURS].wall,
        4 * seconds_for_pinned_copy() / times[OURS].wall,
    )
    judge("times the stock loader, 6", gain, gain >= 6)
    judge("of the pinned rate, 0.8", share, share >= 0.8, is_goal=True)


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def without_workers(work: str, rows: list[torch.Tensor], size: int) -> None:
    with one_thread():
        alone = compare(work, rows, size, 24, 0)[OURS].wall
    share = size * rows[0].nbytes / (BATCH * images()[0].nbytes)
    judge_both("of the pinned rate,", share * seconds_for_pinned_copy() / alone, 0.4, 0.8)


def bench_no_workers() -> None:
    without_workers("Images with no workers", images(), BATCH)
    without_workers(
        "128 images of 256 x 256, with no workers", list(random_bytes(8192, 3, 256, 256)), 128
    )


def columns_of(size: int) -> None:
    rows = [{str(key): torch.rand(size * 32) for key in range(200)} for _ in range(16)]
    work = f"200 tensors of {size} KiB"
    times = compare(work, rows, 8, 24, WORKERS, names=[*LOADERS])
    print_figures(f"{work}: the loop's CPU time", "ms", {n: t.cpu * 1e3 for n, t in times.items()})
    stock = times[STOCK].cpu
    judge_both("CPU time over stock's,", times[OURS].cpu / stock, 0.5, 0.25)
    pinned = times[PINNED].cpu / stock
    judge("the same with pin_memory=True, 1.25", pinned, pinned <= 1.25)


def bench_columns() -> None:
    columns_of(8)
    columns_of(32)


def tokens() -> list[dict[str, torch.Tensor]]:
    names = ("input_ids", "attention_mask", "labels")
    return [{name: torch.randint(50000, (2048,)) for name in names} for _ in range(512)]


def bench_tokens() -> None:
    times = compare("Tokens with no workers", tokens(), 8, 500, 0, names=[*LOADERS])
    judge_both("over stock's time,", times[OURS].wall / times[STOCK].wall, 1.1, 1)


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


def under_a_long_step(name: str, rows: Any, collate: Callable[..., Any]) -> None:
    times = compare(f"{name}, under a step of 20 ms", rows, 8, 20, 2, long_step, collate_fn=collate)
    judge_both("over stock's time,", times[OURS].wall / times[STOCK].wall, 1.02, 1)


def bench_graphs() -> None:
    from torch_geometric.data import Batch, Data  # type: ignore[import-untyped]

    graphs = [Data(torch.rand(500, 64), torch.randint(500, (2, 4000))) for _ in range(64)]
    under_a_long_step("A graph batch", graphs, Batch.from_data_list)


def bench_kinds() -> None:
    from transformers import BatchEncoding

    bench_image_kinds()
    bench_floats()
    under_a_long_step(
        "A BatchEncoding", tokens(), lambda rows: BatchEncoding(data.default_collate(rows))
    )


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


def bench_footprints(*names: str) -> None:
    numbers, count, under_way = random.Random(0), 60, 2 * WORKERS + 4
    works = {
        "even sizes": ([[38 * 10**6] * count], 1.5, 1.0),
        "log-normal sizes": (
            [[int(numbers.lognormvariate(0, 1) * 8 * MIB) for _ in range(count)]],
            1.5,
            1,
        ),
        "one outlier": ([[400 * MIB if index == 30 else MIB for index in range(count)]], 1.5, 1),
        "growing sizes": ([[(1 + index) * MIB // 2 for index in range(count)]], 3, 1),
        "three in turn": ([[size * MIB] * 24 for size in (9, 18, 12)], 1.5, 1.25),
    }
    for name in names:
        lists, factor, allowance = works[name]
        span = max(sum(sizes[at : at + under_way]) for sizes in lists for at in range(len(sizes)))
        bound = allowance * (factor * span + max(map(max, lists)) + 32 * MIB)
        peaks = {loader: peak_pinned(make, lists) for loader, make in LOADERS.items()}
        print_figures(f"Pinned by a loader: {name}", "MiB", {n: p / MIB for n, p in peaks.items()})
        for loader, peak in peaks.items():
            if loader != STOCK:
                judge("over the bound, 1", peak / bound, peak <= bound)
                judge("over the span, 1.15", peak / span, peak <= 1.15 * span, is_goal=True)


if __name__ == "__main__":
    run_named(
        {
            "images": bench_images,
            "no-workers": bench_no_workers,
            "tokens": bench_tokens,
            "graphs": bench_graphs,
            "footprints": partial(bench_footprints, "even sizes", "log-normal sizes"),
        },
        {
            "kinds": bench_kinds,
            "columns": bench_columns,
            "other-footprints": partial(
                bench_footprints, "one outlier", "growing sizes", "three in turn"
            ),
        },
    )
