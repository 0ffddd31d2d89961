"""The DataLoader."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils import data

from pinpool.torch._compat import backends
from pinpool.torch._compat.modes import uncompiled
from pinpool.torch._loader import iterators
from pinpool.torch._loader.receive.destination import Destination
from pinpool.torch._loader.state import state_of
from pinpool.torch._loader.stats import LoaderStats
from pinpool.torch._loader.stock_iterator import StockIterator

_Sample_co = TypeVar("_Sample_co", covariant=True)


class DataLoader(backends.MakesOwnIterators, data.DataLoader[_Sample_co]):
    """torch.utils.data.DataLoader, whose workers collate straight into memory that the GPU reads.

    It has the stock loader's arguments, order, seeding and errors, and two more arguments:

    device: yields batches that are on this GPU already, and safe to use on its current stream.
        "cuda" is the device that is current at iter().
    channel_size: the most that its channel pins, in bytes, rounded up to 2 MiB. By default only
        the budget limits it.

    >>> loader = pinpool.torch.DataLoader(dataset, 64, num_workers=8, device="cuda")
    """

    _pinpool_backend = backends.PYTORCHS

    # Spelt out, because Lightning rebuilds a loader from this signature.
    def __init__(
        self,
        dataset: data.Dataset[_Sample_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        device: torch.device | str | int | None = None,
        channel_size: float | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(channel_size, str):
            raise TypeError(f"channel_size is {channel_size!r}; give bytes, such as 64 << 20")
        if isinstance(channel_size, float):  # such as 4e9
            channel_size = int(channel_size)
        if channel_size is not None and operator.index(channel_size) <= 0:
            raise ValueError(f"channel_size is {channel_size}; it accepts None, or 1 byte or more")
        if _as_gpu(device):
            pin_memory = True  # for the stock loader that a framework may make of this one
        self.device = device
        self.channel_size = channel_size
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            **kwargs,
        )

    def stats(self) -> LoaderStats:
        """Returns what says whether the loader helps, such as loader.stats().slow_reasons."""
        return state_of(self).stats()

    def _gpu(self) -> torch.device | None:
        if (device := _as_gpu(self.device)) is None:
            return None
        if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"device is {device}, and PyTorch sees no such GPU")
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def _pins(self) -> bool:
        return _as_gpu(self.device) is not None or (self.pin_memory and torch.cuda.is_available())

    def _pinpool_destination(self) -> Destination:
        return Destination(self._gpu(), pins=self._pins())

    def pinpool_iterator(self) -> Any:
        if self.pin_memory and not self._pins() and torch.accelerator.is_available():
            state_of(self).counters.why_stock = "it pins for another kind of accelerator"
            return None
        make = DataLoader._pinpool_destination
        return iterators.start(self._pinpool_backend, self, make, self.channel_size)

    @uncompiled
    def __iter__(self) -> Any:
        """It checks here too, since a later PyTorch may not ask for our iterator."""
        counters = state_of(self).counters
        iterators.is_supported(self._pinpool_backend, self)
        iterator = super().__iter__()
        if not counters.why_stock:
            return iterator
        return StockIterator(iterator, counters, self._gpu(), has_workers=self.num_workers > 0)


def _as_gpu(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if named.type not in ("cuda", "cpu"):
        raise ValueError(f"device is {named}; it accepts a CUDA device, the CPU, or None")
    return named if named.type == "cuda" else None
