"""Putting one batch into the channel, in a worker."""

import dataclasses
import io
import pickle
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import cache
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from pinpool import _native
from pinpool._interop import packed_words
from pinpool.torch._compat.tensors import reduce_subclass, storage_id
from pinpool.torch._loader.ipc.channel import Producer, Token
from pinpool.torch._loader.ipc.format import (
    ALIGNMENT,
    HEADER,
    MIN_BLOCK_BYTES,
    Contents,
    Item,
    Ticket,
)
from pinpool.torch._memory import storages
from pinpool.torch._memory.layout import has_plain_data, is_dense, is_plain
from pinpool.torch._transfer.walk import ATOMS

FindLeaves = Callable[[Any], dict[int, Any]]

_OWN_CODE = ("to", "pin_memory", "__setstate__", "__setattr__", "__getattr__")


@cache
def _is_container(kind: Any) -> bool:
    """Whether the loader moves all that is in it, and unpickling it runs none of a user's code."""
    if kind in (dict, list, tuple, OrderedDict, defaultdict):
        return True
    is_record = dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__
    is_record = is_record or (kind.__bases__ == (tuple,) and "_fields" in vars(kind))
    return (
        is_record
        and kind.__reduce__ is object.__reduce__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and all(getattr(kind, name, None) is getattr(object, name, None) for name in _OWN_CODE)
    )


def _holds_no_tensor(thing: Any) -> bool:
    if isinstance(thing, type | FunctionType | BuiltinFunctionType | torch.dtype | torch.Size):
        return True
    numpy = sys.modules.get("numpy")
    if numpy and (type(thing) is numpy.ndarray or isinstance(thing, numpy.generic)):
        return not thing.dtype.hasobject
    return bool(numpy and isinstance(thing, numpy.dtype))


def _is_opaque(leaf: Any) -> bool:
    """Whether it may hold tensors that nothing will pin or move."""
    if type(leaf) in ATOMS or _holds_no_tensor(leaf):
        return False
    return not (hasattr(leaf, "pin_memory") or hasattr(leaf, "to"))


def _is_large_array(thing: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(
        numpy
        and type(thing) is numpy.ndarray
        and thing.nbytes >= MIN_BLOCK_BYTES
        and thing.dtype.isnative  # as pickling makes it
        and not thing.dtype.hasobject
    )


class _Pickler(ForkingPickler):
    """PyTorch's own reducers take odd tensors apart, down to their storages."""

    def __init__(self, output: io.BytesIO, packing: "Packing") -> None:
        super().__init__(output)
        self._packing = packing
        self._seen: dict[int, tuple[Any, int | None]] = {}  # kept alive, so no id is used twice
        self.is_simple = True
        self.has_repeats = False

    def persistent_id(self, thing: Any) -> int | None:
        kind: Any = type(thing)
        if kind is range:  # which the stock loader's pinning makes a list
            self.is_simple = False
        if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, thing))):
            return None
        if id(thing) in self._seen:
            self.has_repeats |= not _holds_no_tensor(thing)
            return self._seen[id(thing)][1]
        index = None
        if is_plain(thing):
            index = self._packing.add_tensor(thing)
        elif _is_large_array(thing):
            index = self._packing.add_array(thing)
        elif not (_is_container(kind) or _holds_no_tensor(thing)):
            self.is_simple = False
            if isinstance(thing, torch.UntypedStorage) and thing.device.type == "cpu":
                index = self._packing.add_storage(thing)
        self._seen[id(thing)] = thing, index
        return index

    def reducer_override(self, thing: Any) -> Any:
        kind: Any = type(thing)
        if not isinstance(thing, Tensor) or kind in self.dispatch_table:
            return NotImplemented
        if kind.__reduce_ex__ is not Tensor.__reduce_ex__ or not has_plain_data(thing):
            return NotImplemented
        return reduce_subclass(thing)


