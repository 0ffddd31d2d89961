"""The shim's calls. It listens first, and install() makes it serve PyTorch's allocations too."""

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import TypeVar

import torch

from pinpool import _pytorch
from pinpool._errors import UnsupportedError
from pinpool._pool import Option, default_pool, option_text
from pinpool.torch._allocator import build
from pinpool.torch._compat.tensors import storage_id

COSTS_OF_NONE = (
    "So pinned batches cost a copy, pinned tensors are PyTorch's own, pin_in_place pins nothing, "
    "and wait() and the reuse of a pool's buffers wait for the whole GPU"
)
_Result = TypeVar("_Result")

_lock = threading.RLock()
_library: ctypes.CDLL | None = None
_why_none: str | None = None


def _enter_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_enter_child)


def _load() -> ctypes.CDLL:
    global _library
    with _lock:
        _library = _library or build.load()
        if not _library.pinpool_torch_listen():
            raise UnsupportedError(f"PyTorch {torch.__version__} has no allocator of pinned memory")
        return _library


def why_not_listening() -> str | None:
    """Makes the shim listen, if there is one to be had. It asks only once."""
    global _why_none
    if _library and _library.pinpool_torch_is_listening():
        return None
    if not _why_none:
        try:
            _load()
        except UnsupportedError as error:
            _why_none = str(error)
            if torch.version.cuda:
                _pytorch.go_on_without_shim()
    return _why_none


def listen() -> bool:
    """Call it before pinned memory reaches PyTorch. If it is False, none may."""
    return why_not_listening() is None or not torch.version.cuda  # which makes no copies


def is_loaded() -> bool:
    return _library is not None


def has_pinned() -> bool:
    """Whether PyTorch has asked the pool for memory, which it may before it initializes CUDA."""
    return bool(_library and _library.pinpool_torch_has_pinned())


def watch_streams(size: int) -> None:
    """So that a pool does not wait for PyTorch's work when it grows by so many bytes."""
    if _library:
        _library.pinpool_torch_watch_streams(c_size_t(size))


def serve_during(pin: Callable[[], _Result]) -> tuple[_Result, bool]:
    """Also gives whether the default pool served all that PyTorch pinned in that call."""
    if not (listen() and _library):
        return pin(), False
    serve = _library.pinpool_torch_serve_this_thread
    try:
        serve(True)
        return pin(), bool(serve(False))
    finally:
        serve(False)


def make_resizable(storage: torch.UntypedStorage, *, is_pinned: bool) -> None:
    if _library:
        _library.pinpool_torch_make_resizable(c_void_p(storage_id(storage)), is_pinned)


def guard(storage: torch.UntypedStorage, keeper: torch.UntypedStorage, owner: bytearray) -> None:
    """The memory becomes keeper's. The storage stays on it, and holds owner until it lets go."""
    holder = torch.frombuffer(owner, dtype=torch.uint8).untyped_storage()
    if not _load().pinpool_torch_guard(
        *(c_void_p(storage_id(x)) for x in (storage, keeper, holder))
    ):
        raise UnsupportedError("PyTorch would not let pinpool follow the end of this storage")


def install(options: str | None = None, /, **more: Option) -> None:
    """Makes PyTorch take its pinned memory from the default pool. It does not initialize CUDA.

    It takes default_pool's options, and raises its errors. With no shim it raises UnsupportedError,
    and PyTorch is as it was. Call it before other threads use PyTorch.

    >>> pinpool.torch.install(max_pinned="16G")
    """
    text = option_text(options, more)
    build.check_pytorch()
    library = _load()
    if text is not None:
        default_pool(text)
    library.pinpool_torch_serve((text or "").encode())
