"""For a loader that has given way to the stock iterator. This uses only PyTorch's public calls."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pinpool.torch._compat.modes import uncompiled
from pinpool.torch._loader.stats import Counters, bytes_in
from pinpool.torch._transfer import walk
from pinpool.torch._transfer.own_moves import call_to, has_to


class StockIterator:
    """Adds device and stats. With no workers it waits, since a data set may refill its buffer."""

    def __init__(
        self,
        stock: Iterator[Any],
        counters: Counters,
        device: torch.device | None,
        *,
        has_workers: bool,
    ) -> None:
        self.stock = stock
        self._counters = counters
        self._move = device and partial(call_to, device=device, non_blocking=has_workers)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stock"), name)

    def __len__(self) -> int:
        return len(self.stock)  # type: ignore[arg-type]

    def __iter__(self) -> "StockIterator":
        return self

    @uncompiled
    def __next__(self) -> Any:
        start = time.monotonic()
        batch = next(self.stock)
        self._counters.worker_wait_seconds += time.monotonic() - start
        self._counters.count(bytes_in(batch), self._counters.why_stock)
        if not self._move:
            return batch
        tree = walk.Tree(batch, has_to)
        return tree.with_leaves(map(self._move, tree.leaves), keeps_weak_references=True)
