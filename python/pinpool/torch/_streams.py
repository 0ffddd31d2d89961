"""Which streams may be reading a batch, and how far the CPU may run ahead of them."""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch

from pinpool import _native
from pinpool._pool import pool_for

BATCHES_AHEAD = 2
_PATIENCE_SECONDS = 1.0
_DRAWS = 32 * 32  # a set has 32
_drawing = threading.RLock()
_Result = TypeVar("_Result")


def packed(stream: torch.cuda.Stream) -> bytes:
    """As a pinpool_device_stream."""
    return struct.pack("Pq", stream.cuda_stream, stream.device_index)


@cache
def _pytorchs_streams(device: int) -> bytes:
    """torch.cuda.Stream hands out a fixed set for each priority, in turn. They last for good."""
    found = {packed(torch.cuda.default_stream(device))}
    with _drawing:
        lowest, highest = on_gpu(device, torch.cuda.default_stream(device).priority_range)
        for priority in range(highest, lowest + 1):
            # Many rounds, because other threads' draws take streams out of each.
            for _ in range(_DRAWS):
                found.add(packed(torch.cuda.Stream(device, priority=priority)))
    return b"".join(found)


def current_handle(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def on_gpu(gpu: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """A signal handler's exception can keep a with statement from restoring the current device."""
    outer = torch._C._cuda_getDevice()
    try:
        torch._C._cuda_exchangeDevice(gpu)
        return work(*arguments)
    finally:
        torch._C._cuda_maybeExchangeDevice(outer)


def on_stream(stream: torch.cuda.Stream, work: Callable[[], _Result]) -> _Result:
    """The same for the current stream."""

    def switch() -> _Result:
        outer = torch._C._cuda_getCurrentStream(stream.device_index)
        try:
            torch._C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)
            return work()
        finally:
            torch._C._cuda_setStream(*outer)

    return on_gpu(stream.device_index, switch)


def _gpus_in_use() -> list[int]:
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [*filter(has_context, range(torch.cuda.device_count()))]


def gpu_for_pinning() -> int:
    """Memory is pinned under a context, and a new one would take that GPU's memory."""
    current, in_use = torch.cuda.current_device(), _gpus_in_use()
    return in_use[0] if in_use and current not in in_use else current


@cache
def _watch(device: int) -> None:
    _native.watch_streams(_pytorchs_streams(device))


def watch() -> None:
    """So that a pool's growth does not wait for PyTorch's work."""
    for device in _gpus_in_use():
        _watch(device)


def possible_readers() -> bytes:
    """PyTorch tells only its own allocator where it copies a tensor, so this is everywhere."""
    return b"".join(
        _pytorchs_streams(device) + struct.pack("Pq", current_handle(device), device)
        for device in _gpus_in_use()
    )


class Pacer:
    """Each batch that the CPU is ahead takes room in the channel or on the GPU, for no gain.

    It follows the current stream of one GPU; or, for None, of each that the program uses.
    """

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._pool = pool_for(pinned=True)
        self._is_over = partial(_native.fence_is_over, self._pool)
        self._steps: deque[list[tuple[int, int]]] = deque()  # each one's fences
        self._waited = 0.0  # for the oldest of them
        self._longest_wait = 0.0

    def _record(self, gpu: int) -> tuple[int, int]:
        return on_gpu(gpu, _native.record_fence, self._pool, current_handle(gpu))

    def step(self) -> float:
        """Gives the time that it waited.

        It gives up, because a stream may be waiting for something that the program does later.
        """
        gpus = _gpus_in_use() if self._gpu is None else [self._gpu]
        self._steps.append([*map(self._record, gpus)])
        waited, patience = 0.0, max(_PATIENCE_SECONDS, 2 * self._longest_wait)
        while len(self._steps) > BATCHES_AHEAD:
            if all(map(self._is_over, self._steps[0])):
                self._steps.popleft()
                self._longest_wait = max(self._longest_wait, self._waited)
                self._waited = 0.0
            elif waited >= patience:
                break
            else:
                start = time.monotonic()
                time.sleep(min(0.00005 + waited / 8, 0.001))  # the GPU has other batches meanwhile
                waited += (slept := time.monotonic() - start)
                self._waited += slept
        return waited
