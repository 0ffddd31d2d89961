"""What a forked child needs of the tensors that it inherits."""

import gc
import os
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from weakref import WeakValueDictionary

import torch

from pinpool import _native
from pinpool.torch._compat.tensors import WeakStorage, has_tensors, tensors_with_data


@dataclass
class _Holder:
    """Our one reference to a storage, so that any other is the program's."""

    storage: torch.UntypedStorage


_watched: deque[WeakStorage] = deque()
_holders: WeakValueDictionary[int, _Holder] = WeakValueDictionary()
_inherited: dict[tuple[int, int], list[_Holder]] = {}  # by the epochs around a fork
_forking = threading.local()


@cache
def freeze_gc_in_forked_children() -> None:
    """A child must not collect inherited garbage: freeing a tensor may call CUDA, and abort."""
    os.register_at_fork(before=partial(_native.freeze_in_next_child, gc.freeze))


def keep_for_children(*tensors: torch.Tensor) -> None:
    """For PyTorch's own pinned memory, which it would reuse while a child still reads it."""
    parts = chain.from_iterable(map(tensors_with_data, tensors))
    if pinned := [WeakStorage.to(part.untyped_storage()) for part in parts if part.is_pinned()]:
        _follow_forks()
        _forget_freed(2 * len(pinned))
        _watched.extend(pinned)
        for epochs in [*_inherited]:
            if not _native.child_runs(*epochs):
                _inherited.pop(epochs, None)


def _forget_freed(count: int) -> None:
    """A live storage stays listed throughout, since any thread may fork."""
    for _ in range(min(count, len(_watched))):
        with suppress(IndexError, ValueError):  # another thread was faster
            if (oldest := _watched[0]).get() is not None:
                _watched.append(oldest)
            _watched.remove(oldest)


def _hold_if_in_use(weak: WeakStorage) -> _Holder | None:
    """One that only an earlier child can read would otherwise pass from each fork to the next."""
    if holder := _holders.get(id(weak.get())):
        is_in_use = has_tensors(holder.storage) or sys.getrefcount(holder.storage) > 2
        return holder if is_in_use else None
    storage = weak.get()
    return None if storage is None else _holders.setdefault(id(storage), _Holder(storage))


def _before_fork() -> None:
    _forking.since = _native.fork_epoch()
    _forking.held = [*filter(None, map(_hold_if_in_use, _watched.copy()))]


def _after_fork() -> None:
    if held := vars(_forking).pop("held", None):
        _inherited.setdefault((_forking.since, _native.fork_epoch()), []).extend(held)


@cache
def _follow_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
