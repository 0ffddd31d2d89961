"""Whether a program has changed a part of the stock loader that the fast path would go around."""

import io
import sys
from collections.abc import Iterator
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import torch
from torch.utils import data

from pinpool.torch._compat.backends import LoaderBackend

_PROCESSES = context.Process, context.ForkProcess, context.SpawnProcess, context.ForkServerProcess
# These would be passed over, or see a ticket where they expect a batch.
_PARTS = """
    fetch._MapDatasetFetcher fetch._IterableDatasetFetcher worker._worker_loop
    pin_memory._pin_memory_loop pin_memory.pin_memory
"""


def is_stock_function(backend: LoaderBackend, thing: Any) -> bool:
    """A wrapper can copy a function's name and module, but not its globals."""
    function = getattr(thing, "__func__", thing)
    homes = "torch.", "torchdata.", backend.loader.__module__
    return type(function) is FunctionType and function.__globals__["__name__"].startswith(homes)


def _parts(backend: LoaderBackend, *, has_workers: bool) -> Iterator[tuple[str, Any]]:
    """One that PyTorch no longer has is None."""
    name = backend.multi_process if has_workers else backend.single_process
    yield name, getattr(sys.modules[backend.loader.__module__], name, None)
    for module, _, name in (part.partition(".") for part in _PARTS.split()):
        yield name, getattr(getattr(getattr(data, "_utils", None), module, None), name, None)
    yield "Tensor.pin_memory", vars(torch.Tensor).get("pin_memory")
    yield "reducer of tensors", ForkingPickler(io.BytesIO()).dispatch_table.get(torch.Tensor)


def _is_stock_part(backend: LoaderBackend, part: Any) -> bool:
    functions = vars(part).values() if isinstance(part, type) else [part]
    return all(is_stock_function(backend, each) for each in functions if callable(each))


def _is_known(starter: Any) -> bool:
    makers = [getattr(getattr(starter, name), "__func__", None) for name in ("Queue", "Event")]
    stock = [context.BaseContext.Queue, context.BaseContext.Event]
    return starter.Process in _PROCESSES and makers == stock


def why_customized(backend: LoaderBackend, loader: Any) -> str | None:
    """Hooks in the iterators' base class work on the fast path, and are no reason."""
    has_workers = loader.num_workers > 0
    if has_workers and not _is_known(loader.multiprocessing_context or torch.multiprocessing):
        return "its multiprocessing context has workers or queues of its own"
    for name, part in _parts(backend, has_workers=has_workers):
        if not _is_stock_part(backend, part):
            return f"other code has changed PyTorch's {name}"
    return None
