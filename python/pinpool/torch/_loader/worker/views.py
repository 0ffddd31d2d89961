"""Where the views of one storage lie in it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pinpool.torch._loader.ipc.format import ALIGNMENT
from pinpool.torch._memory.layout import span

Views = dict[int, Tensor]  # by their items' indexes


def _start(view: Tensor) -> int:
    return int(view.storage_offset()) * view.itemsize


def stretches(views: Views) -> Iterator[tuple[int, int, Views]]:
    """Groups those that may overlap. Each group comes with its first byte, aligned, and its end."""
    start = end = 0
    group: Views = {}
    for index, view in sorted(views.items(), key=lambda item: _start(item[1])):
        if group and _start(view) >= end:
            yield start, end, group
            group = {}
        if not group:
            start = end = _start(view) - _start(view) % ALIGNMENT
        end = max(end, _start(view) + span(view))
        group[index] = view
    yield start, end, group


def _offsets(view: Tensor) -> Tensor:
    """Of its elements, in bytes."""
    offsets = torch.tensor(_start(view), device="cpu")
    for length, stride in zip(view.shape, view.stride(), strict=True):
        offsets = offsets[..., None] + torch.arange(length, device="cpu") * stride * view.itemsize
    return offsets.flatten()


def are_disjoint(views: Views) -> bool:
    """False if two of them may share a byte."""
    if len(views) == 1:
        return True
    widest = max(view.itemsize for view in views.values())
    places = torch.cat([(_offsets(view) // widest).unique() for view in views.values()])
    return len(places.unique()) == len(places)
