"""Walking a batch's containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

_ATOMS = frozenset({int, float, bool, str, bytes, bytearray, range, type(None)})


def convert_leaves(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """A leaf is whatever has a method named to, or else pin_memory. Containers keep their types."""
    kind = type(batch)
    if kind in _ATOMS or isinstance(batch, str | bytes):
        return batch
    if callable(getattr(kind, "to", None)):
        return convert(batch)
    if isinstance(batch, Mapping):
        items = {key: convert_leaves(value, convert) for key, value in batch.items()}
        return _refilled(batch, items)
    if isinstance(batch, Sequence):
        if _ATOMS.issuperset(map(type, batch)):
            return batch
        return _refilled(batch, [convert_leaves(item, convert) for item in batch])
    if dataclasses.is_dataclass(kind):
        record = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch)):
            if hasattr(batch, name):
                object.__setattr__(record, name, convert_leaves(getattr(batch, name), convert))
        return record
    return convert(batch) if callable(getattr(kind, "pin_memory", None)) else batch


def _refilled(container: Any, items: dict[Any, Any] | list[Any]) -> Any:
    try:
        if not isinstance(container, MutableMapping | MutableSequence):
            return getattr(container, "_make", type(container))(items)
        converted: Any = copy.copy(container)
        for key, value in items.items() if isinstance(items, dict) else enumerate(items):
            converted[key] = value
        return converted
    except TypeError:
        return items


def pin(batch: Any) -> Any:
    """As the stock loader's pinning, which also gives a tensor that occurs twice two copies."""
    seen: set[int] = set()
    repeats = False

    def part(leaf: Any) -> Any:
        nonlocal repeats
        is_repeat = isinstance(leaf, torch.Tensor) and id(leaf) in seen
        seen.add(id(leaf))
        repeats |= is_repeat
        return leaf.clone() if is_repeat else leaf

    parted = convert_leaves(batch, part)
    return pin_memory(parted if repeats else batch)
