"""Training scripts that know nothing of pinpool.

When it is ready it prints a line and waits for one. Then it prints the step times and losses.
"""

import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import timm.data
import torch
from accelerate import Accelerator
from judging import REPEATS, random_bytes
from torch.utils import data
from transformers import Trainer, TrainingArguments

BATCH, SHAPE, DEVICE = 256, (3, 224, 224), torch.device("cuda")
WORKERS: dict[str, Any] = {"num_workers": 8, "pin_memory": True, "persistent_workers": True}


class Clock:
    """Times each epoch's steps, but for the first quarter, which the workers had ready."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.losses: list[torch.Tensor] = []
        self._marks: list[float] = []

    def step(self, loss: torch.Tensor) -> None:
        self.losses.append(loss.detach())
        if len(self.losses) % self.steps in (self.steps // 4, 0):
            torch.cuda.synchronize()
            self._marks.append(time.perf_counter())

    def seconds(self) -> list[float]:
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        return [(end - start) / (self.steps - self.steps // 4) for start, end in spans]


@cache
def pixels() -> Any:
    return random_bytes(54 * BATCH, *SHAPE)


class Images(data.Dataset[Any]):
    """2 GiB of uint8, which repeat."""

    def __init__(self, steps: int, make: Callable[[torch.Tensor, int], Any]) -> None:
        self._pixels = pixels()
        self._length, self._make = steps * BATCH, make

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._make(self._pixels[index % len(self._pixels)], index % 10)


class Tiny(torch.nn.Module):
    """Its step is as short as a step can be."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(SHAPE[-1], 10)

    def forward(self, images: torch.Tensor) -> Any:
        return self.layer(images[:, 0, 0].float() / 255)


def train(model: torch.nn.Module, loader: Iterable[Any], clock: Clock) -> None:
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 1e-3)
    for _ in range(REPEATS + 1):
        for images, labels in loader:
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            clock.step(loss)


def under_accelerate(clock: Clock) -> None:
    dataset = Images(clock.steps, lambda image, label: (image, label))
    loader = Accelerator().prepare(data.DataLoader(dataset, BATCH, True, **WORKERS))
    for _ in range(REPEATS + 1):
        for images, _labels in loader:
            clock.step(images.view(torch.int64).sum())  # a checksum stands for the loss


def under_trainer(clock: Clock) -> None:
    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tiny = Tiny()

        def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            clock.step(loss := torch.nn.functional.cross_entropy(self.tiny(images), labels))
            return {"loss": loss}

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=REPEATS + 1,
            dataloader_num_workers=WORKERS["num_workers"],
            dataloader_persistent_workers=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        images = Images(clock.steps, lambda image, label: {"images": image, "labels": label})
        Trainer(Model(), arguments, train_dataset=images).train()


def under_timm(clock: Clock, model: str | None = None) -> None:
    images: Any = Images(clock.steps, lambda image, label: (image.numpy(), label))
    loader = timm.data.create_loader(images, SHAPE, BATCH, True, device=DEVICE, **WORKERS)  # type: ignore[attr-defined]
    train(timm.create_model(model) if model else Tiny(), loader, clock)


SCRIPTS: dict[str, tuple[int, Callable[[Clock], None]]] = {
    "accelerate": (64, under_accelerate),
    "Trainer": (64, under_trainer),
    "timm": (64, under_timm),
    "ResNet-50": (8, lambda clock: under_timm(clock, "resnet50")),
}


def run(name: str) -> list[list[float]]:
    gc.collect()  # ends the last script's workers
    torch.manual_seed(0)
    steps, script = SCRIPTS[name]
    script(clock := Clock(steps))
    return [clock.seconds(), [loss.item() for loss in clock.losses]]


if __name__ == "__main__":
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)  # so that every process has the same data
    pixels()
    input("ready\n")
    print(json.dumps([run(name) for name in sys.argv[1:]]))
