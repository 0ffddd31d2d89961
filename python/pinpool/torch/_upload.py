"""Moving a batch to the GPU on a side stream."""

from functools import cache
from typing import Any

import torch

from pinpool._pool import pool_for
from pinpool.torch._collate import is_plain
from pinpool.torch._leaves import convert_leaves, pin

# From here on staging is faster than pinning a copy, and pins far less.
_MIN_STAGED_BYTES = 16 << 20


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
            self._batch = convert_leaves(batch, self._start)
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
        return convert_leaves(self._batch, self._move_late)

    def _move_late(self, leaf: Any) -> Any:
        moved = leaf.to(self.device) if hasattr(type(leaf), "to") else pin(leaf)
        return leaf if moved is None else moved  # it has moved in place
