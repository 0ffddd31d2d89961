"""pinpool.torch.DataLoader beside the stock one: from memory, from JPEGs, and feeding a model."""

import io
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torchvision
from batches import timed_collate
from judging import judge, medians, run_named
from PIL import Image
from torch.utils import data

import pinpool.torch

BATCH, SHAPE, WORKERS = 256, (3, 224, 224), 8
BATCH_BYTES = BATCH * torch.empty(SHAPE).nbytes
STOCK = "stock, pin_memory=True"
ON_DEVICE = "pinpool, device=cuda"
PERSISTENT = "the same, persistent workers"
LOADERS: dict[str, Callable[..., Any]] = {
    STOCK: partial(data.DataLoader, pin_memory=True),
    "pinpool, pin_memory=True": partial(pinpool.torch.DataLoader, pin_memory=True),
    ON_DEVICE: partial(pinpool.torch.DataLoader, device="cuda"),
    PERSISTENT: partial(pinpool.torch.DataLoader, device="cuda", persistent_workers=True),
}


@cache
def images() -> data.TensorDataset:
    count = (2 << 30) * BATCH // BATCH_BYTES
    return data.TensorDataset(torch.rand(count, *SHAPE), torch.randint(1000, (count,)))


class Jpegs(data.Dataset[tuple[torch.Tensor, int]]):
    """Smooth noise, of the usual size of ImageNet's pictures and files."""

    def __init__(self) -> None:
        transforms = torchvision.transforms
        self.files = []
        for _ in range(256):
            file, noise = io.BytesIO(), transforms.ToPILImage()(torch.rand(3, 125, 167))
            noise.resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())
        self.crop = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.crop(Image.open(io.BytesIO(self.files[index]))), index


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def time_epoch(loader: Any, skipped: int, step: Callable[..., None]) -> tuple[float, float]:
    """Seconds for each batch after the skipped ones, and for the whole epoch with its workers."""
    begun = now()
    marks = []
    for count, batch in enumerate(loader, 1):
        step(*(tensor.to("cuda", non_blocking=True) for tensor in batch))
        if count in (skipped, len(loader)):
            marks.append(now())
    return (marks[1] - marks[0]) / (len(loader) - skipped), now() - begun


def compare(
    dataset: Any, batches: int, skipped: int, step: Callable[..., None], names: list[str]
) -> dict[str, float]:
    order = data.RandomSampler(dataset, replacement=True, num_samples=batches * BATCH)
    loaders = {n: LOADERS[n](dataset, BATCH, sampler=order, num_workers=WORKERS) for n in names}
    results = medians({n: partial(time_epoch, loaders[n], skipped, step) for n in names})
    for name, (seconds, epoch) in results.items():
        print(
            f"  {name:28} {seconds * 1e3:6.2f} ms a batch, {BATCH_BYTES / seconds / 1e9:5.1f} GB/s;"
            f" {epoch:.2f} s for an epoch of {batches}"
        )
    return {name: figures[0] for name, figures in results.items()}


def seconds_for_pinned_copy() -> float:
    pinned = torch.ones(BATCH, *SHAPE, pin_memory=True)

    def copy() -> list[float]:
        begun = now()
        for _ in range(20):
            pinned.to("cuda", non_blocking=True)
        return [(now() - begun) / 20]

    return medians({"": copy})[""][0]


def seconds_in_collate() -> float:
    order = data.RandomSampler(images(), replacement=True, num_samples=104 * BATCH)
    loader = pinpool.torch.DataLoader(
        images(), BATCH, sampler=order, num_workers=WORKERS, collate_fn=timed_collate, device="cuda"
    )
    return statistics.fmean([seconds for _, seconds in loader][40:])


def bench_loader() -> None:
    print(f"loader: a 2 GiB data set in memory, on {torch.cuda.get_device_name()}")
    seconds = compare(images(), 104, 24, lambda *_: None, list(LOADERS))
    pinned = seconds_for_pinned_copy()
    print(f"  the pinned rate is {BATCH_BYTES / pinned / 1e9:.1f} GB/s")
    stacking = seconds_in_collate()
    limit = WORKERS * BATCH_BYTES / stacking / 1e9
    print(f"  a worker stacks a batch in {stacking * 1e3:.1f} ms, which allows {limit:.1f} GB/s")
    stock = seconds.pop(STOCK)
    for name, ours in seconds.items():
        if name != PERSISTENT:  # the stock loader's workers are not
            judge(f"6 times the stock loader ({name})", stock / ours, stock / ours >= 6)
        judge(f"0.8 of the pinned rate ({name})", pinned / ours, pinned / ours >= 0.8, is_goal=True)


def bench_jpeg() -> None:
    print("loader-jpeg: decoding and cropping")
    compare(Jpegs(), 32, 8, lambda *_: None, [STOCK, ON_DEVICE])


def training_step(name: str) -> Callable[..., None]:
    model = torchvision.models.get_model(name).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def bench_training() -> None:
    for name, batches in (("resnet18", 56), ("resnet50", 40)):
        print(f"training: {name} in bfloat16, from the data set in memory")
        compare(images(), batches, 24, training_step(name), [STOCK, ON_DEVICE])


if __name__ == "__main__":
    run_named({"loader": bench_loader, "loader-jpeg": bench_jpeg, "training": bench_training})
