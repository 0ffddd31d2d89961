"""Whether PyTorch's private parts are as the loader expects. Any release may change them."""

import importlib.util
import inspect
import operator
import os
import queue
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

import torch

from pinpool.torch._compat.backends import ITERATOR_HOOK, LoaderBackend
from pinpool.torch._compat.iterators import StandIn, recount

_NAMES = """
    _C.DisableTorchFunctionSubclass _C._len_torch_dispatch_stack _C._len_torch_function_stack
    _tensor._rebuild_from_type_v2 _utils.ExceptionWrapper UntypedStorage._cdata
    UntypedStorage._get_shared_fd UntypedStorage._new_shared utils.data._utils.collate.collate
    utils.data._utils.collate.collate_tensor_fn utils.data._utils.collate.default_collate_fn_map
    utils.data._utils.pin_memory.pin_memory
"""
_CUDA_NAMES = """
    _C._cuda_exchangeDevice _C._cuda_getCurrentRawStream _C._cuda_getCurrentStream
    _C._cuda_getDevice _C._cuda_hasPrimaryContext _C._cuda_maybeExchangeDevice _C._cuda_setStream
"""
_METHODS = "_next_data _reset _shutdown_workers _try_get_data _try_put_index"
_FIELDS = """
    _collate_fn _in_order _index_queues _num_workers _pin_memory _prefetch_factor _shutdown
    _timeout _workers _workers_status
"""
_ARGUMENTS = """
    dataset batch_size shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last
    timeout worker_init_fn multiprocessing_context generator prefetch_factor persistent_workers
    pin_memory_device in_order snapshot_every_n_steps
"""


def _require(condition: object, what: str) -> None:
    if not condition:
        raise LookupError(what)


class _Queue(queue.SimpleQueue[Any]):
    def __init__(self, messages: Sequence[Any] = ()) -> None:
        for message in messages:
            self.put(message)

    def close(self) -> None:
        """Nothing is open."""

    cancel_join_thread = close


class _IdleWorker:
    def __init__(self, **arguments: Any) -> None:
        self.arguments, self.pid = arguments["args"], os.getpid()

    def start(self, timeout: float = 0) -> None:
        """Its answers are in the queue already."""

    join = is_alive = start


def _private_copy(name: str) -> Any:
    """Of a module, as it was before any library put hooks in its classes."""
    spec: Any = sys.modules[name].__spec__
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _watched(stock: type, unhooked: Any, methods: list[str], called: set[str]) -> type:
    def call(iterator: Any, name: str, *arguments: Any, **keywords: Any) -> Any:
        called.add(name)
        return getattr(stock, name)(iterator, *arguments, **keywords)

    def watch(name: str) -> Any:
        return property(lambda iterator: partial(call, iterator, name))

    base = stock.__mro__[-2]
    functions = inspect.getmembers(getattr(unhooked, base.__name__), inspect.isfunction)
    bases = stock, type(base.__name__, (base,), dict(functions))
    return type(stock.__name__, bases, {name: watch(name) for name in methods})


def _require_counters(iterator: Any) -> None:
    for name, value in {**recount(iterator), "_send_idx": 2}.items():
        _require(getattr(iterator, name, None) == value, name)


def _rehearse(backend: LoaderBackend, *, has_workers: bool) -> None:
    """Runs a stock iterator over two samples, with no process, hook or shared generator."""
    stock = backend.iterator_class(has_workers)
    unhooked = _private_copy(stock.__mro__[-2].__module__)
    arguments = {"num_workers": 1, "timeout": 0.01, "worker_init_fn": print} if has_workers else {}
    loader = unhooked.DataLoader("ab", None, generator=torch.Generator(), **arguments)
    loader.snapshot_every_n_steps, loader.next_iter_state = 1, None  # as torchdata's has
    called: set[str] = set()
    if not has_workers:
        single = _watched(stock, unhooked, ["_next_data"], called)
        iterator = backend.start(partial(single, loader), loader)
        operator.attrgetter("_collate_fn", "_pin_memory")(iterator)
        _require(next(iterator) == "a" and called, "_next_data")
        return

    shown = StandIn(loader, multiprocessing_context=SimpleNamespace(
        Process=_IdleWorker,
        Event=threading.Event,
        Queue=chain([_Queue(backend.answers())], map(_Queue, repeat(()))).__next__,
    ))  # fmt: skip
    multi = _watched(stock, unhooked, _METHODS.split(), called)
    iterator = backend.start(partial(multi, shown), loader)
    operator.attrgetter(*_FIELDS.split())(iterator)
    _require(iterator._task_info == {0: (0,), 1: (0,)}, "the tasks under way")
    _require_counters(iterator)
    given = iterator._workers[0].arguments
    _require(loader.collate_fn in given and print in given, "a worker's arguments")
    _require(next(iterator) == "a" and len(iterator._task_info[1]) == 2, "a batch that is early")
    _require_counters(iterator)
    _require([next(iterator), next(iterator, None)] == ["b", None], "the order of batches")
    _require(called == {*_METHODS.split()}, " ".join({*_METHODS.split()} - called))


@cache
def _what_has_changed(backend: LoaderBackend, *, has_workers: bool) -> str | None:
    try:
        names = _NAMES + (_CUDA_NAMES if torch.version.cuda else "")
        operator.attrgetter(*names.split())(torch)
        _require(ITERATOR_HOOK in vars(backend.loader), ITERATOR_HOOK)
        with torch.device("cpu"):
            _rehearse(backend, has_workers=has_workers)
    except Exception as error:  # unknown code can fail in any way
        return f"the private parts of {backend.name} have changed ({error})"
    return None


@cache
def _new_arguments(backend: LoaderBackend) -> dict[str, Any]:
    _, *parameters = inspect.signature(backend.loader.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.name not in _ARGUMENTS.split()}


def why_unsupported(backend: LoaderBackend, loader: Any) -> str | None:
    """None if the fast path can serve this loader."""
    if torch.cuda.is_available() and int((torch.version.cuda or "0").split(".")[0]) < 12:
        return f"PyTorch {torch.__version__} is not built for CUDA 12 or later"
    for name, default in _new_arguments(backend).items():
        if default is not inspect.Parameter.empty and getattr(loader, name, default) != default:
            return f"pinpool does not know the argument {name}"
    return _what_has_changed(backend, has_workers=loader.num_workers > 0)
