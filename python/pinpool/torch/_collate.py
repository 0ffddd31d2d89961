"""Collating into memory of our choice."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from pinpool import _native
from pinpool.torch import _storage
from pinpool.torch._leaves import ATOMS

# If PyTorch has moved it, _private keeps everything here from being called.
stock: Any = getattr(getattr(data, "_utils", None), "collate", None)

# A smaller stack may still be in the CPU's cache when it is read, and PyTorch's own code is faster.
_MIN_LARGE_BYTES = 4 << 20


def _are_large_and_alike(samples: Sequence[Tensor], least: int = _MIN_LARGE_BYTES) -> bool:
    """Another sequence may make each sample anew and drop it, and PyTorch refuses those."""
    first = samples[0]
    if type(first) is not Tensor or first.numel() * first.itemsize * len(samples) < least:
        return False
    return isinstance(samples, list | tuple) and _storage.are_plain_contiguous_and_alike(samples)


def _has_stock_stacking() -> bool:
    return stock.default_collate_fn_map.get(Tensor) is stock.collate_tensor_fn


def is_stock(collate: object) -> bool:
    """Whether it is default_collate, with its own functions for tensors and what holds them."""
    kinds = (dict, list, tuple, Tensor, getattr(sys.modules.get("numpy"), "ndarray", Tensor))
    return collate is data.default_collate and all(
        getattr(function, "__module__", None) == stock.__name__
        or not any(issubclass(kind, registered) for kind in kinds)
        for registered, function in stock.default_collate_fn_map.items()
    )


def redirect_shared_memory(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """For a worker, where default_collate and its copies in libraries stack into /dev/shm."""
    new_shared: Any = torch.UntypedStorage._new_shared

    def new_storage(size: int, *, device: Any = "cpu") -> Any:
        is_cpu = torch.device(device).type == "cpu"
        return allocate(size) if is_cpu else new_shared(size, device=device)

    def stack(samples: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        if not _are_large_and_alike(samples):
            return stock.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
        first = samples[0]
        storage = allocate(first.nbytes * len(samples))
        _native.gather(storage.data_ptr(), [sample.data_ptr() for sample in samples], first.nbytes)
        return _storage.tensor_on(storage, first.dtype, (len(samples), *first.shape))

    torch.UntypedStorage._new_shared = staticmethod(new_storage)  # type: ignore[method-assign]
    if _has_stock_stacking():
        stock.default_collate_fn_map[Tensor] = stack


def is_timms(collate: object) -> bool:
    """timm's functions fill torch.zeros. Others might resize it, which a block cannot do."""
    return str(getattr(collate, "__module__", "")).startswith("timm.data.")


def with_zeros_redirected(
    collate: Callable[[], Any], allocate: Callable[[int], torch.UntypedStorage]
) -> Any:
    """Large zeros take allocate's memory. A TorchFunctionMode would slow every call down."""
    stock_zeros = torch.zeros

    def zeros(*shape: Any, **options: Any) -> Any:
        if options.keys() <= {"dtype", "device"}:
            like = torch.empty(*shape, **options)
            if _storage.is_plain(like) and like.nbytes >= _MIN_LARGE_BYTES:
                return _storage.tensor_on(allocate(like.nbytes), like.dtype, like.shape).zero_()
        return stock_zeros(*shape, **options)

    try:
        torch.zeros = zeros
        return collate()
    finally:
        torch.zeros = stock_zeros


def _collate_with(stack: Callable[..., Any], samples: list[Any]) -> Any:
    return stock.collate(samples, collate_fn_map={**stock.default_collate_fn_map, Tensor: stack})


def _stack_pinned(samples: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
    # Outside a worker, the samples' layout decides the batch's.
    if not _are_large_and_alike(samples):
        return stock.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    shape = (len(samples), *samples[0].shape)
    batch = torch.empty(shape, dtype=samples[0].dtype, device="cpu", pin_memory=True)
    return torch.stack(tuple(samples), out=batch)


def collate_pinned(samples: list[Any]) -> Any:
    """default_collate into PyTorch's pinned memory, for a loader with no workers."""
    return _collate_with(_stack_pinned, samples)


def _has_only_builtin_containers(sample: Any) -> bool:
    """Any other may decide what moves, or expect tensors on the CPU."""
    if type(sample) is dict:
        return all(map(_has_only_builtin_containers, sample.values()))
    if type(sample) in (list, tuple):
        return all(map(_has_only_builtin_containers, sample))
    return type(sample) in ATOMS or type(sample) is Tensor or type(sample).__module__ == "numpy"


def collate_on_gpu(upload: Callable[[Sequence[Tensor]], Tensor], samples: list[Any]) -> Any:
    """default_collate for a loader with no workers, whose large stacks upload makes."""

    def stack(tensors: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        first = tensors[0]
        is_pinned = (
            type(first) is Tensor
            and first.layout is torch.strided
            and _storage.is_large_and_pinned(first)
        )
        least = 0 if is_pinned else _MIN_LARGE_BYTES
        if _are_large_and_alike(tensors, least) and _has_only_builtin_containers(samples[0]):
            return upload(tensors)
        return stock.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)

    return _collate_with(stack, samples)
