"""Walking the containers of a tree, or of a batch."""

import copy
import dataclasses
import gc
import operator
import weakref
from collections import UserDict, UserString, defaultdict
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from contextlib import suppress
from functools import cache, partial
from itertools import cycle
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch

ATOMS = frozenset({int, float, bool, str, bytes, bytearray, range, type(None)})
_BUILTIN_CONTAINERS = frozenset({dict, list, tuple})

_CODE = (type, FunctionType, ModuleType)

IsLeaf = Callable[[Any], bool]
Convert = Callable[[Any], Any]


def has_method(thing: Any, name: str) -> bool:
    return callable(getattr(type(thing), name, None))


def _is_container(thing: Any) -> bool:
    kind = type(thing)
    return kind in _BUILTIN_CONTAINERS or (
        kind not in ATOMS
        and (isinstance(thing, Mapping | Sequence) or dataclasses.is_dataclass(kind))
    )


def is_tensor(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor)


def moves_itself(thing: Any) -> bool:
    """For a loader: whatever has a method named to, or is no container and has pin_memory."""
    return has_method(thing, "to") or (has_method(thing, "pin_memory") and not _is_container(thing))


def call_to(thing: Any, device: torch.device, *, non_blocking: bool) -> Any:
    """No signature tells whether it takes non_blocking: one with **kwargs may pass them on."""
    try:
        result = thing.to(device, non_blocking=non_blocking)
    except TypeError as error:
        if "keyword argument" not in str(error) and "non_blocking" not in str(error):
            raise
        result = thing.to(device)
    return thing if result is None else result  # it has moved in place


def find(tree: Any, is_leaf: IsLeaf) -> dict[int, Any]:
    """Gives a tree's leaves, in order, each once, by their ids."""
    found: dict[int, Any] = {}
    _find([tree], is_leaf, found, {})
    return found


# Not a closure: one that calls itself would keep the tensors until the next garbage collection.
def _find(
    things: Iterable[Any], is_leaf: IsLeaf, found: dict[int, Any], seen: dict[int, Any]
) -> None:
    for thing in things:
        if is_leaf(thing):
            found[id(thing)] = thing
        elif _is_container(thing) and id(thing) not in seen:
            seen[id(thing)] = thing  # kept alive, so that no id is used twice
            _find([*items_of(thing).values(), *_attributes(thing).values()], is_leaf, found, seen)


def flat_contents(batch: Any) -> list[Any]:
    """Of a dict, list or tuple, and otherwise none. A walk costs a small batch a sixth more."""
    if type(batch) is dict:
        return [*batch.values()]
    return [*batch] if type(batch) in _BUILTIN_CONTAINERS else []


def with_flat_contents(batch: Any, contents: Iterable[Any]) -> Any:
    if type(batch) is dict:
        return dict(zip(batch, contents, strict=True))
    return type(batch)(contents)


def bytes_in(thing: Any, depth: int = 8) -> int:
    """Of the tensors in the usual containers. Reading any other might run a user's code."""
    if isinstance(thing, torch.Tensor):
        is_sized = thing.layout is torch.strided and not torch.nn.parameter.is_lazy(thing)
        return thing.nbytes if is_sized else 0
    thing = thing.data if isinstance(thing, UserDict) else thing
    if depth == 0 or not isinstance(thing, dict | list | tuple):
        return 0
    contents = dict.values(thing) if isinstance(thing, dict) else thing
    return sum([bytes_in(each, depth - 1) for each in contents if type(each) not in ATOMS])


def replace(
    tree: Any, is_leaf: IsLeaf, known: dict[int, Any], convert: Convert, *, copies_all: bool = False
) -> Any:
    """Replaces the leaves: by what is known for their ids, or else by converting them.

    copies_all: the result shares no container that can change.
    """
    return _replace(is_leaf, convert, Walker(known, _writable_copy, copies_all=copies_all), tree)


def convert_leaves(batch: Any, is_leaf: IsLeaf, convert: Convert) -> Any:
    """A container that the batch refers to weakly changes in place, or the reference would die."""

    def target(container: Any) -> Any:
        in_place = type(container) not in _BUILTIN_CONTAINERS and _refers_weakly(batch, container)
        return container if in_place else _writable_copy(container)

    return _replace(is_leaf, convert, Walker({}, target), batch)


def _refers_weakly(batch: Any, container: Any) -> bool:
    """Looks into any object, but not far."""
    wanted, level = {*map(id, weakref.getweakrefs(container))}, [batch]
    for _ in range(8 if wanted else 0):
        level = gc.get_referents(*[each for each in level[:9999] if not isinstance(each, _CODE)])
        if not wanted.isdisjoint(map(id, level)):
            return True
    return False


def _replace(is_leaf: IsLeaf, convert: Convert, walker: "Walker", thing: Any) -> Any:
    if is_leaf(thing):
        return walker.known[id(thing)] if id(thing) in walker.known else convert(thing)
    if _is_container(thing):
        return walker.convert_contents(thing, partial(_replace, is_leaf, convert, walker))
    return thing


