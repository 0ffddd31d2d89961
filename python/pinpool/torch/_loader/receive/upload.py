"""Moving batches to one GPU, with no wait for the current stream's earlier work.

Large tensors go on a side stream, beside that work. Small ones are packed, and go on the current
stream: their copy is short, and following each on two streams would cost more.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pinpool import _native
from pinpool._errors import BudgetError, NoMemoryError, TimeoutError
from pinpool._interop import packed_words
from pinpool._pool import pool_for
from pinpool.torch._compat import cuda
from pinpool.torch._loader.ipc.format import ALIGNMENT
from pinpool.torch._memory.layout import has_plain_data, is_dense, is_large_and_pinned, is_plain
from pinpool.torch._transfer import walk
from pinpool.torch._transfer.containers import is_container
from pinpool.torch._transfer.own_moves import call_to, has_to, only_moves

_MAX_PACK_BYTES = 12 << 20  # from here on, staging's threads are faster
_MIN_BATCHED_COPIES = 8
_PER_THREAD_STREAM = 2


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders and epochs, because PyTorch caches device memory for each stream."""
    return torch.cuda.Stream(device)


def _moves_or_pins_itself(thing: object) -> bool:
    return has_to(thing) or (hasattr(type(thing), "pin_memory") and not is_container(thing))


class Started(NamedTuple):
    tensors: list[Tensor]
    done: torch.cuda.Event


class _UploadMode(TorchFunctionMode):
    """For an object's own to, whose tensors may be unpinned, or be refilled for the next batch."""

    def __init__(
        self, device: torch.device, upload: Callable[[list[Tensor]], list[Tensor]]
    ) -> None:
        super().__init__()
        self._device, self._upload = device, upload

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func is not Tensor.to and func is not Tensor.cuda) or not args[0].is_cpu:
            return func(*args, **kwargs)
        device, source = self._device, args[0]
        if is_plain(source) and only_moves(func, args, kwargs, device):
            return self._upload([source])[0]
        if not has_plain_data(source) or source.is_pinned():
            result = func(*args, **kwargs)
            torch.cuda.current_stream(device).synchronize()
            return result
        result = cuda.on_stream(side_stream(device), partial(func, *args, **kwargs))
        side_stream(device).synchronize()
        if result.device == device:
            result.record_stream(torch.cuda.current_stream(device))
        return result


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool = pool_for(pinned=True)
        self._side = side_stream(device)

    def start(
        self, make: Callable[[], tuple[list[Tensor], list[int]]], *, is_async: bool
    ) -> Started:
        """make gives new tensors and their copies. is_async: nobody will change the sources."""

        def enqueue() -> Started:
            tensors, copies = make()
            _native.upload_batch(self._pool, packed_words(copies), is_async, self._side.cuda_stream)
            return Started(tensors, self._side.record_event())

        return cuda.on_stream(self._side, enqueue)

    def finish(self, started: Started) -> list[Tensor]:
        """Gives the tensors, safe to use on the current stream."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(started.done)
        for tensor in started.tensors:
            tensor.record_stream(stream)
        return started.tensors

    def send(self, copies: list[int], pack: _native.Block) -> None:
        """Enqueues copies from a pinned pack, on the current stream."""
        gpu, words = self.device.index, packed_words(copies)
        stream = cuda.current_handle(gpu)
        if stream or len(copies) < 3 * _MIN_BATCHED_COPIES:
            cuda.on_gpu(gpu, _native.upload_batch, self._pool, words, True, stream)
            return
        # CUDA's batch call refuses the legacy stream. That is ordered with the thread's own
        # stream, and the record makes a wait for it include the copies.
        cuda.on_gpu(gpu, _native.upload_batch, self._pool, words, True, _PER_THREAD_STREAM)
        cuda.on_gpu(gpu, _native.record, pack.address, stream)

    def _upload_packed(self, sources: list[Tensor]) -> list[Tensor] | None:
        sizes = [source.nbytes for source in sources]
        size = sum(sizes) + ALIGNMENT * len(sizes)
        if size > _MAX_PACK_BYTES:
            return None
        try:
            pack = cuda.on_gpu(
                self.device.index, _native.alloc, self._pool, _native.Block, size, 0, 0
            )
        except (BudgetError, NoMemoryError, TimeoutError):
            return None
        at, made, packing, copies = pack.address, [], [], []
        for source, size in zip(sources, sizes, strict=True):
            made.append(tensor := torch.empty_like(source, device=self.device))
            packing += [at, source.data_ptr(), size]
            copies += [tensor.data_ptr(), at, size]
            at += size + -size % ALIGNMENT
        _native.copy_pieces(packed_words(packing))
        self.send(copies, pack)
        return made

    def _upload_aside(self, sources: list[Tensor]) -> list[Tensor]:
        def make() -> tuple[list[Tensor], list[int]]:
            made = [torch.empty_like(source, device=self.device) for source in sources]
            copies: list[int] = []
            for tensor, source in zip(made, sources, strict=True):
                copies += [tensor.data_ptr(), source.data_ptr(), source.nbytes]
            return made, copies

        return self.finish(self.start(make, is_async=False))

    def _upload(self, tensors: list[Tensor], *, is_new: bool = False) -> list[Tensor]:
        """As .to() it comes after a download into a source, and has read them when it returns."""
        if not tensors:
            return []
        if has_pinned := not is_new and any(map(Tensor.is_pinned, tensors)):
            torch.cuda.current_stream(self.device).synchronize()
        sources = [tensor if is_dense(tensor) else tensor.clone() for tensor in tensors]
        if has_pinned and any(map(is_large_and_pinned, sources)):
            return self._upload_aside(sources)
        return self._upload_packed(sources) or self._upload_aside(sources)

    def stack(self, samples: Sequence[Tensor]) -> Tensor:
        """The samples are plain, contiguous, alike and not empty."""
        first, size = samples[0], samples[0].nbytes

        def make() -> tuple[list[Tensor], list[int]]:
            batch = torch.empty((len(samples), *first.shape), dtype=first.dtype, device=self.device)
            base, copies = batch.data_ptr(), [size] * (3 * len(samples))
            copies[0::3] = range(base, base + batch.nbytes, size)
            copies[1::3] = map(Tensor.data_ptr, samples)
            return [batch], copies

        return self.finish(self.start(make, is_async=False))[0]

    def move(self, batch: Any, pin: Callable[[Any], Any], *, is_new: bool = False) -> Any:
        """pin is for what can only pin itself. is_new: none of its tensors can be pinned."""
        if (flat := walk.flat_tensors(batch)) and all(map(has_plain_data, flat)):
            return walk.with_flat_tensors(batch, self._upload(flat, is_new=is_new))
        tree = walk.Tree(batch, _moves_or_pins_itself)
        are_plain = [*map(is_plain, tree.leaves)]
        moved = self._upload([*compress(tree.leaves, are_plain)], is_new=is_new)[::-1]

        def convert(leaf: Any, was_moved: bool) -> Any:
            if was_moved:
                return moved.pop()
            if type(leaf) is Tensor and leaf.device == self.device:
                return leaf
            if not has_to(leaf):
                return pin(leaf)
            with _UploadMode(self.device, self._upload):
                return call_to(leaf, self.device, non_blocking=True)

        return tree.with_leaves(map(convert, tree.leaves, are_plain), keeps_weak_references=True)