class Packing:
    """Tensors that share memory arrive so, unless pinning or moving would copy each on its own.

    find_copied gives the leaves at which that walk ends, and is None if there is no such walk.
    """

    def __init__(self, producer: Producer, find_copied: FindLeaves | None) -> None:
        self._producer = producer
        self._find_copied = find_copied
        self._copied: dict[int, Any] | None = {}  # by their ids; None stands for all
        self._unused: dict[int, int] = {}  # sizes of the blocks that collating took, by address
        self._pieces: list[tuple[int | bytes, int]] = []  # a block's address, or the data; the size
        self._storages: dict[int, int] = {}  # their pieces, by identity
        self._items: list[Item] = []
        self._structure = b""
        self._is_simple = self._has_repeats = False
        self.allocated_bytes = 0
        self.copied_bytes = 0  # in allocated blocks that had to stay behind

    def allocate(self, size: int) -> torch.UntypedStorage:
        block = self._producer.take(size)
        self._unused[block.address] = size
        self.allocated_bytes += size
        return storages.as_if_shared_in(block)

    def _copy(self, address: int, size: int) -> int:
        block = self._producer.take(size)
        _native.gather(block.address, [address], size)
        return block.address

    def _add_piece(self, address: int, size: int) -> int:
        data: int | bytes = address
        if size < MIN_BLOCK_BYTES:
            data = _native.read_bytes(address, size)
        elif size <= self._unused.get(address, 0) <= 2 * size:
            del self._unused[address]
        else:
            data = self._copy(address, size)
        self._pieces.append((data, size))
        return len(self._pieces) - 1

    def _piece_of(self, storage: torch.UntypedStorage) -> int:
        if storage_id(storage) not in self._storages:
            self._storages[storage_id(storage)] = self._add_piece(
                storage.data_ptr(), storage.nbytes()
            )
        return self._storages[storage_id(storage)]

    def _add_item(self, *item: Any) -> int:
        self._items.append(item)
        return len(self._items) - 1

    def add_storage(self, storage: torch.UntypedStorage) -> int:
        return self._add_item(self._piece_of(storage), None, None, None, None)

    def add_tensor(self, tensor: Tensor) -> int:
        """A view of a much larger storage, such as the data set's, is copied without the rest."""
        storage = tensor.untyped_storage()
        keeps_aliases = self._copied is not None and id(tensor) not in self._copied
        offset = None
        if keeps_aliases and (
            storage_id(storage) in self._storages or storage.nbytes() <= 2 * tensor.nbytes
        ):
            piece, offset = self._piece_of(storage), tensor.storage_offset()
        else:
            tensor = tensor if is_dense(tensor) else tensor.clone()
            piece = self._add_piece(tensor.data_ptr(), tensor.nbytes)
        return self._add_item(piece, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def add_array(self, array: Any) -> int:
        order = "F" if array.flags.fnc else "C"
        dense = array if array.flags.forc else array.copy()
        piece = self._add_piece(dense.ctypes.data, dense.nbytes)
        return self._add_item(piece, dense.dtype, dense.shape, None, order)

    def pickle(self, batch: Any) -> None:
        if self._find_copied:
            leaves = self._find_copied(batch)
            self._copied = leaves if any(map(_is_opaque, leaves.values())) else None
        output = io.BytesIO()
        pickler = _Pickler(output, self)
        pickler.dump(batch)
        self._structure, self._has_repeats = output.getvalue(), pickler.has_repeats
        self._is_simple = pickler.is_simple and not pickler.has_repeats

    def _publish(self, address: int, size: int) -> Token:
        """A block that the collate_fn has kept a tensor in stays the worker's, and a copy goes."""
        if not (token := self._producer.publish(address)):
            self.copied_bytes += size
            token = self._producer.publish(self._copy(address, size))
        assert token
        return token

    def finish(self) -> Ticket:
        """Call it once the batch is gone."""
        self.copied_bytes = sum(self._unused.values())
        contents = Contents([], self._items, self._is_simple, self._has_repeats)
        parts: list[tuple[int, bytes]] = []
        end = ALIGNMENT
        for data, size in self._pieces:
            if isinstance(data, bytes):
                contents.pieces.append((end, size))
                parts.append((end, data))
                end += size + -size % ALIGNMENT
            else:
                contents.pieces.append((self._publish(data, size), size))
        listed = pickle.dumps(tuple(contents))
        start = end + len(listed)
        parts += (0, HEADER.pack(end, start)), (end, listed), (start, self._structure)
        size = start + len(self._structure)
        address = self._producer.take(size).address  # dropped, so that it can be published
        copies = [
            n for at, data in parts for n in (address + at, _native.address_of(data), len(data))
        ]
        _native.copy_pieces(packed_words(copies))
        return Ticket(*self._publish(address, size))
