"""Putting one batch into the channel, in a worker."""

import math
import pickle
from typing import Any

import torch
from torch import Tensor

from pinpool import _native
from pinpool._interop import packed_words
from pinpool.torch._compat.tensors import has_tensors, storage_id, version_of
from pinpool.torch._loader.ipc import handles
from pinpool.torch._loader.ipc.channel import Producer, Token
from pinpool.torch._loader.ipc.format import (
    ALIGNMENT,
    HEADER,
    MIN_BLOCK_BYTES,
    Contents,
    Item,
    Ticket,
)
from pinpool.torch._loader.worker.pickling import Pickled
from pinpool.torch._loader.worker.survey import Survey
from pinpool.torch._loader.worker.views import Views, are_disjoint, stretches
from pinpool.torch._memory import layout, storages

_CHEAP_BYTES = 1 << 20  # copying these costs less than the stock loader's descriptor

Versions = dict[int, int | None]  # by the storages' ids


def _is_worth_copying(size: int, shown_bytes: int) -> bool:
    return size <= _CHEAP_BYTES + 2 * shown_bytes


def _is_foreign(storage: torch.UntypedStorage) -> bool:
    """Whether it may lie on an array or a file, which the batch's end may change or close."""
    return not (storage.resizable() or storages.is_tied(storage))


