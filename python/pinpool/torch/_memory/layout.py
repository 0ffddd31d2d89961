"""Which tensors can be treated as plain bytes."""

from collections.abc import Sequence
from operator import attrgetter

import torch

# A smaller stack may still be in the CPU's cache when it is read, and PyTorch's own code is faster.
MIN_LARGE_BYTES = 4 << 20
_MIN_DIRECT_BYTES = 64 << 10
_NAMES = ["names"] if hasattr(torch.Tensor, "names") else []
_traits = attrgetter("dtype", "shape", "is_cpu", "layout", "requires_grad", *_NAMES)


def has_plain_data(tensor: torch.Tensor) -> bool:
    """Whether its bytes, type, shape and strides are all that there is to its data."""
    if type(tensor) is not torch.Tensor:
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or torch.nn.parameter.is_lazy(tensor):
            return False
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or any(getattr(tensor, "names", ())))
    )


def is_plain(thing: object) -> bool:
    return type(thing) is torch.Tensor and has_plain_data(thing)


def are_plain_contiguous_and_alike(tensors: Sequence[torch.Tensor]) -> bool:
    """A pass for each question takes half the time of is_plain for each tensor."""
    kind = torch.Tensor
    return (
        {*map(type, tensors)} == {kind}
        and has_plain_data(tensors[0])
        and not any(map(attrgetter("is_nested"), tensors))  # which have no shape
        and [*map(_traits, tensors)].count(_traits(tensors[0])) == len(tensors)
        and not (tensors[0].is_complex() and any(map(kind.is_conj, tensors)))
        and not any(map(kind.is_neg, tensors))
        and all(map(kind.is_contiguous, tensors))
    )


def are_large_and_alike(samples: Sequence[torch.Tensor], least: int = MIN_LARGE_BYTES) -> bool:
    """Another sequence may make each sample anew and drop it, and PyTorch refuses those."""
    first = samples[0]
    if type(first) is not torch.Tensor or first.numel() * first.itemsize * len(samples) < least:
        return False
    return isinstance(samples, list | tuple) and are_plain_contiguous_and_alike(samples)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill its bytes, in whatever order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((length - 1) * stride for length, stride in steps)
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def is_large_and_pinned(tensor: torch.Tensor) -> bool:
    """Then a copy of its own, straight to the GPU, costs less than packing it with others."""
    return tensor.nbytes >= _MIN_DIRECT_BYTES and tensor.is_pinned()
