"""Rebuilding a worker's batch once, where it belongs.

The unpickler is given tensors that are in place and filled already. So cycles, weak references and
attributes come out as they went in, and no code of a user's sees an empty tensor.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from pinpool import _native
from pinpool._errors import BudgetError, NoMemoryError, UnsupportedError
from pinpool._interop import packed_words
from pinpool.torch._allocator import shim
from pinpool.torch._loader.ipc.channel import Channel, Token
from pinpool.torch._loader.ipc.format import HEADER, Contents, Item, Ticket
from pinpool.torch._loader.receive import pinning
from pinpool.torch._loader.receive.destination import Destination
from pinpool.torch._loader.receive.upload import Started, Uploader
from pinpool.torch._memory import storages
from pinpool.torch._transfer.pinning import from_the_pool


class _Unpickler(pickle.Unpickler):
    persistent_load: Callable[[int], Any]


def _is_tensor(item: Item) -> bool:
    return item[3] is not None


def _is_array(item: Item) -> bool:
    return item[3] is None and item[1] is not None


class ReceivedBatch:
    def __init__(self, channel: Channel, ticket: Ticket, destination: Destination) -> None:
        self.ticket = ticket
        self.was_moved = False  # from unpinned room of the channel to pinned room
        self.why_unpinned: str | None = None
        self.lacked_shim = False
        self._channel = channel
        self._destination, self._uploader = destination, destination.uploader
        self._blocks: dict[Token, _native.Block] = {}
        self._structure: io.BytesIO | None = None
        self._things: dict[int, Any] = {}  # by the items' indexes
        self._started: Started | None = None

    def _claim(self) -> None:
        """A prefetch that a signal handler's exception has ended is taken up again."""
        if self._structure:
            return
        self._channel.claim_into(self._blocks, [self.ticket])
        self._pack = self._blocks[self.ticket]
        with memoryview(self._pack) as view:
            listed, start = HEADER.unpack_from(view)
            contents = Contents(*pickle.loads(view[listed:start]))
            structure = io.BytesIO(view[start:])
        self._pieces, self._items, self._is_simple, self._has_repeats = contents
        tokens = [place for place, _ in self._pieces if not isinstance(place, int)]
        self._channel.claim_into(self._blocks, tokens)
        self.nbytes = sum(map(len, self._blocks.values()))
        self._structure = structure

    def _pin(self, block: _native.Block) -> bool:
        try:
            self.was_moved |= _native.pin(self._channel, block)
        except (BudgetError, NoMemoryError, UnsupportedError) as error:
            self.why_unpinned = str(error)
            return False
        return True

    def _make_on_gpu(
        self, items: Iterable[Item], device: torch.device
    ) -> tuple[list[Tensor], list[int]]:
        """Gives empty tensors, and the copies that will fill them."""
        made, copies, base = [], [], self._pack.address
        for piece, dtype, shape, strides, _ in items:
            place, size = self._pieces[piece]
            made.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            source = base + place if isinstance(place, int) else self._blocks[place].address
            copies += [made[-1].data_ptr(), source, size]
        return made, copies

    def _tensors_to_make(self) -> dict[int, Item]:
        return {
            index: item
            for index, item in enumerate(self._items)
            if _is_tensor(item) and index not in self._things
        }

    def start_upload(self) -> None:
        """Enqueues the copies of the large tensors, if all are known to move."""
        self._claim()
        if not (self._uploader and self._is_simple and len(self._blocks) > 1) or self._started:
            return
        large, tokens = {}, []
        for index, item in self._tensors_to_make().items():
            if not isinstance(place := self._pieces[item[0]][0], int):
                large[index] = item
                tokens.append(place)
        if large:
            is_pinned = all(map(self._pin, map(self._blocks.__getitem__, tokens)))
            make = partial(self._make_on_gpu, large.values(), self._uploader.device)
            self._started = self._uploader.start(make, is_async=is_pinned)
            self._things.update(zip(large, self._started.tensors, strict=True))
            for token in tokens:  # only that stream has read them
                del self._blocks[token]

    def _finish_upload(self, uploader: Uploader) -> None:
        self.start_upload()
        if small := self._tensors_to_make():
            make = partial(self._make_on_gpu, small.values(), uploader.device)
            if self._pin(self._pack):
                made, copies = make()
                uploader.send(copies, self._pack)
            else:
                made = uploader.finish(uploader.start(make, is_async=False))
            self._things.update(zip(small, made, strict=True))
        if self._started:
            uploader.finish(self._started)

    def _storage_in(self, block: _native.Block) -> torch.UntypedStorage | None:
        """None if it needs a copy in PyTorch's pinned memory. Staging to a GPU needs no pin."""
        pins = self._destination.pins
        if pins and not (self._channel.pins and shim.listen()):
            self.lacked_shim = True
            return None
        is_pinned = pins and self._pin(block)
        if pins and not (is_pinned or self._uploader):
            return None
        _native.make_storage(block)
        if not pins:
            return storages.as_if_shared_in(block)
        return storages.in_block(block, is_pinned=is_pinned)

    def _storage_of(self, piece: int, copies: list[int]) -> torch.UntypedStorage:
        place, size = self._pieces[piece]
        if isinstance(place, int):
            source = self._pack.address + place
        elif (found := self._storage_in(self._blocks[place])) is not None:
            return found
        else:
            source = self._blocks[place].address
        storage = (storages.pinned if self._destination.pins else storages.as_if_shared)(size)
        copies += storage.data_ptr(), source, size
        return storage

    def _make_on_host(self) -> dict[int, Any]:
        by_piece: dict[int, torch.UntypedStorage] = {}
        copies: list[int] = []
        base, pins, cpu = self._pack.address, self._destination.pins, torch.device("cpu")
        for index, item in enumerate(self._items):
            piece, dtype, shape, strides, offset = item
            place, size = self._pieces[piece]
            if index in self._things:
                continue
            if _is_array(item):
                import numpy

                # A program expects an array to be private to its process, and not pinned.
                view = memoryview(self._blocks[cast(Token, place)])
                thing: Any = numpy.ndarray(shape, dtype, view, order=offset).copy(offset)
            elif pins and _is_tensor(item) and offset is None and isinstance(place, int):
                thing = torch.empty_strided(
                    shape, strides, dtype=dtype, device=cpu, pin_memory=True
                )
                copies += thing.data_ptr(), base + place, size
            else:
                if piece not in by_piece:
                    by_piece[piece] = self._storage_of(piece, copies)
                thing = by_piece[piece]
                if dtype is not None:
                    thing = storages.tensor_on(thing, dtype, shape, strides, offset or 0)
            self._things[index] = thing
        _native.copy_pieces(packed_words(copies))
        return self._things

    def finish(self) -> Any:
        self._claim()
        assert self._structure
        uploader = self._uploader
        if uploader and self._is_simple:
            self._finish_upload(uploader)
        if len(self._things) < len(self._items):
            if self._destination.pins:
                from_the_pool(self._make_on_host)
            else:
                self._make_on_host()
        unpickler = _Unpickler(self._structure)
        unpickler.persistent_load = self._things.__getitem__
        batch = unpickler.load()
        if self._is_simple or not self._destination.pins:
            return batch
        if not uploader:
            batch = pinning.clone_duplicates(batch) if self._has_repeats else batch
            return self._destination.pin(batch, is_ours=True)
        return uploader.move(
            batch, is_ours=True, is_pinned=not (self.why_unpinned or self.lacked_shim)
        )
