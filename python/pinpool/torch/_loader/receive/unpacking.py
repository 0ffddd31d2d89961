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
from pinpool._errors import Error
from pinpool._interop import packed_words
from pinpool.torch._allocator import shim
from pinpool.torch._compat import modes
from pinpool.torch._compat.tensors import pins_tuples_as_lists
from pinpool.torch._loader.ipc import handles
from pinpool.torch._loader.ipc.channel import Channel, Token
from pinpool.torch._loader.ipc.format import HEADER, Contents, Item, Ticket
from pinpool.torch._loader.receive.destination import Destination
from pinpool.torch._loader.receive.pin_thread import Job
from pinpool.torch._loader.receive.upload import Started, Uploader
from pinpool.torch._memory import storages
from pinpool.torch._transfer.pinning import from_the_pool, pin_as_stock


class _Things(dict[Any, Any]):
    """By the items' indexes. A long list is named by its id in the worker, and its pickle."""

    def __missing__(self, name: tuple[int, bytes]) -> Any:
        return self.setdefault(name, pickle.loads(name[1]))


class _Unpickler(pickle.Unpickler):
    persistent_load: Callable[[int], Any]


def _is_direct(item: Item) -> bool:
    return item[3] is not None and item[4] is None


def _is_array(item: Item) -> bool:
    return item[3] is None and item[1] is not None


def _in_present_mode(tensor: Tensor) -> Tensor:
    """A prefetch may have run in inference mode, and its batch be asked for outside it."""
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        return tensor
    return storages.tensor_on(tensor.untyped_storage(), tensor.dtype, tensor.shape, tensor.stride())


