"""What one loader has done. It holds no batch, so a report can keep it to the end."""

from collections import Counter
from dataclasses import dataclass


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
