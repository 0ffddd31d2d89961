"""Moving a batch to the GPU on a side stream."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch

from pinpool.torch._collate import is_plain
from pinpool.torch._supply import pool_for

# From here on staging is faster than pinning a copy, and pins far less.
_MIN_STAGED_BYTES = 16 << 20


def _convert_leaves(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """A leaf is whatever has a method named to. Containers keep their types."""
    if callable(getattr(type(batch), "to", None)):
        return convert(batch)
    if isinstance(batch, Mapping):
        items = {key: _convert_leaves(value, convert) for key, value in batch.items()}
        return _refilled(batch, items)
    if isinstance(batch, list):
        converted = copy.copy(batch)
        converted[:] = [_convert_leaves(item, convert) for item in batch]
        return converted
    if isinstance(batch, tuple):
        make = getattr(batch, "_make", type(batch))
        return make([_convert_leaves(item, convert) for item in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch)):
            if hasattr(batch, name):
                object.__setattr__(record, name, _convert_leaves(getattr(batch, name), convert))
        return record
    return batch


def _refilled(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(mapping, MutableMapping):
        converted = copy.copy(mapping)
        for key, value in items.items():
            converted[key] = value
        return converted
    try:
        return type(mapping)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders and epochs, because PyTorch caches device memory for each stream."""
    return torch.cuda.Stream(device)


class Upload:
    """Starts the copies of a batch's plain tensors. is_ours: nobody else can write to them."""

    def __init__(self, batch: Any, device: torch.device, *, is_ours: bool) -> None:
        self.device = device
        self._is_ours = is_ours
        self._tensors: list[torch.Tensor] = []
        self._is_whole = True
        stream = side_stream(device)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            self._batch = _convert_leaves(batch, self._start)
            self._done = stream.record_event()

    def _start(self, leaf: Any) -> Any:
        if not is_plain(leaf):
            self._is_whole = False
            return leaf
        if leaf.is_pinned():
            moved = leaf.to(self.device, non_blocking=self._is_ours)
        elif leaf.nbytes >= _MIN_STAGED_BYTES and leaf.is_contiguous():
            moved = torch.empty_like(leaf, device=self.device)
            pool_for(pinned=True).upload(moved, leaf)
        else:
            pinned = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            moved = pinned.to(self.device, non_blocking=True)
        self._tensors.append(moved)
        return moved

    def finish(self) -> Any:
        """Gives the batch, for use on the current stream."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._done)
        for tensor in self._tensors:
            tensor.record_stream(stream)
        if self._is_whole:
            return self._batch
        # What these allocate is out of sight, so they move on the stream that will use it.
        return _convert_leaves(self._batch, lambda leaf: leaf.to(self.device))
