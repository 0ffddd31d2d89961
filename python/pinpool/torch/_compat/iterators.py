"""The stock iterators, with their order, seeds and errors, opened up for another way for batches.

All that touches their private fields is here, and checks.py looks for those. On the way of a batch,
in any module, nothing may swallow a signal handler's exception: no broad except, no __del__, and no
generator left unfinished.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import torch

from pinpool.torch._compat.backends import LoaderBackend
from pinpool.torch._compat.modes import uncompiled

_LIFE_CHECK_SECONDS = 1.0

Collate = Callable[[Any], Any]

if TYPE_CHECKING:
    _Stock: Any  # each class below is mixed with a stock iterator
else:
    _Stock = object


class Receiver(Protocol):
    """pinpool's side of an iterator with workers."""

    results: Any  # the queue of results, and the event that ends the workers

    def queues(self) -> Iterator[Any]: ...
    def begin_epoch(self, loader: Any, under_way: int, *, is_first: bool) -> None: ...
    def end_epoch(self) -> None: ...
    def note_wait(self, seconds: float) -> None: ...
    def note_arrival(self, message: Any) -> None: ...
    def next_batch(self, iterator: Any, timeout: float) -> Any: ...
    def discard(self, pids: list[int]) -> None: ...


class StandIn:
    """A loader with other arguments. Only the stock iterator's own constructor ever sees it."""

    def __init__(self, loader: Any, **changed: Any) -> None:
        vars(self).update(changed, real=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _real(loader: Any) -> Any:
    return loader.real if type(loader) is StandIn else loader


class _AboveTheBase(_Stock):  # type: ignore[misc]
    """Lies between a stock iterator and its base class, in which frameworks put their hooks."""

    def __init__(self, loader: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(_real(loader), *arguments, **keywords)
        self._pin_memory = False
        self._collate_fn: Collate = self._wrap_collate(self._collate_fn)


class _SingleProcess(_Stock):  # type: ignore[misc]
    def __init__(
        self, loader: Any, wrap: Callable[[Collate], Collate], deliver: Collate, *state: Any
    ) -> None:
        self._wrap_collate, self._deliver = wrap, deliver
        super().__init__(loader, *state)

    @uncompiled
    def _next_data(self) -> Any:
        return self._deliver(super()._next_data)


def _is_awaited(iterator: Any, number: int) -> bool:
    task = iterator._task_info.get(number, ())
    return len(task) == 1 and bool(iterator._workers_status[task[0]])


def recount(iterator: Any) -> dict[str, Any]:
    """The counters that follow from its tasks. The checks compare these with PyTorch's own."""
    tasks = {
        n: task for n, task in iterator._task_info.items() if iterator._workers_status[task[0]]
    }
    counters: dict[str, Any] = {"_tasks_outstanding": sum(_is_awaited(iterator, n) for n in tasks)}
    if torch.__version__ >= "2.7" or hasattr(iterator, "_workers_num_tasks"):
        owners = [task[0] for task in tasks.values()]
        counters["_workers_num_tasks"] = [*map(owners.count, range(iterator._num_workers))]
    return counters


class _MultiProcess(_Stock):  # type: ignore[misc]
    def __init__(
        self, loader: Any, wrap: Callable[[Collate], Collate], receiver: Receiver, *state: Any
    ) -> None:
        self._shutdown = True  # until the stock iterator has something to shut down
        self._wrap_collate, self._receiver, self._trainer = wrap, receiver, os.getpid()
        super().__init__(loader, *state)

    @uncompiled
    def _reset(self, loader: Any, first_iter: bool = False, **more: Any) -> None:
        loader = _real(loader)
        self._was_interrupted = self._receiver.results.repeats_last = False
        if first_iter:
            for tasks in self._index_queues:
                tasks.start()
        under_way = (self._prefetch_factor or 0) * self._num_workers
        self._receiver.begin_epoch(loader, under_way, is_first=first_iter)
        self._has_leftovers = not first_iter
        super()._reset(loader, first_iter, **more)

    def _try_put_index(self) -> None:
        if self._has_leftovers:  # a reset has just taken in, and dropped, all that was under way
            self._has_leftovers = False
            self._receiver.discard([worker.pid for worker in self._workers])
        super()._try_put_index()

    def _try_get_data(self, timeout: float = _LIFE_CHECK_SECONDS) -> tuple[bool, Any]:
        """The stock one looks for dead workers when its wait ends, and no signal tells a thread."""
        start = time.monotonic()
        while True:
            left = start + timeout - time.monotonic()
            has_come, message = super()._try_get_data(min(left, _LIFE_CHECK_SECONDS))
            if has_come:
                self._receiver.note_arrival(message)
            if has_come and type(message[0]) is int and not _is_awaited(self, message[0]):
                start = time.monotonic()
                continue  # an earlier epoch's; or an exception made it come twice, or unasked
            if has_come or left <= _LIFE_CHECK_SECONDS:
                self._receiver.note_wait(time.monotonic() - start)
                return has_come, message

    @uncompiled
    def _next_data(self) -> Any:
        return self._receiver.next_batch(self, self._timeout)

    def next_result(self) -> Any:
        """What the stock iterator would give as its next batch."""
        if self._was_interrupted and not self._shutdown:
            self._repair()
        self._was_interrupted = True
        try:
            result = super()._next_data()
        except StopIteration:
            self._receiver.end_epoch()
            raise
        self._was_interrupted = False
        return result

    def peek_results(self, arrived: dict[int, Any]) -> list[Any]:
        """A tuple for each task in turn, with its result if that has come. arrived is by task."""
        turns = self._task_info if self._in_order else arrived
        return [(self._task_info.get(turn), arrived.get(turn)) for turn in turns]

    def _repair(self) -> None:
        """An exception may have come between any two lines of the stock iterator's bookkeeping."""
        self._receiver.results.repeats_last = True
        self._send_idx += 1  # the number may have been sent already
        for name, value in recount(self).items():
            setattr(self, name, value)
        most = (self._prefetch_factor or 0) * self._num_workers
        for _ in range(most - len(self._task_info)):
            self._try_put_index()

    @uncompiled
    def _shutdown_workers(self) -> None:
        # Late in Python's exit this module is cleared, and the workers have been ended already.
        if self._shutdown or os is None or self._trainer != os.getpid():
            return
        try:
            super()._shutdown_workers()
        finally:  # a worker's death raises at any line
            if self._shutdown and hasattr(self, "_workers"):
                self._receiver.results.set()
                for tasks in self._index_queues:
                    tasks.close()
                for worker in self._workers:
                    worker.join(_LIFE_CHECK_SECONDS)  # or it could still make a token
                self._receiver.discard([worker.pid for worker in self._workers])
                self._receiver.end_epoch()


@cache
def _mixed(ours: type, stock: type) -> type:
    """It keeps the stock class's name, which profiles show."""
    between = type(_AboveTheBase.__name__, (_AboveTheBase, *stock.__bases__), {})
    return type(stock.__name__, (ours, stock, between), {"__module__": __name__})


def without_workers(
    backend: LoaderBackend, loader: Any, wrap: Callable[[Collate], Collate], deliver: Collate
) -> Any:
    """wrap gives what runs in place of a collate_fn. deliver gets a function that loads a batch."""
    kind = _mixed(_SingleProcess, backend.iterator_class(0))
    return backend.start(partial(kind, loader, wrap, deliver), loader)


def with_workers(backend: LoaderBackend, loader: Any, worker: Any, receiver: Receiver) -> Any:
    """worker has what runs in place of the loader's collate_fn and worker_init_fn."""
    context = SimpleNamespace(
        Process=(loader.multiprocessing_context or torch.multiprocessing).Process,
        Event=lambda: receiver.results,
        Queue=receiver.queues().__next__,
    )
    shown = StandIn(loader, worker_init_fn=worker.start, multiprocessing_context=context)
    kind = _mixed(_MultiProcess, backend.iterator_class(1))
    return backend.start(partial(kind, shown, worker.wrap_collate, receiver), loader)
