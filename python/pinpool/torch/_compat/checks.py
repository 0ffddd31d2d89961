"""Whether PyTorch's private parts are as the loader expects. Any release may change them."""

import inspect
import operator
import os
import queue
import threading
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

import torch

from pinpool.torch._compat.backends import ITERATOR_HOOK, LoaderBackend

_NAMES = """
    _C.DisableTorchFunctionSubclass _tensor._rebuild_from_type_v2 _utils.ExceptionWrapper
    UntypedStorage._cdata UntypedStorage._new_shared utils.data._utils.collate.collate
    utils.data._utils.collate.collate_tensor_fn utils.data._utils.collate.default_collate_fn_map
    utils.data._utils.pin_memory.pin_memory
"""
_CUDA_NAMES = """
    _C._cuda_exchangeDevice _C._cuda_getCurrentRawStream _C._cuda_getCurrentStream
    _C._cuda_getDevice _C._cuda_hasPrimaryContext _C._cuda_maybeExchangeDevice _C._cuda_setStream
"""
_METHODS = "_next_data _reset _shutdown_workers _try_get_data _try_put_index"
_FIELDS = """
    _in_order _index_queues _num_workers _prefetch_factor _send_idx _shutdown _task_info
    _tasks_outstanding _workers _workers_status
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


def _watched(base: type, methods: list[str], called: set[str]) -> type:
    def call(iterator: Any, name: str, *arguments: Any, **keywords: Any) -> Any:
        called.add(name)
        return getattr(base, name)(iterator, *arguments, **keywords)

    def watch(name: str) -> Any:
        return property(lambda iterator: partial(call, iterator, name))

    return type(base.__name__, (base,), {name: watch(name) for name in methods})


def _rehearse(backend: LoaderBackend, *, has_workers: bool) -> None:
    """Runs a stock iterator over two samples, with no process and no shared generator."""

    def make(**arguments: Any) -> Any:
        loader = object.__new__(backend.loader)
        init = inspect.unwrap(backend.loader.__init__)  # so the report does not list it
        init(loader, "ab", None, generator=torch.Generator(), **arguments)
        return loader

    called: set[str] = set()
    if not has_workers:
        loader = make()
        single = _watched(backend.iterator_class(0), ["_next_data"], called)
        batch = next(backend.start(partial(single, loader), loader))
        _require(batch == "a" and called, "_next_data")
        return

    loader = make(num_workers=1, timeout=0.01, worker_init_fn=print)
    shown = StandIn(loader, multiprocessing_context=SimpleNamespace(
        Process=_IdleWorker,
        Event=threading.Event,
        Queue=chain([_Queue(backend.answers())], map(_Queue, repeat(()))).__next__,
    ))  # fmt: skip
    multi = _watched(backend.iterator_class(1), _METHODS.split(), called)
    iterator = backend.start(partial(multi, shown), loader)
    operator.attrgetter(*_FIELDS.split())(iterator)
    _require(iterator._task_info == {0: (0,), 1: (0,)}, "the tasks under way")
    given = iterator._workers[0].arguments
    _require(loader.collate_fn in given and print in given, "a worker's arguments")
    _require(next(iterator) == "a" and len(iterator._task_info[1]) == 2, "a batch that is early")
    _require([next(iterator), next(iterator, None)] == ["b", None], "the order of batches")
    _require(called == {*_METHODS.split()}, " ".join({*_METHODS.split()} - called))


class StandIn:
    """A loader as the stock iterator sees it."""

    def __init__(self, loader: Any, **changed: Any) -> None:
        self._shown = loader
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)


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
