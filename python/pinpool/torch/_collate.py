"""default_collate's stacking of tensors, into memory of our choice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate as stock

from pinpool import _native

# Gives a tensor of that shape and type, or None to leave the work to PyTorch.
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor | None]


def is_plain(thing: object) -> bool:
    """Whether its bytes, type, shape and strides are all that there is to this tensor."""
    return (
        type(thing) is torch.Tensor
        and thing.is_cpu
        and thing.layout == torch.strided
        and not (thing.requires_grad or thing.is_quantized or thing.is_nested)
        and not (thing.is_conj() or thing.is_neg() or any(getattr(thing, "names", ())))
    )


def _are_alike(samples: Sequence[torch.Tensor]) -> bool:
    """Another sequence may make each sample anew and drop it, and PyTorch refuses those."""
    first = samples[0]
    return isinstance(samples, list | tuple) and all(
        is_plain(sample) and sample.dtype == first.dtype and sample.shape == first.shape
        for sample in samples
    )


def has_stock_stacking() -> bool:
    return stock.default_collate_fn_map.get(torch.Tensor) is stock.collate_tensor_fn


def makes_new_tensors(collate: object) -> bool:
    """A function of the user's, even one that default_collate calls, may refill its result."""
    functions = stock.default_collate_fn_map.values()
    return collate is stock.default_collate and all(
        getattr(function, "__module__", None) == stock.__name__ for function in functions
    )


def redirect_stacking(allocate: Allocate) -> None:
    """For a worker: the whole process's, so a collate_fn that calls default_collate gains too."""

    def stack(samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = samples[0]
        batch = allocate((len(samples), *first.shape), first.dtype) if _are_alike(samples) else None
        if batch is None:
            return stock.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
        if not all(sample.is_contiguous() for sample in samples):
            return torch.stack(tuple(samples), out=batch)
        _native.gather(batch.data_ptr(), [sample.data_ptr() for sample in samples], first.nbytes)
        return batch

    if has_stock_stacking():
        stock.default_collate_fn_map[torch.Tensor] = stack


def _stack_pinned(samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    # Outside a worker, the samples' layout decides the batch's.
    if not (_are_alike(samples) and all(sample.is_contiguous() for sample in samples)):
        return stock.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    shape = (len(samples), *samples[0].shape)
    batch = torch.empty(shape, dtype=samples[0].dtype, device="cpu", pin_memory=True)
    return torch.stack(tuple(samples), out=batch)


def collate_pinned(samples: list[Any]) -> Any:
    """default_collate into PyTorch's pinned memory, for a loader with no workers."""
    functions = {**stock.default_collate_fn_map, torch.Tensor: _stack_pinned}
    return stock.collate(samples, collate_fn_map=functions)
