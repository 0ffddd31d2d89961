"""A pool's memory that the program may wrap in a tensor. This never imports PyTorch by itself.

The shim hears PyTorch's copies. With no shim, such memory is let go only after a wait for the GPU.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from pinpool import _native
from pinpool._errors import BudgetError, BusyError, Error, NoMemoryError, TimeoutError
from pinpool._import_hook import AfterTorch

_MAX_DROPPED_BYTES, _MAX_DROPPED_COUNT = 64 << 20, 1000
_Result = TypeVar("_Result")

has_no_shim = False
_dropped: list[_native.Block] = []  # one wait serves them all
_waiters: list[None] = []  # an entry for each allocation that may be waiting for those
_recorded: dict[_native.Block, object] = {}  # tensors, by the blocks that have their uses


class ProgramsBlock(_native.Block):
    __slots__ = ("__weakref__",)


def listen() -> None:
    """Call it before pinned memory reaches the program."""
    if sys.modules.get("torch") is None:
        _await_import()
    else:
        import torch  # noqa: F401 (first, to wait for another thread that is importing it)

        from pinpool.torch._allocator import shim

        shim.listen()


@cache
def _await_import() -> None:
    sys.meta_path.insert(0, AfterTorch(listen))


def go_on_without_shim() -> None:
    global has_no_shim
    has_no_shim = True
    ProgramsBlock.__del__ = _keep_dropped  # type: ignore[attr-defined]


def wait_for_recorded(timeout_ms: int = -1) -> None:
    for used in [*_recorded]:
        with suppress(BusyError):  # a graph's
            _native.wait_for_uses(used.address, timeout_ms)


def synchronize() -> None:
    """It stalls other threads' CUDA calls, so it first waits for the copies that it knows."""
    wait_for_recorded()
    _native.synchronize()


def wait_for_unheard_copies() -> None:
    if has_no_shim and sys.modules["torch"].cuda.is_initialized():
        synchronize()


def _keep_dropped(
    block: _native.Block, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if is_finalizing() or not block.address:
        return
    _dropped.append(block)
    is_much = len(_dropped) >= _MAX_DROPPED_COUNT or sum(map(len, _dropped)) >= _MAX_DROPPED_BYTES
    if _waiters or is_much or not sys.modules["torch"].cuda.is_initialized():
        free_dropped()


def free_dropped() -> None:
    if taken := _dropped[:]:
        wait_for_unheard_copies()
        for block in taken:
            with suppress(ValueError):  # another thread was faster
                _dropped.remove(block)


def allocate(attempt: Callable[[int], _Result], timeout_ms: int) -> _Result:
    """attempt takes a timeout. With no shim, dropped blocks may be what fills the budget."""
    if not has_no_shim:
        return attempt(timeout_ms)
    with suppress(BudgetError, NoMemoryError, TimeoutError):
        return attempt(0)
    _waiters.append(None)
    try:
        free_dropped()
        return attempt(timeout_ms)
    finally:
        _waiters.pop()


def stands_in_for_a_block(memory: Any) -> bool:
    """With no shim, the tensors that would lie in blocks are in PyTorch's pinned memory."""
    return has_no_shim and isinstance(memory, sys.modules["torch"].Tensor) and memory.is_pinned()


def keep_while_used(tensor: object, stream: int, pool: _native.Handle) -> None:
    """The tensor stays until the stream's work so far is over, and a later call sees that."""
    for earlier in [*_recorded]:
        with suppress(Error):  # it is still in use
            _native.wait_for_uses(earlier.address, 0)
            _recorded.pop(earlier, None)
    used = _native.alloc(pool, _native.Block, 1, 0, 0)
    _native.record(used.address, stream)
    _recorded[used] = tensor
