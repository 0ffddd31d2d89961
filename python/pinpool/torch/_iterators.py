"""The stock iterators, with their order, seeds and errors, and another way for batches."""

# mypy: allow-untyped-calls
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.utils import data
from torch.utils.data import _utils, dataloader

from pinpool._errors import Error
from pinpool._pool import pool_for
from pinpool.torch import _channel, _collate, _streams
from pinpool.torch._leaves import pin
from pinpool.torch._parcel import Delivery
from pinpool.torch._upload import Upload, side_stream
from pinpool.torch._worker import Packer

if TYPE_CHECKING:
    from pinpool.torch._loader import DataLoader

# Beside those in the workers' hands: the new one, the user's, those that the GPU lags by, a spare.
_BATCHES_WITH_CONSUMER = 3 + _streams.BATCHES_AHEAD
_NOTICE_BYTES = 128


class _StandIn:
    """The loader as the stock iterator sees it. It pins nothing, but warns if there is no GPU."""

    def __init__(self, loader: "DataLoader[Any]", collate_fn: Callable[[Any], Any]) -> None:
        self._shown = loader
        self.collate_fn = collate_fn
        self.pin_memory = loader.pin_memory and not torch.cuda.is_available()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)


def _harmless_length(sampler: Any) -> int | None:
    """A user's __len__ may draw random numbers, and the stock iterator never calls it."""
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    is_stock = type(inner) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
    return len(sampler) if is_stock else None


class SingleProcessIterator(dataloader._SingleProcessDataLoaderIter):
    """For a loader that pins. Reading ahead would change who gets which random number.

    So it never does; a copy still overlaps the GPU's earlier steps.
    """

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._device = loader._gpu()
        self._pacer = _streams.Pacer(pool_for(pinned=True)) if self._device else None
        self._is_ours = _collate.makes_new_tensors(loader.collate_fn)
        direct = loader.collate_fn is dataloader.default_collate and _collate.has_stock_stacking()
        collate = _collate.collate_pinned if direct else loader.collate_fn
        super().__init__(cast(Any, _StandIn(loader, collate)))

    def _next_data(self) -> Any:
        if not (self._device and self._pacer):
            return _utils.pin_memory.pin_memory(super()._next_data())
        self._pacer.step(self._device)
        return Upload(super()._next_data(), self._device, is_ours=self._is_ours).finish()


