"""The collate_fn that workers run: the user's, with its result put into the channel."""

import io
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from pinpool import _native
from pinpool._errors import Error
from pinpool.torch import _storage
from pinpool.torch._channel import Producer
from pinpool.torch._collate import is_plain, redirect_stacking
from pinpool.torch._parcel import Parcel, Piece, Place, tensor_at

# Smaller tensors go in the pickle. They are what programs keep, and would splinter the channel.
MIN_BLOCK_BYTES = 16 << 10


class _Slot(NamedTuple):
    address: int
    size: int


def _place_of(tensor: torch.Tensor, piece: int, offset: int) -> Place:
    return Place(piece, offset, tensor.dtype, tuple(tensor.shape), tensor.stride())


class _Packing:
    """One batch."""

    def __init__(self, producer: Producer | None, *, shares_memory: bool) -> None:
        self._producer = producer
        self._shares_memory = shares_memory
        self._thread = threading.get_ident()
        self._slots: list[_Slot] = []  # that collate has filled
        self._pieces: list[_Slot | bytes] = []
        self._copied_storages: dict[int, int] = {}  # their pieces, by identity
        self.needed_bytes = 0
        self.found_no_room = False

    def _take(self, size: int) -> _native.Block | None:
        return self._producer.take(size) if self._producer else None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_BLOCK_BYTES or threading.get_ident() != self._thread:
            return _storage.tensor_on(_storage.ordinary(size), dtype, shape)
        if (block := self._take(size)) is None:
            return None
        self._slots.append(_Slot(block.address, size))
        return _storage.tensor_on(_storage.in_block(block), dtype, shape)

    def _add(self, piece: _Slot | bytes) -> int:
        self._pieces.append(piece)
        self.needed_bytes += piece.size if isinstance(piece, _Slot) else 0
        return len(self._pieces) - 1

    def _place_in_slot(self, tensor: torch.Tensor) -> Place | None:
        address = tensor.data_ptr()
        slot = next((s for s in self._slots if s.address <= address < s.address + s.size), None)
        if slot is None or tensor.nbytes < MIN_BLOCK_BYTES:
            return None
        offset, misalignment = divmod(address - slot.address, tensor.itemsize)
        if misalignment or (slot in self._pieces and not self._shares_memory):
            return None
        piece = self._pieces.index(slot) if slot in self._pieces else self._add(slot)
        return _place_of(tensor, piece, offset)

    def _copy(self, address: int, size: int) -> _Slot | None:
        if (block := self._take(size)) is None:
            self.found_no_room = True
            return None
        _native.gather(block.address, [address], size)
        return _Slot(block.address, size)

    def _add_copy(self, address: int, size: int) -> int | None:
        if size < MIN_BLOCK_BYTES:
            return self._add(_native.read_bytes(address, size))
        if slot := self._copy(address, size):
            return self._add(slot)
        self.needed_bytes += size
        return None

    def _place_copy(self, tensor: torch.Tensor) -> Place | None:
        """A view of a much larger storage, such as the data set's, is copied without the rest."""
        storage = tensor.untyped_storage()
        address, offset = storage.data_ptr(), int(tensor.storage_offset())
        # Not its address, which pickling a tensor subclass on it would give up for reuse.
        if storage._cdata in self._copied_storages:
            piece: int | None = self._copied_storages[storage._cdata]
        elif storage.nbytes() <= 2 * tensor.nbytes:
            piece = self._add_copy(address, storage.nbytes())
            if piece is not None and self._shares_memory:
                self._copied_storages[storage._cdata] = piece
        else:
            tensor, offset = tensor if tensor.is_contiguous() else tensor.clone(), 0
            piece = self._add_copy(tensor.data_ptr(), tensor.nbytes)
        return None if piece is None else _place_of(tensor, piece, offset)

    def place(self, thing: Any) -> Place | None:
        """None leaves the thing to PyTorch's own pickling. The pickler keeps each thing alive."""
        return (self._place_in_slot(thing) or self._place_copy(thing)) if is_plain(thing) else None

    def _hand_over(self, slot: _Slot) -> Piece:
        """What the collate_fn has kept a tensor in stays the worker's, and a copy is sent."""
        assert self._producer
        if token := self._producer.publish(slot.address):
            return token
        if (copy := self._copy(*slot)) and (token := self._producer.publish(copy.address)):
            return token
        ordinary = torch.empty(slot.size, dtype=torch.uint8, device="cpu")
        _native.gather(ordinary.data_ptr(), [slot.address], slot.size)
        return ordinary

    def finish(self) -> list[Piece]:
        return [self._hand_over(p) if isinstance(p, _Slot) else p for p in self._pieces]


class _Pickler(ForkingPickler):
    packing: _Packing

    def reducer_override(self, thing: Any) -> Any:
        place = self.packing.place(thing)
        return (tensor_at, tuple(place)) if place else NotImplemented


class Packer:
    """notice is shared memory that holds the current channel's address.

    Tensors that share memory arrive so only if shares_memory, as the stock loader's pinning parts
    them too.
    """

    def __init__(self, collate: Callable[[Any], Any], notice: Any, *, shares_memory: bool) -> None:
        self._collate = collate
        self._notice = notice
        self._shares_memory = shares_memory
        self._address: bytes | None = None
        self._producer: Producer | None = None
        self._packing: _Packing | None = None

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        packing = self._packing
        return packing.allocate(shape, dtype) if packing else None

    def _connect(self) -> bytes:
        if self._address is None:
            redirect_stacking(self._allocate)
        address: bytes = self._notice.value
        if address != self._address or not self._producer:
            self._address, self._producer = address, None
            with suppress(Error):  # there is no channel, or the notice was being rewritten
                self._producer = Producer(address)
        return address

    def __call__(self, samples: Any) -> Parcel:
        address = self._connect()
        packing = _Packing(self._producer, shares_memory=self._shares_memory)
        try:
            structure = self._collate_and_pickle(samples, packing)
            pieces = packing.finish()
        finally:
            if self._producer:
                self._producer.sweep()
        return Parcel(structure, pieces, address, packing.needed_bytes, packing.found_no_room)

    def _collate_and_pickle(self, samples: Any, packing: _Packing) -> bytes:
        """On its own, so that the batch is gone when it returns."""
        self._packing = packing
        try:
            batch = self._collate(samples)
        finally:
            self._packing = None
        output = io.BytesIO()
        pickler = _Pickler(output)
        pickler.packing = packing
        pickler.dump(batch)
        return output.getvalue()
