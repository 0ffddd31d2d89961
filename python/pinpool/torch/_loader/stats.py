"""What one loader has done. It holds no batch, so a report can keep it to the end."""

from collections import Counter, UserDict
from dataclasses import dataclass
from typing import Any

import torch

from pinpool.torch._transfer import walk


def _is_unusual(thing: Any) -> bool:
    return not isinstance(thing, dict | list | tuple | UserDict)


def bytes_in(batch: Any) -> int:
    """Of the tensors in the usual containers. Any other may lead to the whole data set."""
    size = 0
    for thing in walk.flat_tensors(batch) or walk.Tree(batch, _is_unusual).leaves:
        is_sized = type(thing) is torch.Tensor or (
            isinstance(thing, torch.Tensor) and not torch.nn.parameter.is_lazy(thing)
        )
        size += thing.nbytes if is_sized and thing.layout is torch.strided else 0
    return size


@dataclass(frozen=True)
class LoaderStats:
    """Counted since the loader was made."""

    fast_batches: int
    fast_bytes: int
    slow_batches: int
    slow_bytes: int
    slow_reasons: dict[str, int]  # the batches for each
    pinned_bytes: int  # now, in the channel, which other loaders may share
    worker_wait_seconds: float  # with no workers, the time that loading took
    gpu_wait_seconds: float


class Counters:
    def __init__(self) -> None:
        self.why_stock: str | None = None  # the reason why its last iterator was not ours
        self.why_unseen: str | None = None  # why it has not asked for one
        self.worker_wait_seconds = self.gpu_wait_seconds = 0.0
        self._batches: Counter[str | None] = Counter()  # by the reason for being slow
        self._bytes: Counter[str | None] = Counter()

    def count(self, size: int, why_slow: str | None) -> None:
        self._batches[why_slow] += 1
        self._bytes[why_slow] += size

    def stats(self, pinned_bytes: int = 0) -> LoaderStats:
        return LoaderStats(
            fast_batches=self._batches[None],
            fast_bytes=self._bytes[None],
            slow_batches=self._batches.total() - self._batches[None],
            slow_bytes=self._bytes.total() - self._bytes[None],
            slow_reasons={reason: count for reason, count in self._batches.items() if reason},
            pinned_bytes=pinned_bytes,
            worker_wait_seconds=self.worker_wait_seconds,
            gpu_wait_seconds=self.gpu_wait_seconds,
        )
