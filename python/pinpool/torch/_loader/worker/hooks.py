"""What runs in a worker in place of the user's worker_init_fn and collate_fn."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pinpool import _native
from pinpool.torch._compat import collate
from pinpool.torch._loader.ipc.channel import Producer
from pinpool.torch._loader.ipc.format import MIN_BLOCK_BYTES, Ticket
from pinpool.torch._loader.ipc.results import Results
from pinpool.torch._loader.worker.packing import FindLeaves, Packing
from pinpool.torch._memory import layout, storages


class Worker:
    def __init__(
        self, loader: Any, address: bytes, results: Results, find_copied: FindLeaves | None
    ) -> None:
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._address = address
        self._results = results
        self._find_copied = find_copied
        self._producer: Producer | None = None
        self._packing: Packing | None = None
        self._thread = 0
        self._collates_into_channel = True

    def start(self, worker_id: int) -> None:
        self._results.leave_with_the_trainer()
        self._thread = threading.get_ident()
        collate.redirect_in_worker(self._allocate, self._stack)
        if self._init:
            self._init(worker_id)

    def _allocate(self, size: int) -> torch.UntypedStorage:
        if self._packing and size >= MIN_BLOCK_BYTES and threading.get_ident() == self._thread:
            return self._packing.allocate(size)
        return storages.as_if_shared(size)

    def _stack(self, samples: Sequence[Tensor]) -> Tensor | None:
        if not layout.are_large_and_alike(samples):
            return None
        first = samples[0]
        storage = self._allocate(first.nbytes * len(samples))
        _native.gather(storage.data_ptr(), [sample.data_ptr() for sample in samples], first.nbytes)
        return storages.tensor_on(storage, first.dtype, (len(samples), *first.shape))

    def _place(self, like: Tensor) -> Tensor | None:
        if not layout.is_plain(like) or like.nbytes < layout.MIN_LARGE_BYTES:
            return None
        return storages.tensor_on(self._allocate(like.nbytes), like.dtype, like.shape)

    def collate(self, samples: Any) -> Ticket:
        self._producer = self._producer or Producer(self._address)
        packing = Packing(self._producer, self._find_copied)
        try:
            packing.pickle(self._collate_into(packing, samples))
            ticket = packing.finish()
        finally:
            self._producer.give_back_dropped()
        # A collate_fn that keeps or transforms what it stacks would only take room twice.
        if 2 * packing.copied_bytes > packing.allocated_bytes:
            self._collates_into_channel = False
        return ticket

    def _collate_into(self, packing: Packing, samples: Any) -> Any:
        self._packing = packing if self._collates_into_channel else None
        try:
            if self._packing and collate.is_timms(self._collate):
                return collate.with_zeros_redirected(partial(self._collate, samples), self._place)
            return self._collate(samples)
        finally:
            self._packing = None