class _PeekableQueue:
    """Shows what has arrived, and leaves the stock iterator to take it in its own time."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.arrived: deque[Any] = deque()
        self._failure: Exception | None = None

    def take_in(self) -> None:
        try:
            while not self._failure:
                self.arrived.append(self._source.get(block=False))
        except queue.Empty:
            pass
        except Exception as error:
            self._failure = error.with_traceback(None)

    def get(self, timeout: float) -> Any:
        if self.arrived:
            return self.arrived.popleft()
        if self._failure:
            try:
                raise self._failure
            finally:
                self._failure = None
        return self._source.get(timeout=timeout)


class MultiProcessIterator(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._shutdown = True  # until the stock iterator has something to shut down
        context = loader.multiprocessing_context or torch.multiprocessing
        self._notice = context.RawArray("c", _NOTICE_BYTES)
        self._supply = loader._supply
        self._channel: _channel.Channel | None = None
        # Outgrown channels, each with the first task that cannot have been told of it.
        self._outgrown: list[tuple[_channel.Channel, int]] = []
        self._largest_batch = 0
        self._send_idx = 0
        self._task_info = {}
        self._prepare(loader)
        packer = Packer(loader.collate_fn, self._notice, shares_memory=not loader._pins())
        super().__init__(cast(Any, _StandIn(loader, packer)))

    def _prepare(self, loader: "DataLoader[Any]") -> None:
        self._device = loader._gpu()
        self._pins = loader._pins()
        self._pacer = _streams.Pacer(pool_for(pinned=True)) if self._pins else None
        self._supply.prepare(loader.channel_size, self._device, pinned=self._pins)
        self._announce_channel()

    def _announce_channel(self) -> None:
        if self._supply.channel is self._channel:
            return
        if self._channel:
            self._outgrown.append((self._channel, self._send_idx))
        self._channel = self._supply.channel
        self._notice.value = self._channel.address if self._channel else b""

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if first_iter:  # before the first task, since the sampler may fail at a later one
            self._peekable = _PeekableQueue(self._data_queue)
            self._data_queue = self._peekable  # type: ignore[assignment]
        else:
            self._prepare(loader)
        super()._reset(loader, first_iter)
        self._outgrown.clear()  # a reset takes in all that was under way

    def _try_put_index(self) -> None:
        if self._channel:
            self._channel.sweep()
        super()._try_put_index()

    def _next_data(self) -> Any:
        if self._channel:
            self._channel.sweep()
        if self._pacer:
            self._pacer.step(self._device)
        delivery: Delivery = super()._next_data()
        if not self._device and (channel := _channel.by_address.get(delivery.address)):
            channel.lend(delivery.blocks)
        self._follow_size(delivery)
        if self._device:
            batch = self._start_upload(delivery, self._device).finish()
            self._prefetch(self._device)
            return batch
        return pin(delivery.batch) if self._pins else delivery.batch

    def _follow_size(self, delivery: Delivery) -> None:
        if delivery.needed_bytes > self._largest_batch:
            self._largest_batch = delivery.needed_bytes
            self._supply.make_room(self._largest_batch, self._batches_at_once())
        self._announce_channel()
        self._outgrown = [pair for pair in self._outgrown if pair[1] > self._rcvd_idx]
        if delivery.found_no_room and delivery.address == self._notice.value:
            self._supply.warn_once(delivery.needed_bytes)

    def _batches_at_once(self) -> int:
        under_way = (self._prefetch_factor or 0) * self._num_workers
        length = _harmless_length(self._index_sampler)
        return min(under_way, length or under_way) + _BATCHES_WITH_CONSUMER

    @staticmethod
    def _start_upload(delivery: Delivery, device: torch.device) -> Upload:
        if delivery.upload is None:
            delivery.upload = Upload(delivery.batch, device, is_ours=True)
            delivery.batch = None
            if channel := _channel.by_address.get(delivery.address):
                channel.lend(delivery.blocks)
                # Those that died just now were never in the user's hands.
                channel.free_returned(delivery.blocks, _streams.packed(side_stream(device)))
        upload: Upload = delivery.upload
        return upload

    def _prefetch(self, device: torch.device) -> None:
        """Starts the next batch's copy if it is here, and leaves the sampler where it is."""
        self._peekable.take_in()
        here = dict(self._peekable.arrived)
        here.update({index: task[1] for index, task in self._task_info.items() if len(task) == 2})
        deliveries = {index: item for index, item in here.items() if isinstance(item, Delivery)}
        if deliveries:
            with suppress(Exception):  # it comes again in that batch's own turn
                self._start_upload(deliveries[min(deliveries)], device)

    def _shutdown_workers(self) -> None:
        was_running = not self._shutdown
        try:
            super()._shutdown_workers()
        finally:  # a worker's death raises at any line
            if was_running and self._shutdown and hasattr(self, "_peekable"):
                self._free_undelivered()

    def _free_undelivered(self) -> None:
        self._task_info.clear()
        self._peekable.arrived.clear()
        for worker in self._workers:
            worker.join(_utils.MP_STATUS_CHECK_INTERVAL)  # or it could still make a token
        for channel in filter(None, [self._channel, *(pair[0] for pair in self._outgrown)]):
            with suppress(Error):  # the garbage collector may have closed it first
                for worker in self._workers:
                    channel.discard(cast(int, worker.pid))
                channel.sweep()
        self._outgrown.clear()
        self._channel = None
