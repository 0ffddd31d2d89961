"""Which streams may be reading a batch, and how far the CPU may run ahead of them."""

import struct
import threading
import time
from collections import deque
from functools import cache

import torch

from pinpool import _native
from pinpool._pool import Pool

BATCHES_AHEAD = 2
_PATIENCE_SECONDS = 1.0
_DRAWS = 32 * 32  # a set has 32
_drawing = threading.RLock()


def packed(stream: torch.cuda.Stream) -> bytes:
    """As a pinpool_device_stream."""
    return struct.pack("Pq", stream.cuda_stream, stream.device_index)


@cache
def _pytorchs_streams(device: int) -> bytes:
    """torch.cuda.Stream hands out a fixed set for each priority, in turn. They last for good."""
    found = {packed(torch.cuda.default_stream(device))}
    with _drawing, torch.cuda.device(device):
        lowest, highest = torch.cuda.default_stream().priority_range()
        for priority in range(highest, lowest + 1):
            # Many rounds, because other threads' draws take streams out of each.
            for _ in range(_DRAWS):
                found.add(packed(torch.cuda.Stream(device, priority=priority)))
    return b"".join(found)


def possible_readers() -> bytes:
    """PyTorch tells only its own allocator where it copies a tensor, so this is everywhere."""
    return b"".join(
        _pytorchs_streams(device) + packed(torch.cuda.current_stream(device))
        for device in range(torch.cuda.device_count())
        if torch._C._cuda_hasPrimaryContext(device)  # type: ignore[attr-defined]
    )


class Pacer:
    """Each batch that the CPU is ahead takes room in the channel or on the GPU, for no gain."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._fences: deque[tuple[int, int]] = deque()

    def step(self, device: torch.device | None) -> None:
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            self._fences.append(_native.record_fence(self._pool, stream.cuda_stream))
        if len(self._fences) <= BATCHES_AHEAD:
            return
        fence = self._fences.popleft()
        # It gives up, because the stream may be waiting for something that the program does later.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _native.fence_is_over(self._pool, fence) and time.monotonic() < deadline:
            time.sleep(0.00005)
