"""A loader's channel, which follows the size of its batches and lasts from epoch to epoch."""

import os
import warnings
from contextlib import nullcontext
from typing import Any

import torch

from pinpool._errors import Error
from pinpool._pool import pool_for
from pinpool.torch._channel import Channel

_FIRST_SIZE = 32 << 20
_GRANULE = 2 << 20


class FallbackWarning(UserWarning):
    """A batch found no room in the channel, and took the stock loader's slower way."""


class Supply:
    def __init__(self) -> None:
        self.channel: Channel | None = None
        # Unpinning waits for the whole GPU, so that is left for the next epoch's start.
        self._outgrown: list[Channel] = []
        self._pid = os.getpid()
        self._fixed_size: int | None = None
        self._pinned = False
        self._device: torch.device | None = None
        self._refused: str | None = None  # why the channel cannot grow in this epoch
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader starts afresh."""
        return Supply, ()

    def prepare(self, fixed_size: int | None, device: torch.device | None, *, pinned: bool) -> None:
        """For each epoch."""
        if (os.getpid(), fixed_size, pinned) != (self._pid, self._fixed_size, self._pinned):
            self.channel = None
        self._pid, self._fixed_size, self._pinned = os.getpid(), fixed_size, pinned
        self._device, self._refused = device, None
        self._outgrown.clear()
        if self.channel:
            return
        if fixed_size is None:
            self._try_to_open(_FIRST_SIZE)
        else:
            self._open(fixed_size)

    def _open(self, size: int) -> None:
        # Memory is pinned under the current device's context, which must not be a new one.
        with torch.cuda.device(self._device) if self._pinned else nullcontext():
            channel = Channel(pool_for(pinned=self._pinned), size, pinned=self._pinned)
        if self.channel and self._pinned:
            self._outgrown.append(self.channel)
        self.channel = channel

    def _try_to_open(self, wanted: int) -> None:
        """Takes at most half of what the budget has left, since others need pinned memory too."""
        stats = pool_for(pinned=self._pinned).stats()
        left = stats.max_pinned_bytes - stats.pinned_bytes + stats.cached_bytes
        size = min(wanted + _GRANULE - 1, left // 2) // _GRANULE * _GRANULE
        if size < wanted:
            self._refused = "max_pinned allows no larger one"
        if size > (self.channel.size if self.channel else 0):
            try:
                self._open(size)
            except Error as error:
                self._refused = str(error)

    def make_room(self, batch_bytes: int, batches: int) -> None:
        size = self.channel.size if self.channel else 0
        if self._fixed_size is None and not self._refused and batch_bytes * batches > size:
            self._try_to_open(max(batch_bytes * (batches + 1), size * 3 // 2))

    def warn_once(self, batch_bytes: int) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        size = self.channel.size if self.channel else 0
        remedy = self._refused or "keep fewer batches, or raise channel_size"
        warnings.warn(
            f"a batch of {batch_bytes / 2**20:.1f} MiB found no room in pinpool's channel of "
            f"{size / 2**20:.0f} MiB. Such batches are copied as the stock DataLoader's are, which "
            f"is slower: {remedy}",
            FallbackWarning,
            stacklevel=5,
        )
