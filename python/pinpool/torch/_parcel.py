"""A batch on its way from a worker: a pickle of its structure, with its tensors set apart.

The stock queue carries the parcel, and its unpickling turns that into a Delivery.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from pinpool import _native
from pinpool.torch import _channel, _storage


class Place(NamedTuple):
    """Where a tensor lies."""

    piece: int
    offset: int  # in elements
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# A block of the channel, a small tensor's bytes, or bytes in PyTorch's own shared memory.
Piece = _channel.Token | bytes | torch.Tensor


@dataclass
class Delivery:
    batch: Any
    address: bytes  # of the channel that the worker knew
    needed_bytes: int  # of that channel
    found_no_room: bool
    blocks: list[int] = field(default_factory=list)  # their addresses
    upload: Any = None


@dataclass
class Parcel:
    structure: bytes
    pieces: list[Piece]
    address: bytes
    needed_bytes: int
    found_no_room: bool

    def __reduce__(self) -> tuple[Callable[..., Delivery], tuple[Any, ...]]:
        return _open, tuple(vars(self).values())


def _storage_of(piece: Piece, delivery: Delivery) -> torch.UntypedStorage:
    if isinstance(piece, torch.Tensor):
        return piece.untyped_storage()
    if isinstance(piece, bytes):
        storage = _storage.ordinary(len(piece))
        _native.gather(storage.data_ptr(), [_native.address_of(piece)], len(piece))
        return storage
    block = _channel.by_address[delivery.address].claim(piece)
    delivery.blocks.append(block.address)
    return _storage.in_block(block)


def tensor_at(
    storages: list[torch.UntypedStorage],
    piece: int,
    offset: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    """The structure calls this with a Place's fields, and the unpickler adds the storages."""
    return _storage.tensor_on(storages[piece], dtype, shape, strides, offset)


class _Unpickler(pickle.Unpickler):
    storages: list[torch.UntypedStorage]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(tensor_at, self.storages) if found is tensor_at else found


def _open(
    structure: bytes, pieces: list[Piece], address: bytes, needed_bytes: int, found_no_room: bool
) -> Delivery:
    delivery = Delivery(None, address, needed_bytes, found_no_room)
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.storages = [_storage_of(piece, delivery) for piece in pieces]
    delivery.batch = unpickler.load()
    return delivery
