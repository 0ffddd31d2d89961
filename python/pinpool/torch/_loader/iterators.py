"""pinpool's side of the iterators."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch

from pinpool import _native
from pinpool._errors import BudgetError, Error, InvalidError
from pinpool.torch._compat import checks, collate, iterators
from pinpool.torch._compat.backends import LoaderBackend
from pinpool.torch._compat.customized import why_customized
from pinpool.torch._compat.iterators import Collate
from pinpool.torch._compat.modes import uncompiled
from pinpool.torch._loader.ipc.channel import Channel
from pinpool.torch._loader.ipc.format import Ticket, ticket_in
from pinpool.torch._loader.ipc.results import Results
from pinpool.torch._loader.ipc.tasks import Tasks
from pinpool.torch._loader.receive.collate import collate_on_gpu, collate_pinned
from pinpool.torch._loader.receive.destination import Destination
from pinpool.torch._loader.receive.pacing import SMALL_BATCH_BYTES
from pinpool.torch._loader.receive.unpacking import ReceivedBatch
from pinpool.torch._loader.receive.upload import Uploader
from pinpool.torch._loader.state import LoaderState, state_of
from pinpool.torch._loader.stats import Counters, bytes_in
from pinpool.torch._loader.worker.hooks import Worker
from pinpool.torch._transfer.pinning import pin_as_stock
from pinpool.torch._warnings import warn_once_in_process

DestinationFactory = Callable[[Any], Destination]  # gives a loader's, for the epoch that begins


class _Deliverer:
    """With no workers nothing is read ahead: that would change who gets which random number."""

    def __init__(self, destination: Destination, counters: Counters) -> None:
        self._destination, self._counters = destination, counters
        self._is_new = False  # every tensor of the batch was made just now, so none is pinned
        self._last_bytes = 0
        self._has_stacked = False  # on the GPU, as it does even for a small batch of pinned samples

    def wrap_collate(self, collate_fn: Collate) -> Collate:
        if not (self._destination.pins and collate.is_stock(collate_fn)):
            return collate_fn
        return partial(self._collate, collate_fn)

    def _collate(self, stock: Collate, samples: list[Any]) -> Any:
        uploader = self._destination.uploader
        self._is_new = uploader is not None and collate.makes_only_new_tensors()
        # Looking for large stacks would slow a small batch by a twentieth.
        if 0 < self._last_bytes < SMALL_BATCH_BYTES and not self._has_stacked:
            return stock(samples)
        if not uploader:
            return collate_pinned(samples)
        self._has_stacked = False
        return collate_on_gpu(partial(self._stack, uploader), samples)

    def _stack(self, uploader: Uploader, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        self._has_stacked = True
        return uploader.stack(tensors)

    def deliver(self, load: Callable[[], Any]) -> Any:
        destination, counters = self._destination, self._counters
        counters.gpu_wait_seconds += destination.pace(self._last_bytes)
        self._is_new = False
        start = time.monotonic()
        batch = load()
        counters.worker_wait_seconds += time.monotonic() - start
        if destination.uploader:
            batch = destination.uploader.move(batch, pin_as_stock, is_new=self._is_new)
        elif destination.pins:
            batch = pin_as_stock(batch)
        size = self._last_bytes = bytes_in(batch)
        counters.count(size, None if destination.pins else "no workers, and nothing to pin")
        return batch


class _Receiver:
    def __init__(
        self,
        state: LoaderState,
        channel: Channel,
        destination: Destination,
        make: DestinationFactory,
    ) -> None:
        self.results = Results()
        # Or the garbage collector could close its descriptors before the iterator's end uses them.
        weakref.finalize(self, self.results.set).atexit = False
        self._state, self._channel = state, channel
        self._destination, self._make_destination = destination, make
        self._early: dict[Ticket, ReceivedBatch] = {}  # those that were begun before their turn
        self._due: ReceivedBatch | None = None  # an exception has ended the wait for its pinning

    def queues(self) -> Iterator[Any]:
        """The first that the stock iterator asks for is for results."""
        return chain([self.results], map(Tasks, repeat(self.results)))

    def begin_epoch(self, loader: Any, under_way: int, *, is_first: bool) -> None:
        if not is_first:
            self.end_epoch()
            self._destination = self._make_destination(loader)
        self._state.begin_epoch(under_way)

    def _drop_batches(self) -> None:
        self._destination.pin_thread.stop()
        self._early.clear()
        self._due = None

    def end_epoch(self) -> None:
        self._drop_batches()
        self._state.end_epoch()

    def note_wait(self, seconds: float) -> None:
        self._state.counters.worker_wait_seconds += seconds

    def _open(self, ticket: Ticket) -> ReceivedBatch:
        if ticket not in self._early:
            self._early[ticket] = ReceivedBatch(self._channel, ticket, self._destination)
        return self._early[ticket]

    def note_arrival(self, message: Any) -> None:
        """A worker keeps its handles until they are fetched, and may leave before their turn."""
        if (ticket := ticket_in(message)) and ticket.has_handles:
            with suppress(InvalidError):  # it has come twice
                self._open(ticket).claim()

    def discard(self, pids: list[int]) -> None:
        self._drop_batches()
        for pid in pids:
            _native.discard(self._channel, pid)

    def _take_next(self, iterator: Any) -> ReceivedBatch:
        self._state.counters.gpu_wait_seconds += self._destination.pace()
        ticket = iterator.next_result()
        received = self._open(ticket)
        del self._early[ticket]
        received.start()
        return received

    def next_batch(self, iterator: Any, timeout: float) -> Any:
        received = self._due = self._due or self._take_next(iterator)
        if received.job and not received.job.wait(timeout or None):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        self._due = None
        batch = received.finish()
        self._state.count(received.nbytes, self._why_slow(received))
        pins_aside = received.job is not None
        del received
        if self._destination.uploader or pins_aside:
            self._prefetch(iterator, None if pins_aside else 1)
        return batch

    def _why_slow(self, received: ReceivedBatch) -> str | None:
        if received.lacked_shim:
            return "there is no shim, so it costs a copy into PyTorch's pinned memory"
        if received.why_unpinned:
            self._state.warn_once(
                f"a batch is not in pinpool's pinned memory: {received.why_unpinned}. Such batches "
                "cost a copy, as the stock DataLoader's do. Keep fewer batches, or raise "
                "channel_size or max_pinned, if that is the cause",
            )
            return "the channel could not pin it"
        if received.was_moved:
            return "the budget or channel_size is too small for the prefetch"
        return received.why_slow

    def _prefetch(self, iterator: Any, most: int | None) -> None:
        """Begins the next batches if they are here, and leaves the sampler where it is."""
        results = iterator.peek_results(self.results.peek())[:most]
        for ahead, ticket in enumerate(map(ticket_in, results)):
            if not ticket:
                continue
            with suppress(Error, torch.OutOfMemoryError):  # it comes again in that batch's turn
                received = self._open(ticket)
                if ahead and received.needs_pinned_room():  # which is kept for the next batch only
                    return
                received.start()


def is_supported(backend: LoaderBackend, loader: Any) -> bool:
    """It warns only where a newer pinpool would help."""
    if why := why_customized(backend, loader):
        state_of(loader).counters.why_stock = why
    elif why := checks.why_unsupported(backend, loader):
        state_of(loader).counters.why_stock = why
        warn_once_in_process("pinpool gives way to the stock DataLoader", why)
    return not why


@uncompiled
def start(
    backend: LoaderBackend, loader: Any, make: DestinationFactory, cap: int | None = None
) -> Any:
    """Gives an iterator; or None if the stock one must serve, and the counters say why."""
    if not is_supported(backend, loader):
        return None
    destination, state = make(loader), state_of(loader)
    state.counters.why_stock = state.counters.why_unseen = None
    if loader.num_workers == 0:
        deliverer = _Deliverer(destination, state.counters)
        return iterators.without_workers(backend, loader, deliverer.wrap_collate, deliverer.deliver)
    try:
        channel = state.open_channel(cap, destination.gpu_for_channel())
    except BudgetError:
        raise
    except Error as error:
        state.counters.why_stock = "no channel"
        state.warn_once(f"pinpool's DataLoader has no channel, and works as the stock one: {error}")
        return None
    loader.check_worker_number_rationality()
    receiver = _Receiver(state, channel, destination, make)
    moves = destination.uploader is not None
    worker = Worker(loader, channel.address, receiver.results, pins=destination.pins, moves=moves)
    return iterators.with_workers(backend, loader, worker, receiver)
