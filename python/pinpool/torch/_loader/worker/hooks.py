"""What runs in a worker in place of the user's worker_init_fn and collate_fn."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pinpool import _native
from pinpool.torch._allocator import shim
from pinpool.torch._compat import collate, libraries
from pinpool.torch._compat.iterators import Collate
from pinpool.torch._loader.ipc.channel import Producer
from pinpool.torch._loader.ipc.format import MIN_BLOCK_BYTES, Ticket
from pinpool.torch._loader.ipc.results import Results, Unfinished
from pinpool.torch._loader.worker.packing import Packing, Versions
from pinpool.torch._memory import layout, storages


class Worker:
    """pins is true if it moves too."""

    def __init__(
        self, loader: Any, address: bytes, results: Results, *, pins: bool, moves: bool
    ) -> None:
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._address = address
        self._results = results
        self._pins, self._moves = pins, moves
        self._producer: Producer | None = None
        self._packing: Packing | None = None
        self._versions: Versions = {}
        self._thread = 0
        self._collates_into_channel = True
        self._collates_pinned = pins

    def wrap_collate(self, collate_fn: Collate) -> Collate:
        self._collate = collate_fn
        return self._collate_and_pack

    def start(self, worker_id: int) -> None:
        self._results.leave_with_the_trainer()
        self._thread = threading.get_ident()
        collate.redirect_in_worker(self._allocate, self._stack)
        if self._init:
            self._init(worker_id)
        self._collate = libraries.with_timms_zeros_placed(self._collate, self._place)

    def _take(self, size: int) -> _native.Block | None:
        if self._packing and size >= MIN_BLOCK_BYTES and threading.get_ident() == self._thread:
            return self._packing.allocate(size, may_pin=self._collates_pinned)
        return None

    def _allocate(self, size: int) -> torch.UntypedStorage:
        block = self._take(size)
        return storages.as_if_shared_in(block, size) if block else storages.as_if_shared(size)

    def _stack(self, samples: Sequence[Tensor]) -> Tensor | None:
        if not layout.are_large_and_alike(samples):
            return None
        first = samples[0]
        storage = self._allocate(first.nbytes * len(samples))
        _native.gather(storage.data_ptr(), [sample.data_ptr() for sample in samples], first.nbytes)
        return storages.tensor_on(storage, first.dtype, (len(samples), *first.shape))

    def _place(self, like: Tensor) -> Tensor | None:
        """Only with the shim can a tensor in a block be resized, as any other."""
        is_fit = layout.is_plain(like) and like.nbytes >= layout.MIN_LARGE_BYTES
        if not (is_fit and shim.is_loaded() and (block := self._take(like.nbytes))):
            return None
        storage = storages.in_block(block, like.nbytes, is_pinned=False)
        return storages.tensor_on(storage, like.dtype, like.shape)

    def _collate_and_pack(self, samples: Any) -> Unfinished:
        producer = self._producer = self._producer or Producer(self._address)
        packing = Packing(producer, self._versions)
        self._versions = packing.versions
        try:
            packing.add_batch(
                self._collate_into(packing, samples), pins=self._pins, moves=self._moves
            )
        except BaseException:
            producer.give_back_dropped()
            raise
        return Unfinished(partial(self._finish, producer, packing))

    def _finish(self, producer: Producer, packing: Packing) -> Ticket:
        try:
            ticket = packing.finish()
        finally:
            producer.give_back_dropped()
        if 2 * packing.misplaced_bytes > packing.allocated_bytes:
            self._collates_pinned = False
        elif 2 * packing.copied_bytes > packing.allocated_bytes:
            # A collate_fn that keeps or transforms what it stacks would only take room twice.
            self._collates_into_channel = False
        return ticket

    def _collate_into(self, packing: Packing, samples: Any) -> Any:
        self._packing = packing if self._collates_into_channel else None
        try:
            return self._collate(samples)
        finally:
            self._packing = None