def _differ(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return any(map(operator.is_not, before.values(), after.values()))


class Walker:
    """A container that occurs twice is converted twice, unless it leads to a cycle."""

    def __init__(self, known: dict[int, Any], target: Convert, *, copies_all: bool = False) -> None:
        self.known = known  # results, by the ids of things that are kept alive
        self._target = target  # gives what takes a container's converted contents
        self._copies_all = copies_all
        self._again: dict[int, Iterator[Any]] = {}
        self._open: set[int] = set()
        self._cyclic: dict[int, tuple[Any, Any]] = {}  # the original stays, so its id is not reused
        self._back_references = 0

    def _converted(self, things: dict[Any, Any], convert: Convert) -> dict[Any, Any]:
        known, again = self.known, self._again
        if again:
            return {
                k: next(again[id(v)]) if id(v) in again else convert(v) for k, v in things.items()
            }
        return {k: known[id(v)] if id(v) in known else convert(v) for k, v in things.items()}

    def _converted_attributes(
        self,
        attributes: dict[str, Any],
        convert: Convert,
        before: Iterable[Any],
        after: Iterable[Any],
    ) -> dict[str, Any]:
        """They may hold the items again, which then get the same results, in the same order."""
        results = defaultdict(list)
        for item, result in zip(before, after, strict=True):
            results[id(item)].append(result)
        outer = self._again
        self._again = {**{key: cycle(each) for key, each in results.items()}, **outer}
        converted = self._converted(attributes, convert)
        self._again = outer
        return converted

    def convert_contents(self, container: Any, convert: Convert) -> Any:
        """Gives a container of the same type, or the same one if nothing in it has changed."""
        identity = id(container)
        if identity in self._open and identity not in self._cyclic:
            self._cyclic[identity] = container, self._target(container)
        if identity in self._cyclic:
            self._back_references += 1
            return self._cyclic[identity][1]

        items, attributes = items_of(container), _attributes(container)
        back_references = self._back_references
        self._open.add(identity)
        new_items, new_attributes = self._converted(items, convert), attributes
        if attributes:
            new_attributes = self._converted_attributes(
                attributes, convert, items.values(), new_items.values()
            )
        self._open.remove(identity)

        if identity in self._cyclic:
            converted = _filled(self._cyclic[identity][1], new_items, new_attributes)
        elif not (_differ(items, new_items) or _differ(attributes, new_attributes)):
            converted = self._target(container) if self._copies_all else container
        elif type(container) is dict:
            converted = new_items
        else:
            converted = _filled(self._target(container), new_items, new_attributes)
        if self._back_references > back_references:
            self._cyclic[identity] = container, converted
        return converted


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, Mapping):
        return dict(container.items())
    if not isinstance(container, Sequence) or isinstance(container, str | bytes | UserString):
        return {}
    return {} if ATOMS.issuperset(map(type, container)) else dict(enumerate(container))


@cache
def _slots_of(kind: type) -> list[str]:
    """Only those of __slots__: a built-in type's members are no part of its contents."""
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def _own_attributes(thing: Any) -> dict[str, Any]:
    namespace = getattr(thing, "__dict__", {})
    found = {} if namespace is thing else dict(namespace)
    kind: type = type(thing)
    for name in _slots_of(kind):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(thing, name)  # __getattr__ might give an item
    return found


def _attributes(container: Any) -> dict[str, Any]:
    if type(container) in _BUILTIN_CONTAINERS or isinstance(container, Sequence):
        return {}
    return _own_attributes(container)


def _writable_copy(container: Any) -> Any:
    """One that cannot be written to is given as it is."""
    if not isinstance(container, Mapping | Sequence):
        return copy.copy(container)
    if not isinstance(container, MutableMapping | MutableSequence):
        return container
    try:
        return _unshared(container, {})
    except TypeError:
        return dict(container) if isinstance(container, Mapping) else list(container)


def _unshared(container: Any, copies: dict[int, Any]) -> Any:
    """A wrapper's shallow copy would write to the original's items."""
    if id(container) in copies:
        return copies[id(container)][1]
    clone = copy.copy(container)
    copies[id(container)] = container, clone
    if getattr(container, "__dict__", None) is container:  # its items are its attributes
        object.__setattr__(clone, "__dict__", clone)
        return clone
    for name, inner in _own_attributes(clone).items():
        if isinstance(inner, MutableMapping | MutableSequence) and _has_attribute(clone, name):
            object.__setattr__(clone, name, _unshared(inner, copies))
    return clone


def _has_attribute(thing: Any, name: Any) -> bool:
    """Its __dict__ may be a property that lists its items."""
    try:
        object.__getattribute__(thing, name)
    except (AttributeError, TypeError):
        return False
    return True


def _with_items(target: Any, items: dict[Any, Any]) -> Any:
    plain = items if isinstance(target, Mapping) else [*items.values()]
    try:
        if not isinstance(target, MutableMapping | MutableSequence):
            make: Any = getattr(target, "_make", type(target))
            return make(plain)
        for key, item in items.items():
            target[key] = item
    except TypeError:
        return plain
    return target


def _filled(target: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if isinstance(target, Mapping | Sequence):
        target = _with_items(target, items)
    if attributes and type(target) not in _BUILTIN_CONTAINERS:
        present = _own_attributes(target)
        for name, value in attributes.items():
            if name not in present or present[name] is not value:
                object.__setattr__(target, name, value)
    return target
