"""The one walk over a tree or a batch. It has a stack of its own, so no tree is too deep."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from pinpool.torch._transfer.containers import ATOMS, Contents, base_of, is_container_type


def is_tensor(thing: Any) -> bool:
    return issubclass(type(thing), Tensor)


def flat_tensors(batch: Any) -> list[Tensor]:
    """Of a dict, list or tuple that has nothing else. A walk would slow a small batch."""
    kind = type(batch)
    parts = [*batch.values()] if kind is dict else [*batch] if kind in (list, tuple) else []
    return parts if {*map(type, parts)} == {Tensor} else []


def with_flat_tensors(batch: Any, tensors: list[Tensor]) -> Any:
    return dict(zip(batch, tensors, strict=True)) if type(batch) is dict else type(batch)(tensors)


Place = tuple["_Node", int]  # a container, and the index of one of its parts


class _Node(Contents):
    """One visit to a container."""

    def __init__(self, container: Any, number: int, found_before: int) -> None:
        super().__init__(container)
        self.places: list[Place] = []  # where it occurs
        self.number, self.found_before = number, found_before
        self.oldest = number + 1  # the lowest number that it leads back to, if that is lower
        self.has_no_leaves = self.is_changed = False
        self.result: Any = None
        # By the ids of a mapping's items: for each time that one occurs, its node or leaf's number.
        self.items: dict[int, list[_Node | int]] | None = None
        if self.first_echo < len(self.parts):
            self.items = {}
        self.echoes: dict[int, Iterator[_Node | int]] = {}  # the items that its parts may repeat

    def note(self, index: int, found: "_Node | int") -> None:
        if self.items is not None and index < self.first_echo and not self.wraps_dict:
            self.items.setdefault(id(self.parts[index]), []).append(found)

    def begin_attributes(self) -> None:
        """An attribute that holds an item gets the item's result, in the same order."""
        self.echoes = {key: cycle(each) for key, each in (self.items or {}).items()} | self.echoes

    def become(self, result: Any) -> None:
        self.result = result
        for node, index in self.places:
            node.parts[index] = result


def path_to(place: Place) -> str:
    """Such as ['ema'].shadow."""
    labels, (node, index) = [], place
    while node.places:
        labels.append(node.label(index))
        node, index = node.places[0]
    return "".join(reversed(labels))


def _refers_weakly(root: Any, container: Any) -> bool:
    """Looks into any object, but not far."""
    wanted, level = {*map(id, weakref.getweakrefs(container))}, [root]
    for _ in range(8 if wanted else 0):
        data = (e for e in level[:9999] if not isinstance(e, type | FunctionType | ModuleType))
        level = gc.get_referents(*data)
        if not wanted.isdisjoint(map(id, level)):
            return True
    return False


class Tree:
    """leaves has what is_leaf accepts, in order, once for each time that it occurs.

    A container that occurs twice is walked twice, unless it lies on a cycle, or once is set.
    any_object: it enters every object of a Python class, and not only containers.
    atoms: the types about which is_leaf is not asked.
    """

    def __init__(
        self,
        root: Any,
        is_leaf: Callable[[Any], bool],
        *,
        once: bool = False,
        any_object: bool = False,
        atoms: frozenset[type] = ATOMS,
    ) -> None:
        self.leaves: list[Any] = []
        self.places: list[Place] = []  # of the leaves
        self._root, self._top = root, _Node([root], 0, 0)
        self._nodes: list[_Node] = []  # each after its contents
        self._echoes: list[tuple[Place, int]] = []  # further places of leaves, by their numbers
        self._found = 0  # leaves, and repeats of items
        self._walk(is_leaf, base_of if any_object else is_container_type, atoms, once=once)

    def _walk(
        self,
        is_leaf: Callable[[Any], bool],
        enters: Callable[[type], Any],
        atoms: frozenset[type],
        *,
        once: bool,
    ) -> None:
        leaves, places = self.leaves, self.places
        known: dict[int, _Node] = {}
        stack: list[tuple[_Node, Iterator[tuple[int, Any]]]]
        stack = [(self._top, enumerate(self._top.parts))]
        while True:
            node, parts = stack[-1]
            for index, part in parts:
                if index == node.first_echo:
                    node.begin_attributes()
                if type(part) in atoms:
                    continue
                if id(part) in node.echoes:
                    self._echo((node, index), next(node.echoes[id(part)]))
                    self._found += 1
                elif is_leaf(part):
                    if node.items is not None:
                        node.note(index, len(leaves))
                    leaves.append(part)
                    self._found += 1
                    places.append((node, index))
                elif child := known.get(id(part)):
                    self._echo((node, index), child)
                    if not child.has_no_leaves:
                        node.oldest = min(node.oldest, child.number)
                elif enters(type(part)):
                    child = known[id(part)] = self._enter((node, index), len(stack))
                    has_only_atoms = atoms.issuperset(map(type, child.parts))
                    stack.append((child, enumerate(() if has_only_atoms else child.parts)))
                    break
            else:
                if node is self._top:
                    return
                self._nodes.append(stack.pop()[0])
                stack[-1][0].oldest = min(stack[-1][0].oldest, node.oldest)
                node.has_no_leaves = self._found == node.found_before and node.oldest >= node.number
                if not (once or node.has_no_leaves or node.oldest <= node.number):
                    del known[id(node.container)]

    def _enter(self, place: Place, depth: int) -> _Node:
        node, index = place
        child = _Node(node.parts[index], len(self._nodes) + depth, self._found)
        child.places.append(place)
        child.echoes = node.echoes
        node.note(index, child)
        if node.wraps_dict and index == 0 and node.items is not None:
            child.items = node.items
        return child

    def _echo(self, place: Place, found: "_Node | int") -> None:
        """That place gets the result of a leaf or a container that was found earlier."""
        if isinstance(found, int):
            self._echoes.append((place, found))
        elif not found.has_no_leaves:
            found.places.append(place)

    def containers(self) -> list[tuple[Any, Place]]:
        """Each comes after those in it."""
        return [(node.container, node.places[0]) for node in self._nodes]

    def _set_leaves(self, results: Iterable[Any]) -> list[_Node]:
        """Gives the containers that change."""
        changed, results = [], [*results]
        echoes = [(place, results[number]) for place, number in self._echoes]
        for (node, index), result in [*zip(self.places, results, strict=True), *echoes]:
            if node.parts[index] is not result:
                node.parts[index] = result
                changed.append(node)
        while changed:
            if not (node := changed.pop()).is_changed:
                node.is_changed = True
                changed += [parent for parent, _ in node.places]
        return [node for node in self._nodes if node.is_changed]

    def with_leaves(self, results: Iterable[Any], *, keeps_weak_references: bool = False) -> Any:
        """Gives the tree with these in place of its leaves. Call it once.

        A container in which something changes is made anew, and any other is the original.
        keeps_weak_references: one to which the tree refers weakly changes in place.
        """
        changed = self._set_leaves(results)
        tuples = deque(node for node in changed if node.base is tuple)
        for node in changed:
            if node.base is tuple:
                node.become(node)  # until its items exist
            elif keeps_weak_references and _refers_weakly(self._root, node.container):
                node.become(node.container)
            else:
                node.become(node.new_empty())
        while tuples:
            if _Node in map(type, (node := tuples.popleft()).parts):
                tuples.append(node)
            else:
                node.become(node.new_tuple())
        for node in changed:
            node.fill(node.result)
        return self._top.parts[0]