class ReceivedBatch:
    def __init__(self, channel: Channel, ticket: Ticket, destination: Destination) -> None:
        self.was_moved = False  # from unpinned room of the channel to pinned room
        self.why_unpinned: str | None = None
        self.lacked_shim = False
        self.job: Job | None = None
        self._is_submitted = False
        self._channel, self._token = channel, ticket.token
        self._destination, self._uploader = destination, destination.uploader
        self._blocks: dict[Token, _native.Block] = {}
        self._structure: io.BytesIO | None = None
        self._handles: dict[int, Any] = {}  # by their pieces
        self._things = _Things()
        self._started: tuple[list[int], Started] | None = None  # with the items' indexes

    def claim(self) -> None:
        """A prefetch that a signal handler's exception has ended is taken up again."""
        if self._structure:
            return
        self._channel.claim_into(self._blocks, [self._token])
        self._pack = self._blocks[self._token]
        with memoryview(self._pack) as view:
            listed, start = HEADER.unpack_from(view)
            contents = Contents(*pickle.loads(view[listed:start]))
            structure = io.BytesIO(view[start:])
        self._pieces, self._items, pickled_handles, self._is_simple, self.why_slow = contents
        tokens = [place for place, _ in self._pieces if type(place) is tuple]
        self._channel.claim_into(self._blocks, tokens)
        self.nbytes = sum(map(len, self._blocks.values()))
        self._structure = structure
        if pickled_handles:
            self._handles = handles.loads(pickled_handles)

    def _pin(self, block: _native.Block) -> bool:
        """If CUDA itself has failed, the slower way says so."""
        try:
            self.was_moved |= _native.pin(self._channel, block)
        except Error as error:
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
            source = (
                base + place if isinstance(place, int) else self._blocks[cast(Token, place)].address
            )
            copies += [made[-1].data_ptr(), source, size]
        return made, copies

    def _direct_items(self, place: type) -> dict[int, Item]:
        return {
            index: item
            for index, item in enumerate(self._items)
            if _is_direct(item) and type(self._pieces[item[0]][0]) is place
        }

    def _tokens_of(self, items: dict[int, Item]) -> list[Token]:
        return [cast(Token, self._pieces[item[0]][0]) for item in items.values()]

    def needs_pinned_room(self) -> bool:
        """Whether its start would move a block, since its worker got no pinned one."""
        if self.job or not self._channel.pins:
            return False
        self.claim()
        tokens = self._tokens_of(self._direct_items(tuple))
        return not all(_native.is_pinned(self._blocks[token]) for token in tokens)

    def _start_upload(self, uploader: Uploader) -> None:
        if self._started or len(self._blocks) == 1 or not (large := self._direct_items(tuple)):
            return
        tokens = self._tokens_of(large)
        is_pinned = all(map(self._pin, map(self._blocks.__getitem__, tokens)))
        make = partial(self._make_on_gpu, large.values(), uploader.device)
        self._started = [*large], uploader.start(make, is_async=is_pinned)
        for token in tokens:  # only that stream has read them
            del self._blocks[token]

    def _finish_upload(self, uploader: Uploader) -> None:
        if small := self._direct_items(int):
            make = partial(self._make_on_gpu, small.values(), uploader.device)
            if self._pin(self._pack):
                made, copies = make()
                uploader.send(copies, self._pack)
            else:
                made = uploader.finish(uploader.start(make, is_async=False))
            self._things.update(zip(small, made, strict=True))
        if self._started:
            indexes, started = self._started
            large = map(_in_present_mode, uploader.finish(started))
            self._things.update(zip(indexes, large, strict=True))

    def _pinned_in_place(self, place: Any, size: int) -> torch.UntypedStorage | None:
        if not (self._channel.pins and shim.listen()):
            self.lacked_shim = True
            return None
        if not self._pin(block := self._blocks[place]):
            return None
        _native.make_storage(block)
        return storages.in_block(block, size, is_pinned=True)

    def _make_pinned(self) -> dict[int, Tensor]:
        made: dict[int, Tensor] = {}
        copies: list[int] = []
        base, pieces, cpu = self._pack.address, self._pieces, torch.device("cpu")
        for index, (piece, dtype, shape, strides, offset) in enumerate(self._items):
            if strides is None or offset is not None:
                continue
            place, size = pieces[piece]
            if isinstance(place, int):
                source = base + place
            elif (found := self._pinned_in_place(place, size)) is None:
                source = self._blocks[cast(Token, place)].address
            else:
                made[index] = storages.tensor_on(found, dtype, shape, strides)
                continue
            made[index] = torch.empty_strided(
                shape, strides, dtype=dtype, device=cpu, pin_memory=True
            )
            copies += made[index].data_ptr(), source, size
        _native.copy_pieces(packed_words(copies))
        return made

    def _whole(self, piece: int, copies: list[int]) -> Any:
        """A storage that is not pinned, or a handle."""
        place, size = self._pieces[piece]
        if place is None:
            if piece not in self._handles:
                raise RuntimeError("a batch's shared memory did not arrive from its worker")
            return self._handles[piece]
        if isinstance(place, tuple):
            _native.make_storage(self._blocks[place])
            return storages.as_if_shared_in(self._blocks[place], size)
        storage = storages.as_if_shared(size)
        copies += storage.data_ptr(), self._pack.address + place, size
        return storage

    def _make_the_rest(self) -> None:
        wholes: dict[int, Any] = {}
        copies: list[int] = []
        for index, item in enumerate(self._items):
            piece, dtype, shape, strides, offset = item
            if _is_array(item):
                import numpy

                # A program expects an array to be private to its process, and not pinned.
                view = memoryview(self._blocks[cast(Token, self._pieces[piece][0])])
                self._things[index] = numpy.ndarray(shape, dtype, view, order=offset).copy(offset)
            elif not _is_direct(item):
                if piece not in wholes:
                    wholes[piece] = self._whole(piece, copies)
                thing = wholes[piece]
                if dtype is not None:
                    thing = storages.tensor_on(thing, dtype, shape, strides, offset)
                self._things[index] = thing
        _native.copy_pieces(packed_words(copies))

    def _rebuild(self) -> Any:
        assert self._structure
        if self._destination.pins and not self._uploader:
            self._things.update(from_the_pool(self._make_pinned))
        if len(self._things) < len(self._items):
            self._make_the_rest()
        things, self._things, self._handles = self._things, _Things(), {}
        unpickler = _Unpickler(self._structure)
        unpickler.persistent_load = things.__getitem__
        return unpickler.load()

    def _needs_pin_thread(self) -> bool:
        return not self._is_simple or modes.any_is_on() or pins_tuples_as_lists()

    def start(self) -> None:
        """Begins what can run beside the program."""
        self.claim()
        if self._uploader:
            self._start_upload(self._uploader)
        elif self.job or (self._destination.pins and self._needs_pin_thread()):
            # Kept first: after a signal handler's exception, a second job would find no batch.
            self.job = self.job or self._destination.new_job(lambda: pin_as_stock(self._rebuild()))
            if not self._is_submitted:
                self._destination.pin_thread.submit(self.job)
                self._is_submitted = True

    def finish(self) -> Any:
        self.start()
        if self.job:
            return self.job.result()
        if not (uploader := self._uploader):
            return self._rebuild()
        self._finish_upload(uploader)
        if self._is_simple:
            return self._rebuild()
        aside = self._destination.on_pin_thread
        batch = aside(self._rebuild).result() if modes.any_is_on() else self._rebuild()
        return uploader.move(batch, lambda leaf: aside(partial(pin_as_stock, leaf)).result())
