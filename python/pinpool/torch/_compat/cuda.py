"""PyTorch's current device and stream, and new tensors there.

A signal handler's exception can keep a with statement from restoring those, so these take calls.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")
_has_names = getattr(Tensor, "has_names", None)


def current_handle(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def on_gpu(gpu: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    outer = torch._C._cuda_getDevice()
    try:
        torch._C._cuda_exchangeDevice(gpu)
        return work(*arguments)
    finally:
        torch._C._cuda_maybeExchangeDevice(outer)


def on_stream(stream: torch.cuda.Stream, work: Callable[[], _Result]) -> _Result:
    def switch() -> _Result:
        outer = torch._C._cuda_getCurrentStream(stream.device_index)
        try:
            torch._C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)
            return work()
        finally:
            torch._C._cuda_setStream(*outer)

    return on_gpu(stream.device_index, switch)


def empty_like_each(tensors: list[Tensor]) -> list[Tensor]:
    """Of dense ones, on the current GPU. The call that compiled models use is a quarter faster."""
    empty = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if not empty or (_has_names and any(map(_has_names, tensors))):
        return [torch.empty_like(tensor, device="cuda") for tensor in tensors]
    shapes = map(tuple, map(_shape, tensors))
    return [*map(empty, shapes, map(Tensor.stride, tensors), map(_dtype, tensors))]


def gpus_in_use() -> list[int]:
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [*filter(has_context, range(torch.cuda.device_count()))]


def was_in_use_before_fork() -> bool:
    return bool(torch.cuda._is_in_bad_fork())
