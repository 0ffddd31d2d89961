"""Pinning a tensor's own memory, until PyTorch frees it or moves the storage elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from pinpool import _native
from pinpool._errors import InvalidError, UnsupportedError
from pinpool._pool import Pool, pool_for
from pinpool._registration import Registration
from pinpool.torch._allocator import shim
from pinpool.torch._memory import storages
from pinpool.torch._warnings import warn_once_in_process

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)

_ends: WeakKeyDictionary[Registration, int] = WeakKeyDictionary()


class _Owner(bytearray):
    """What a pinned storage holds in place of its memory. PyTorch can hold only a buffer."""

    kept: object


def _has_pinned_ends(storage: torch.UntypedStorage) -> bool:
    offsets = 0, storage.nbytes() - 1
    return all(
        storages.tensor_on(storage, torch.uint8, (1,), (1,), at).is_pinned() for at in offsets
    )


def _pin_for(storage: torch.UntypedStorage, register: Callable[[], Registration]) -> object:
    """A storage on memory that is pinned already shares that pin. None if it is not ours."""
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if _has_pinned_ends(storage):
        for reference in _ends.keyrefs():  # unlike iterating, this is safe beside other threads
            if (other := reference()) and other.address < end and start < _ends[other]:
                return other if other.address <= start and end <= _ends[other] else register()
        if not storage.resizable():  # so it may lie on a dropped storage, whose pin is ending
            _native.close_leftovers(True)
        if _has_pinned_ends(storage):
            return None
    _ends[made := register()] = end
    return made


def pin_in_place(tensor: _Tensor, *, read_only: bool = False, pool: Pool | None = None) -> _Tensor:
    """Pins the tensor's whole storage where it is, under pool's budget, and returns the tensor.

    The pin ends when PyTorch frees or moves the storage. read_only says that nothing will write to
    it, which a mapped file may need. Raises BudgetError, or InvalidError for memory that cannot be
    pinned. With no shim, or for private memory before Linux 5.12, it warns and pins nothing.

    >>> weights = pinpool.torch.pin_in_place(torch.rand(1024, 1024))
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"pin_in_place takes a tensor, not {type(tensor).__name__}")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not tensor.is_cpu or tensor.layout is not torch.strided or is_wrapper:
        raise InvalidError("pin_in_place takes a strided tensor whose data is on the CPU")
    storage = tensor.untyped_storage()
    torch.cuda.init()  # until then PyTorch calls nothing pinned
    if not (size := storage.nbytes()):
        return tensor
    if why := shim.why_not_listening():
        warn_once_in_process("pin_in_place leaves tensors unpinned", why)
        return tensor
    pool = pool or pool_for(pinned=True)
    keeper, owner = torch.UntypedStorage(0, device="cpu"), _Owner(1)
    register = partial(Registration, pool, storage.data_ptr(), size, keeper, read_only=read_only)
    try:
        pin = _pin_for(storage, register)
    except UnsupportedError as error:
        if not str(error).startswith("before Linux"):
            raise
        warn_once_in_process("pin_in_place leaves tensors unpinned", str(error))
        return tensor
    if pin:
        owner.kept = keeper, pin
        shim.guard(storage, keeper, owner)
    return tensor
