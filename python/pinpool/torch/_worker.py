"""What runs in a worker in place of the user's worker_init_fn and collate_fn."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pinpool.torch import _collate, _storage
from pinpool.torch._channel import Producer
from pinpool.torch._format import MIN_BLOCK_BYTES, Ticket
from pinpool.torch._packing import FindLeaves, Packing
from pinpool.torch._results import Results


class Worker:
    def __init__(
        self, loader: Any, address: bytes, results: Results, find_parted: FindLeaves | None
    ) -> None:
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._address = address
        self._results = results
        self._find_parted = find_parted
        self._producer: Producer | None = None
        self._packing: Packing | None = None
        self._thread = 0
        self._collates_into_channel = True

    def start(self, worker_id: int) -> None:
        self._results.leave_with_the_trainer()
        self._thread = threading.get_ident()
        _collate.redirect_shared_memory(self._allocate)
        if self._init:
            self._init(worker_id)

    def _allocate(self, size: int) -> torch.UntypedStorage:
        if self._packing and size >= MIN_BLOCK_BYTES and threading.get_ident() == self._thread:
            return self._packing.allocate(size)
        return _storage.ordinary(size)

    def collate(self, samples: Any) -> Ticket:
        self._producer = self._producer or Producer(self._address)
        packing = Packing(self._producer, self._find_parted)
        try:
            packing.pickle(self._collate_into(packing, samples))
            ticket = packing.finish()
        finally:
            self._producer.sweep()
        # A collate_fn that keeps or transforms what it stacks would only take room twice.
        if 2 * packing.copied_bytes > packing.allocated_bytes:
            self._collates_into_channel = False
        return ticket

    def _collate_into(self, packing: Packing, samples: Any) -> Any:
        self._packing = packing if self._collates_into_channel else None
        try:
            if self._packing and _collate.is_timms(self._collate):
                collate = partial(self._collate, samples)
                return _collate.with_zeros_redirected(collate, self._allocate)
            return self._collate(samples)
        finally:
            self._packing = None
