"""Walking a batch's containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from types import MemberDescriptorType
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

_ATOMS = frozenset({int, float, bool, str, bytes, bytearray, range, type(None)})


def _has(thing: Any, method: str) -> bool:
    return callable(getattr(type(thing), method, None))


def convert_leaves(
    batch: Any, convert: Callable[[Any], Any], within: frozenset[int] = frozenset()
) -> Any:
    """A leaf is whatever has a method named to, or is no container and has pin_memory."""
    if _has(batch, "to"):
        return convert(batch)
    if not (isinstance(batch, Mapping | Sequence) or dataclasses.is_dataclass(type(batch))):
        return convert(batch) if _has(batch, "pin_memory") else batch
    if id(batch) in within:  # a reference back to an enclosing container
        return batch
    within |= {id(batch)}
    return _convert_items(batch, lambda item: convert_leaves(item, convert, within))


def _convert_items(container: Any, convert: Callable[[Any], Any]) -> Any:
    """Gives a container of the same type, or the same one if nothing in it has changed."""
    if isinstance(container, Mapping):
        before = dict(container.items())
    elif not isinstance(container, Sequence):
        before = _attributes(container)
    elif isinstance(container, str | bytes) or _ATOMS.issuperset(map(type, container)):
        return container
    else:
        before = dict(enumerate(container))
    after = {key: convert(item) for key, item in before.items()}
    if all(after[key] is item for key, item in before.items()):
        return container
    if isinstance(container, Mapping | Sequence):
        return _refilled(container, after if isinstance(container, Mapping) else [*after.values()])
    record = copy.copy(container)
    for name, item in after.items():
        object.__setattr__(record, name, item)
    return record


def _attributes(thing: Any) -> dict[Any, Any]:
    if not dataclasses.is_dataclass(thing):
        return dict(getattr(thing, "__dict__", {}))
    names = (field.name for field in dataclasses.fields(thing))
    return {name: getattr(thing, name) for name in names if hasattr(thing, name)}


def _unshared(container: Any) -> Any:
    """A copy to write to. A wrapper's shallow copy would write to the original's items."""
    clone = copy.copy(container)
    members = (member for kind in type(clone).__mro__ for member in vars(kind).values())
    slots = [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
    for name in [*getattr(clone, "__dict__", ()), *slots]:
        inner = getattr(clone, name, None) if isinstance(name, str) else None
        if isinstance(inner, MutableMapping | MutableSequence) and name != "__dict__":
            object.__setattr__(clone, name, copy.copy(inner))
    return clone


def _refilled(container: Any, items: dict[Any, Any] | list[Any]) -> Any:
    try:
        if not isinstance(container, MutableMapping | MutableSequence):
            return getattr(container, "_make", type(container))(items)
        converted = _unshared(container)
        for key, value in items.items() if isinstance(items, dict) else enumerate(items):
            converted[key] = value
        return converted
    except TypeError:
        return items


def pin(batch: Any) -> Any:
    """As the stock loader's pinning, which also gives a tensor that occurs twice two copies."""
    seen: dict[int, Any] = {}  # kept alive, so that no id is used twice
    within: set[int] = set()

    def part(thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            is_repeat = id(thing) in seen
            seen[id(thing)] = thing
            return thing.clone() if is_repeat else thing
        opens = isinstance(thing, Mapping | Sequence) or _has(thing, "pin_memory")
        if not opens or id(thing) in within:
            return thing
        within.add(id(thing))
        parted = _convert_items(thing, part)
        within.remove(id(thing))
        return parted

    try:
        return pin_memory(part(batch))
    finally:
        seen.clear()  # part refers to itself, and would keep the blocks until a collection
