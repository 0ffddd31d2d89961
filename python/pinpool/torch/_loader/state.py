"""What pinpool keeps for one loader: its channel, how much of that it needs, and its counters."""

import itertools
import operator
import os
import resource
import statistics
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pinpool import _native
from pinpool._errors import Error, UnsupportedError
from pinpool.torch._loader.ipc.channel import Channel, channel_for
from pinpool.torch._loader.receive import pacing
from pinpool.torch._loader.stats import Counters, LoaderStats
from pinpool.torch._warnings import warn

# Beside those in the workers' hands: the new one, the user's, and those that the GPU lags by.
_BATCHES_WITH_TRAINER = 2 + pacing.BATCHES_AHEAD
_SLACK_BYTES = 16 << 20


class LoaderState:
    """The loader and its iterators share it."""

    def __init__(self) -> None:
        self.channel: Channel | None = None
        self.is_running = False
        self.counters = Counters()
        self._cap: int | None = None
        self._under_way = 0
        self._sizes: deque[int] = deque(maxlen=1024)  # of the epoch's last batches
        self._needed_bytes: int | None = None
        self._has_warned = False

    def open_channel(self, cap: int | None, gpu: int | None) -> Channel:
        """The channel lasts from epoch to epoch."""
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if 0 <= limit < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UnsupportedError("its memory would count as one file for ulimit -f")
        channel, wanted = self.channel, (os.getpid(), gpu is not None, cap)
        if channel and (channel.pid, channel.pins, self._cap) == wanted:
            return channel
        if channel:
            channel.users.discard(self)
        self.channel = channel = channel_for(cap, gpu)
        self._cap = cap
        channel.users.add(self)
        weakref.finalize(self, _shrink, weakref.ref(channel)).atexit = False
        return channel

    def begin_epoch(self, under_way: int) -> None:
        self.is_running, self._under_way = True, under_way + _BATCHES_WITH_TRAINER
        self._sizes.clear()
        if self.channel:
            _native.trim_at_each_free(self.channel, None)

    def end_epoch(self) -> None:
        was_running, self.is_running = self.is_running, False
        if was_running and (channel := self.channel):
            start, before = time.monotonic(), self._pinned_bytes()
            channel.shrink()
            if self._pinned_bytes() < before:
                self.counters.gpu_wait_seconds += time.monotonic() - start

    def _pinned_bytes(self) -> int:
        with suppress(Error):  # it is a parent's, or CUDA has failed
            return self.channel.stats().pinned_bytes if self.channel else 0
        return 0

    def needed_bytes(self) -> int:
        """What the next epoch will probably need. A rare giant can be pinned again."""
        if self._needed_bytes is None:
            sizes = list(self._sizes) or [0]
            usual = 4 * statistics.median_high(sizes)
            sums = [0] * self._under_way + [*itertools.accumulate(min(s, usual) for s in sizes)]
            span = max(map(operator.sub, sums[self._under_way :], sums))
            self._needed_bytes = span * 3 // 2 + _SLACK_BYTES
        return self._needed_bytes

    def count(self, size: int, why_slow: str | None) -> None:
        self._sizes.append(size)
        self._needed_bytes = None
        self.counters.count(size, why_slow)

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def stats(self) -> LoaderStats:
        return self.counters.stats(self._pinned_bytes())


def _shrink(reference: "weakref.ref[Channel]") -> None:
    if channel := reference():
        channel.shrink()


# By the process's id and the loader's, so that a stock loader stays as it is.
_states: dict[tuple[int, int], tuple[LoaderState, "weakref.ref[Any]"]] = {}
on_new_loader: list[Callable[[Any, Counters], None]] = []


def state_of(loader: Any) -> LoaderState:
    """The entry goes with the loader, in a call that runs no signal handler."""
    key = os.getpid(), id(loader)
    new = LoaderState(), weakref.ref(loader, partial(_states.pop, key))
    if (entry := _states.setdefault(key, new)) is new:
        for call in on_new_loader:
            call(loader, entry[0].counters)
    return entry[0]
