"""Pinning a tensor's own memory, which PyTorch must then neither free nor replace."""

import _thread
import copyreg
import math
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch

from pinpool import _native
from pinpool._errors import BudgetError, Error, InvalidError, UnsupportedError
from pinpool._pool import Pool, pool_for
from pinpool._registration import Registration
from pinpool.torch import _install, _pinned, _storage, _streams

_OLDEST = (2, 11)  # before that, a storage's object can die too late to keep its memory
_PATIENCE_SECONDS = 0.02

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)
_Plain = torch.UntypedStorage


class _Pin(Registration):
    def __init__(self, storage: torch.UntypedStorage) -> None:
        super().__init__(storage.data_ptr())
        self._hears_of_copies = _install.is_installed()
        self.has_recorded = False

    def _close(self, patience: float) -> None:
        """Without install(), any stream may be copying the memory, or be capturing a copy."""
        if self._is_open() and not (self._hears_of_copies or self.has_recorded):
            _native.record_on_all(self.address, _streams.possible_readers())
            self.has_recorded = True
        super()._close(patience)


class _AsPlain(type(_Plain)):  # type: ignore[misc]
    """PyTorch finds a storage's class in sets and dicts, as when it saves or shares one."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Plain

    def __hash__(cls) -> int:
        return hash(_Plain)


copyreg.pickle(_AsPlain, lambda _: (operator.getitem, ((_Plain,), 0)))


class UntypedStorage(_Plain, metaclass=_AsPlain):
    """A pinned storage's class. Its name is the plain one's, which torch.save looks up."""

    __slots__ = ()

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """PyTorch makes a storage's clone of its class."""
        return _Plain(*arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        part: Any = _Plain.__getitem__(self, index)
        if isinstance(part, _Plain):
            part.__class__ = _Plain
        return part

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if "_pinpool_pin" not in vars(self):
            return
        _dead[id(self)] = self  # which keeps the memory
        if not is_finalizing():
            try:
                _release(id(self), _PATIENCE_SECONDS)
            finally:
                if _dead and _reaper.acquire(blocking=False):
                    _thread.start_new_thread(_reap, ())  # threading's locks may be held here

    def _share_fd_cpu_(self, *arguments: Any) -> Any:
        if not _has_descriptor(self):
            _unpin(self)
        return _Plain._share_fd_cpu_(self, *arguments)

    def _share_filename_cpu_(self, *arguments: Any) -> Any:
        if _has_descriptor(self) or not self.is_shared():
            _unpin(self)
        return _Plain._share_filename_cpu_(self, *arguments)


def _has_descriptor(storage: Any) -> bool:
    """Of PyTorch's two ways to share memory, each moves a storage that is not shared its way."""
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return False
    return True


def _unpin(storage: Any) -> None:
    with _releasing:
        if pin := vars(storage).get("_pinpool_pin"):
            try:
                pin.close()
            finally:
                pin.has_recorded = False  # after a failure, more copies may come
            _pinned_storages.pop(id(storage), None)
            storage.__class__ = _Plain
            del storage._pinpool_pin


_pinned_storages: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()
_dead: dict[int, UntypedStorage] = {}  # that a stream or a graph still uses
_reaper = threading.Lock()  # held while that thread runs
_releasing = threading.RLock()


def _enter_child() -> None:
    global _releasing
    _releasing = threading.RLock()


os.register_at_fork(after_in_child=_enter_child)


def _release(key: int, patience: float) -> None:
    if (storage := _dead.get(key)) is not None:
        with suppress(Error):  # it is in use; or CUDA has failed, and the memory stays for good
            vars(storage)["_pinpool_pin"]._close(patience)
            _dead.pop(key, None)


def _release_all(patience: float) -> None:
    with _releasing:
        for key in list(_dead):
            _release(key, patience)


def _reap() -> None:
    while True:
        while _dead:
            time.sleep(_PATIENCE_SECONDS)
            _release_all(0)
        _reaper.release()
        if not (_dead and _reaper.acquire(blocking=False)):
            return


def _has_pinned_ends(storage: Any) -> bool:
    ends = storage, storage[storage.nbytes() - 1 :]
    return all(_storage.tensor_on(end, torch.uint8, (1,)).is_pinned() for end in ends)


def _is_pinned_by_another(storage: Any) -> bool:
    """If that is a storage on the same memory, it then lives as long as this one."""
    if not _has_pinned_ends(storage):
        return False
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    for other in [*_pinned_storages.values(), *_dead.values()]:
        others_start, others_end = other.data_ptr(), other.data_ptr() + other.nbytes()
        if others_start < end and start < others_end:
            covers = others_start <= start and end <= others_end and id(other) not in _dead
            storage._pinpool_pinned_by = other if covers else None
            return covers
    return True


def _open(storage: Any, pool: Pool, *, read_only: bool) -> None:
    """Dead storages may be in the way, or hold the budget."""
    try:
        storage._pinpool_pin._open(pool, storage.nbytes(), None, read_only=read_only)
    except (BudgetError, InvalidError):
        _release_all(math.inf)
        storage._pinpool_pin._open(pool, storage.nbytes(), None, read_only=read_only)


def pin_in_place(tensor: _Tensor, *, read_only: bool = False, pool: Pool | None = None) -> _Tensor:
    """Pins the tensor's whole storage where it is, until that dies. Gives the same tensor.

    The storage can no longer be resized: after resize_ has raised, PyTorch may leave the tensor
    with the larger shape, so drop it. share_memory_ unpins the storage if it has to move it.
    read_only: nothing will write to it. A mapped file may need that.
    """
    if _install.pytorchs_version() < _OLDEST:
        raise UnsupportedError("pin_in_place needs PyTorch 2.11 or later; use Pool.register")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"pin_in_place takes a tensor, not {type(tensor).__name__}")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not tensor.is_cpu or tensor.layout is not torch.strided or is_wrapper:
        raise InvalidError("pin_in_place takes a strided tensor whose data is on the CPU")
    storage: Any = tensor.untyped_storage()
    torch.cuda.init()  # until then PyTorch calls nothing pinned
    if not storage.nbytes() or type(storage) is UntypedStorage or _is_pinned_by_another(storage):
        return tensor
    try:  # the guard comes before the pin, so that no exception can come between them
        storage._pinpool_pin = _Pin(storage)
        storage.__class__ = UntypedStorage
        _open(storage, pool or pool_for(pinned=True), read_only=read_only)
        _storage.tensor_on(storage, torch.uint8, (0,)).numpy()  # the one call that forbids resizing
    except BaseException:
        _unpin(storage)
        raise
    _pinned_storages[id(storage)] = storage
    _pinned.warn_of_children()
    return tensor
