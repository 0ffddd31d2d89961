"""Pools and channels end when nothing refers to them any more."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from pinpool import _native
from pinpool._errors import BusyError, CudaError, Error
from pinpool._stats import Stats

# What a graph still held when its last reference went.
_lingering: list["Resource"] = []


class Resource(_native.Handle):
    def close(self) -> None:
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or sent to another process")

    # At exit nothing is destroyed, because that could wait for a stream for ever.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _close_or_linger(self)


def _close_or_linger(resource: Resource) -> None:
    try:
        resource.close()
    except BusyError:
        _lingering.append(resource)
    except Error:
        pass  # it is gone, or a parent process's


def close_lingering() -> None:
    for _ in range(len(_lingering)):
        with suppress(IndexError):  # another thread was faster
            _close_or_linger(_lingering.pop(0))


def await_pending(read_stats: Callable[[], Stats]) -> None:
    """Waits as a destroy would, but with Ctrl-C answered."""
    with suppress(CudaError):  # after a reset there is nothing to wait for
        while (stats := read_stats()).pending_bytes and not stats.live_blocks:
            time.sleep(0.001)
