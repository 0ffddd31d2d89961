"""default_collate for a loader with no workers, straight into pinned memory or onto a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pinpool.torch._compat.collate import collate_with
from pinpool.torch._memory import layout
from pinpool.torch._transfer import walk
from pinpool.torch._transfer.pinning import from_the_pool


def _has_only_builtin_containers(sample: Any) -> bool:
    """Any other may decide what is pinned or moves, or expect tensors on the CPU."""
    leaves = walk.Tree(sample, lambda thing: type(thing) not in (dict, list, tuple)).leaves
    return all(kind is Tensor or kind.__module__ == "numpy" for kind in map(type, leaves))


def collate_pinned(samples: list[Any]) -> Any:
    def stack(tensors: Sequence[Tensor]) -> Tensor | None:
        # Outside a worker, the samples' layout decides the batch's.
        if not (layout.are_large_and_alike(tensors) and _has_only_builtin_containers(samples[0])):
            return None
        shape = (len(tensors), *tensors[0].shape)
        empty = partial(torch.empty, shape, dtype=tensors[0].dtype, device="cpu", pin_memory=True)
        return torch.stack(tuple(tensors), out=from_the_pool(empty))

    return collate_with(stack, samples)


def collate_on_gpu(upload: Callable[[Sequence[Tensor]], Tensor], samples: list[Any]) -> Any:
    def stack(tensors: Sequence[Tensor]) -> Tensor | None:
        first = tensors[0]
        is_strided = type(first) is Tensor and first.layout is torch.strided
        least = 0 if is_strided and layout.is_large_and_pinned(first) else layout.MIN_LARGE_BYTES
        if layout.are_large_and_alike(tensors, least) and _has_only_builtin_containers(samples[0]):
            return upload(tensors)
        return None

    return collate_with(stack, samples)