class Packing:
    def __init__(self, producer: Producer, last: Versions) -> None:
        """last is the previous batch's versions."""
        self.versions: Versions = {}  # of the storages that are not direct
        self._producer, self._last = producer, last
        self._unused: dict[int, tuple[int, bool]] = {}  # by address: size, and may it be pinned
        self._pieces: list[tuple[int | bytes | None, int, bool]] = []  # a block's address, or data
        self._handles: dict[int, Any] = {}
        self._items: dict[int, Item] = {}
        self._storages: dict[int, tuple[torch.UntypedStorage, list[int]]] = {}  # with their items
        self._structure = b""
        self._is_simple = True
        self._why_slow: str | None = None
        self.allocated_bytes = 0
        self.copied_bytes = 0  # in allocated blocks that had to stay behind
        self.misplaced_bytes = 0  # of those, the ones that were pinned and must not be

    def allocate(self, size: int, *, may_pin: bool) -> _native.Block:
        """For collating into. If the batch's data lies there, it needs no copy."""
        for address in self._producer.give_back_dropped():  # the collate_fn's temporaries
            self.copied_bytes += self._unused.pop(address, (0, False))[0]
        block = self._producer.take(size, may_pin=may_pin)
        self._unused[block.address] = size, may_pin
        self.allocated_bytes += size
        return block

    def _copy(self, address: int, size: int, *, may_pin: bool) -> int:
        block = self._producer.take(size, may_pin=may_pin)
        _native.gather(block.address, [address], size)
        return block.address

    def _add_piece(self, address: int, size: int, *, may_pin: bool) -> int:
        data: int | bytes = address
        room, may_be_pinned = self._unused.get(address, (0, False))
        if size < MIN_BLOCK_BYTES:
            data = _native.read_bytes(address, size)
        elif size <= room <= 2 * size and may_be_pinned == may_pin:
            del self._unused[address]
        else:
            self.misplaced_bytes += room if may_be_pinned and not may_pin else 0
            data = self._copy(address, size, may_pin=may_pin)
        self._pieces.append((data, size, may_pin))
        return len(self._pieces) - 1

    def _add_handle(self, thing: Any) -> int:
        self._handles[len(self._pieces)] = thing
        self._pieces.append((None, 0, False))
        return len(self._pieces) - 1

    def _add_dense(self, index: int, tensor: Tensor, *, is_direct: bool) -> None:
        tensor = tensor if layout.is_dense(tensor) else tensor.clone()
        piece = self._add_piece(tensor.data_ptr(), tensor.nbytes, may_pin=is_direct)
        offset = None if is_direct else 0
        self._items[index] = piece, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset

    def _add_array(self, index: int, array: Any) -> None:
        order = "F" if array.flags.fnc else "C"
        dense = array if array.flags.forc else array.copy()
        piece = self._add_piece(dense.ctypes.data, dense.nbytes, may_pin=True)  # which stays warm
        self._items[index] = piece, dense.dtype, dense.shape, None, order

    def _add_views(self, piece: int, start: int, views: Views) -> None:
        for index, view in views.items():
            offset = view.storage_offset() - start // view.itemsize
            self._items[index] = piece, view.dtype, tuple(view.shape), view.stride(), offset

    def _note_part(self, index: int, thing: Tensor | torch.UntypedStorage) -> None:
        """Its piece comes later. Only its storage is kept."""
        self._items[index] = 0, None, None, None, None
        if isinstance(thing, Tensor):
            self._add_views(0, 0, {index: thing})
            version, thing = version_of(thing), thing.untyped_storage()
            self.versions[storage_id(thing)] = version
        self._storages.setdefault(storage_id(thing), (thing, []))[1].append(index)

    def _is_constant(self, storage: torch.UntypedStorage) -> bool:
        """Whether it is large and comes unchanged with each batch, and so is better shared."""
        version = self.versions.get(storage_id(storage))
        is_repeat = version is not None and version == self._last.get(storage_id(storage))
        is_large = storage.nbytes() > _CHEAP_BYTES
        return is_repeat and is_large and storage.resizable() and handles.can_share(storage)

    def _add_storage(self, storage: torch.UntypedStorage, indexes: list[int]) -> None:
        """Whole, as the stock loader sends it; but a data set is not copied for each row."""
        items = {index: self._items[index][1:] for index in indexes}
        size = storage.nbytes()
        shown = sum(
            math.prod(shape) * dtype.itemsize if dtype else size
            for dtype, shape, *_ in items.values()
        )
        is_kept = _is_foreign(storage) or has_tensors(storage)
        is_shown = _is_worth_copying(size, shown)
        if handles.is_shared(storage) or (is_kept and is_shown and self._is_constant(storage)):
            piece = self._add_handle(storage)
        elif is_shown or not is_kept:
            piece = self._add_piece(storage.data_ptr(), size, may_pin=False)
        else:
            views = {index: storages.tensor_on(storage, *item) for index, item in items.items()}
            self._add_stretches(storage, views)
            return
        self._items.update({index: (piece, *item) for index, item in items.items()})

    def _add_stretches(self, storage: torch.UntypedStorage, views: Views) -> None:
        for start, end, group in stretches(views):
            is_compact = _is_worth_copying(end - start, sum(view.nbytes for view in group.values()))
            if not is_compact and are_disjoint(group):  # such as a table's columns
                for index, view in group.items():
                    self._add_dense(index, view, is_direct=False)
            elif not is_compact and handles.can_share(storage):
                self._add_views(self._add_handle(storage.share_memory_()), 0, group)
            else:
                piece = self._add_piece(storage.data_ptr() + start, end - start, may_pin=False)
                self._add_views(piece, start, group)

    def add_batch(self, batch: Any, *, pins: bool, moves: bool) -> None:
        pickled = Pickled(batch)
        self._structure = pickled.structure
        survey = (
            Survey(batch, pickled.references, pickled.plain_data, moves=moves) if pins else None
        )
        for index, thing in enumerate(pickled.items):
            if survey and id(thing) in survey.direct:
                self._add_dense(index, thing, is_direct=True)
            elif handles.is_handle(thing):
                self._items[index] = self._add_handle(thing), None, None, None, None
            elif isinstance(thing, Tensor | torch.UntypedStorage):
                self._note_part(index, thing)
            else:
                self._add_array(index, thing)
        if survey:
            self._is_simple = survey.is_simple and not (self._storages or self._handles)
            if self._storages and survey.first_left:
                how = "moved" if moves else "pinned by PyTorch"
                self._why_slow = f"{survey.first_left} is {how} from ordinary memory"
        for key in [key for key, (storage, _) in self._storages.items() if _is_foreign(storage)]:
            self._add_storage(*self._storages.pop(key))

    def _publish(self, address: int, size: int, *, may_pin: bool) -> Token:
        """A block that the collate_fn has kept a tensor in stays the worker's, and a copy goes."""
        if not (token := self._producer.publish(address)):
            self.copied_bytes += size
            token = self._producer.publish(self._copy(address, size, may_pin=may_pin))
        assert token
        return token

    def finish(self) -> Ticket:
        """Call it once the batch and its samples are gone."""
        while self._storages:
            self._add_storage(*self._storages.popitem()[1])
        self.copied_bytes += sum(size for size, _ in self._unused.values())
        items = [self._items[index] for index in range(len(self._items))]
        contents = Contents(
            [], items, handles.dumps(self._handles), self._is_simple, self._why_slow
        )
        parts: list[tuple[int, bytes]] = []
        end = ALIGNMENT
        for data, size, may_pin in self._pieces:
            if isinstance(data, bytes):
                contents.pieces.append((end, size))
                parts.append((end, data))
                end += size + -size % ALIGNMENT
            else:
                token = None if data is None else self._publish(data, size, may_pin=may_pin)
                contents.pieces.append((token, size))
        listed = pickle.dumps(tuple(contents))
        start = end + len(listed)
        parts += (0, HEADER.pack(end, start)), (end, listed), (start, self._structure)
        size = start + len(self._structure)
        address = self._producer.take(size, may_pin=True).address  # dropped, so it can be published
        copies = [
            n for at, data in parts for n in (address + at, _native.address_of(data), len(data))
        ]
        _native.copy_pieces(packed_words(copies))
        return Ticket(self._publish(address, size, may_pin=True), bool(self._handles))
