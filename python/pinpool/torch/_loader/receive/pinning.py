"""Pinning a batch, beside the way in which the stock loader does."""

from collections.abc import Mapping, Sequence
from typing import Any

from pinpool.torch._memory.layout import has_plain_data, is_dense
from pinpool.torch._memory.storages import pinned_copy
from pinpool.torch._transfer import walk
from pinpool.torch._transfer.walk import ATOMS, is_tensor

_MIN_PARALLEL_ELEMENTS = 32768  # PyTorch copies fewer on the calling thread


def pins_itself(thing: Any) -> bool:
    """As PyTorch asks, so a wrapper's __getattr__ may give the method."""
    return type(thing) not in ATOMS and callable(getattr(thing, "pin_memory", None))


def _is_stocks_leaf(thing: Any) -> bool:
    return pins_itself(thing) or not isinstance(thing, Mapping | Sequence)


def stocks_leaves(batch: Any) -> dict[int, Any]:
    """Where the stock loader's pinning ends, by their ids. It looks at no attribute."""
    found: dict[int, Any] = {}
    seen: dict[int, Any] = {}  # kept alive, so that no id is used twice
    things = [batch]
    while things:
        if type(thing := things.pop()) in ATOMS or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if _is_stocks_leaf(thing):
            found[id(thing)] = thing
        else:
            things += walk.items_of(thing).values()
    return found


def _is_copyable(thing: Any) -> bool:
    return is_tensor(thing) and has_plain_data(thing) and is_dense(thing)


def _pin_leaf(leaf: Any) -> Any:
    is_large = is_tensor(leaf) and leaf.numel() >= _MIN_PARALLEL_ELEMENTS
    if is_large and _is_copyable(leaf) and not leaf.is_pinned():
        leaf = pinned_copy(leaf)
    return leaf.pin_memory()


def pin(batch: Any, *, is_ours: bool) -> Any:
    """It also pins the ordinary tensors among attributes, and follows cycles."""
    if (flat := walk.flat_contents(batch)) and all(map(is_tensor, flat)):
        return walk.with_flat_contents(batch, map(_pin_leaf, flat))
    reached = stocks_leaves(batch)

    def convert(leaf: Any) -> Any:
        return _pin_leaf(leaf) if id(leaf) in reached or _is_copyable(leaf) else leaf

    return walk.convert_leaves(batch, pins_itself, convert, is_ours=is_ours)


def clone_duplicates(batch: Any) -> Any:
    """The stock loader's pinning gives a tensor that occurs twice two copies."""
    return _cloned_if_seen(batch, {}, walk.walker_for(batch, is_ours=True))


def _cloned_if_seen(thing: Any, seen: dict[int, Any], walker: walk.Walker) -> Any:
    if is_tensor(thing):
        is_repeat = id(thing) in seen
        seen[id(thing)] = thing  # kept alive, so that no id is used twice
        if is_repeat:
            return pinned_copy(thing) if _is_copyable(thing) else thing.clone()
    elif pins_itself(thing) or not (type(thing) in ATOMS or _is_stocks_leaf(thing)):
        return walker.convert_contents(thing, lambda item: _cloned_if_seen(item, seen, walker))
    return thing


def with_lists_for_tuples(batch: Any) -> Any:
    """As older releases of PyTorch give them."""

    def convert(leaf: Any) -> Any:
        return with_lists_for_tuples([*leaf]) if type(leaf) is tuple else leaf

    def is_leaf(thing: Any) -> bool:
        return type(thing) is tuple or _is_stocks_leaf(thing)

    return walk.convert_leaves(batch, is_leaf, convert, is_ours=False)
