"""The one walk over a tree or a batch. It has a stack of its own, so no tree is too deep."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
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

    def __init__(self, container: Any, number: int, first_leaf: int) -> None:
        super().__init__(container)
        self.places: list[Place] = []  # where it occurs
        self.number, self.first_leaf = number, first_leaf
        self.oldest = number + 1  # the lowest number that it leads back to, if that is lower
        self.has_no_leaves = self.is_changed = False
        self.result: Any = None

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
                if type(part) in atoms:
                    continue
                if is_leaf(part):
                    leaves.append(part)
                    places.append((node, index))
                elif child := known.get(id(part)):
                    if not child.has_no_leaves:
                        child.places.append((node, index))
                        node.oldest = min(node.oldest, child.number)
                elif enters(type(part)):
                    child = _Node(part, len(self._nodes) + len(stack), len(leaves))
                    known[id(part)] = child
                    child.places.append((node, index))
                    has_only_atoms = atoms.issuperset(map(type, child.parts))
                    stack.append((child, enumerate(() if has_only_atoms else child.parts)))
                    break
            else:
                if node is self._top:
                    return
                self._nodes.append(stack.pop()[0])
                stack[-1][0].oldest = min(stack[-1][0].oldest, node.oldest)
                node.has_no_leaves = len(leaves) == node.first_leaf and node.oldest >= node.number
                if not (once or node.has_no_leaves or node.oldest <= node.number):
                    del known[id(node.container)]

    def containers(self) -> list[tuple[Any, Place]]:
        """Each comes after those in it."""
        return [(node.container, node.places[0]) for node in self._nodes]

    def _set_leaves(self, results: Iterable[Any]) -> list[_Node]:
        """Gives the containers that change."""
        changed = []
        for (node, index), result in zip(self.places, results, strict=True):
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
