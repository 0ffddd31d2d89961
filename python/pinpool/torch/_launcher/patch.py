"""Putting the stock loaders on the fast path."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from pinpool._errors import UnsupportedError
from pinpool.torch._allocator.shim import install
from pinpool.torch._compat import backends
from pinpool.torch._compat.backends import ITERATOR_HOOK, LoaderBackend
from pinpool.torch._compat.customized import is_stock_function
from pinpool.torch._compat.modes import uncompiled
from pinpool.torch._launcher import report
from pinpool.torch._loader import iterators
from pinpool.torch._loader.dataloader import DataLoader
from pinpool.torch._loader.receive.destination import Destination
from pinpool.torch._loader.state import state_of
from pinpool.torch._warnings import warn_once_in_process

_ABSENT = object()
_OWN_ITERATOR = "it has an iterator of its own"

_lock = threading.RLock()
_patches: set["Patch"] = set()  # that are not undone
_replaced: list[tuple[type, str, Any, Any]] = []  # an attribute, its old value, and ours
_why_not_installed: str | None = None


class Patch:
    """What patch_dataloader gives. As a context manager, it ends with the block."""

    def __init__(self, *, sees_creation: bool = False) -> None:
        """sees_creation: the report also lists the loaders that never ask us for an iterator."""
        global _why_not_installed
        with _lock:
            if not _patches:
                try:
                    install()
                    _why_not_installed = None
                except UnsupportedError as error:
                    _why_not_installed = str(error)
                _cover_all(sees_creation=sees_creation)
            _patches.add(self)

    def undo(self) -> None:
        """Once every patch is undone, new iterators are the stock ones. install() stays."""
        with _lock:
            _patches.discard(self)
            while _replaced and not _patches:
                kind, name, old, ours = _replaced.pop()
                if vars(kind).get(name) is ours:  # or another library has wrapped ours
                    delattr(kind, name) if old is _ABSENT else setattr(kind, name, old)

    def report(self) -> str:
        """Returns text that says what each loader of this process did, or why it was left alone."""
        return report.text()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_dataloader() -> Patch:
    """Puts every DataLoader that pins or has workers on the fast path, from its next iterator on.

    That includes subclasses and torchdata's. It calls install(), does not initialize CUDA, and
    returns the Patch that undoes it. With no shim those that pin warn, and stay as they are.

    >>> with pinpool.torch.patch_dataloader() as patch: trainer.train()
    """
    return Patch()


def _replace(kind: type, name: str, ours: Any) -> None:
    _replaced.append((kind, name, vars(kind).get(name, _ABSENT), ours))
    setattr(kind, name, ours)


def _cover_all(*, sees_creation: bool) -> None:
    """torchdata may be imported later, or be half imported now."""
    base: Any = data.DataLoader

    def cover_if_torchdatas(kind: type) -> None:
        if backends.is_torchdatas(kind):
            _cover(backends.torchdatas(kind), sees_creation=sees_creation)

    def init_subclass(kind: Any, /, **keywords: Any) -> None:
        super(base, kind).__init_subclass__(**keywords)
        with _lock:
            if _patches:
                cover_if_torchdatas(kind)

    _cover(backends.PYTORCHS, sees_creation=sees_creation)
    for kind in base.__subclasses__():
        cover_if_torchdatas(kind)
    _replace(base, "__init_subclass__", classmethod(init_subclass))


def _cover(backend: LoaderBackend, *, sees_creation: bool) -> None:
    if sees_creation:
        _replace(backend.loader, "__init__", _noting_creation(backend))
    if not (stock := vars(backend.loader).get(ITERATOR_HOOK)):
        warn_once_in_process(
            "pinpool gives way to the stock DataLoader", f"{backend.name} has changed"
        )
        return

    @functools.wraps(stock)
    def get_iterator(loader: Any) -> Any:
        is_wanted = _patches and not isinstance(loader, DataLoader)
        fast = _fast_iterator(backend, stock, loader) if is_wanted else None
        return stock(loader) if fast is None else fast

    _replace(backend.loader, ITERATOR_HOOK, get_iterator)


def _overrides(backend: LoaderBackend, loader: Any, name: str) -> bool:
    return getattr(type(loader), name, None) is not getattr(backend.loader, name, None)


def _noting_creation(backend: LoaderBackend) -> Callable[..., None]:
    stock = backend.loader.__init__

    @functools.wraps(stock)
    def init(loader: Any, *arguments: Any, **keywords: Any) -> None:
        stock(loader, *arguments, **keywords)
        why = "it was never iterated; a framework may have made a copy"
        if not isinstance(loader, DataLoader) and (
            _overrides(backend, loader, ITERATOR_HOOK) or _overrides(backend, loader, "__iter__")
        ):
            why = f"{_OWN_ITERATOR}, or was never iterated"
        state_of(loader).counters.why_unseen = why

    return init


def _why_left_alone(backend: LoaderBackend, hook: Any, loader: Any) -> str | None:
    if _overrides(backend, loader, ITERATOR_HOOK) or not is_stock_function(backend, hook):
        return _OWN_ITERATOR
    if data.get_worker_info():
        return "it runs in another loader's worker"
    if not loader.pin_memory:  # asking for a GPU would keep forked workers from using one
        return None if loader.num_workers else "no workers, and nothing to pin"
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA GPU"
    if _why_not_installed:
        # Each batch would cost a copy in next(), which the stock loader makes on another thread.
        warn_once_in_process("pinpool leaves the DataLoaders as they are", _why_not_installed)
        return _why_not_installed.splitlines()[0]
    return None


@uncompiled
def _fast_iterator(backend: LoaderBackend, hook: Any, loader: Any) -> Any:
    if why := _why_left_alone(backend, hook, loader):
        state_of(loader).counters.why_stock = why
        return None
    pins = bool(loader.pin_memory)
    return iterators.start(backend, loader, lambda _: Destination(None, pins=pins))
