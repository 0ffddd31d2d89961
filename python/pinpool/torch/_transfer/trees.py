"""Trees of tensors, and modules, between the host and a GPU."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, MappingView
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from pinpool.torch._compat.modes import uncompiled
from pinpool.torch._memory.waiting import tensors_within, wait_for
from pinpool.torch._transfer import moves, walk
from pinpool.torch._transfer.containers import is_container
from pinpool.torch._transfer.own_moves import has_to, move_by_own_to
from pinpool.torch._transfer.snapshots import take_snapshot

Tree = TypeVar("Tree")


def _move_tensors(tensors: list[Tensor], device: torch.device, move: moves.Move) -> list[Tensor]:
    """As _move_leaves, but the groups are worked out only if two tensors share an address."""
    repeats: dict[int, Iterator[int]] = defaultdict(count)
    return moves.move_all(tensors, (next(repeats[id(each)]) for each in tensors), device, move)


def _move_leaves(leaves: list[Any], device: torch.device, move: moves.Move) -> list[Any]:
    """A leaf that occurs again is moved again, in the next group, unless it is a Parameter."""
    if {*map(type, leaves)} == {Tensor}:
        return _move_tensors(leaves, device, move)
    firsts: dict[int, int] = {}
    repeats: Counter[int] = Counter()
    together: dict[int, int] = {}  # the group of each, by its index
    alone, same = [], {}
    for index, leaf in enumerate(leaves):
        group = 0
        if (first := firsts.setdefault(id(leaf), index)) != index:
            if isinstance(leaf, Parameter):
                same[index] = first
                continue
            group = repeats[first] = repeats[first] + 1
        if type(leaf) is Tensor or moves.can_move(leaf):
            together[index] = group
        else:
            alone.append(index)
    moved = moves.move_all([leaves[index] for index in together], together.values(), device, move)
    results = dict(zip(together, moved, strict=True))
    results |= {index: move_by_own_to(leaves[index], device, move) for index in alone}
    return [results[same.get(index, index)] for index in range(len(leaves))]


def _move_tree(root: Any, device: torch.device, move: moves.Move) -> Any:
    if flat := walk.flat_tensors(root):
        moved = _move_tensors(flat, device, move)
        return root if all(map(operator.is_, flat, moved)) else walk.with_flat_tensors(root, moved)
    tree = walk.Tree(root, has_to)
    return tree.with_leaves(_move_leaves(tree.leaves, device, move))


def _pin_tree(root: Any) -> Any:
    """A container's own to() may do nothing if it is on the host already."""
    cpu, move = torch.device("cpu"), partial(moves.download_pinned, is_snapshot=False)

    def pin_items(container: object) -> Any:
        if not is_container(container):
            return container
        items = walk.Tree(container, walk.is_tensor)
        return items.with_leaves(_move_leaves(items.leaves, cpu, move))

    tree = walk.Tree(root, has_to)
    return tree.with_leaves(map(pin_items, _move_leaves(tree.leaves, cpu, move)))


@uncompiled
def to_device(tree: Tree, device: torch.device | str | int = "cuda") -> Tree:
    """Returns the tree with each tensor as .to(device) gives it, but copies them all at once.

    A tree is a tensor, or nested mappings, sequences, named tuples and dataclasses. A module, or
    any object that has a method to, is moved by that. The results are for the current stream, and
    the sources may change at once. Raises what .to() would, and CudaError if a copy fails.

    >>> batch = pinpool.torch.to_device({"images": images, "labels": labels})
    """
    target = torch.device(device)
    return _move_tree(tree, target, partial(moves.upload, device=target))  # type: ignore[no-any-return]


@uncompiled
def to_host(tree: Tree, *, pin_memory: bool = False, non_blocking: bool = False) -> Tree:
    """Returns the tree with each tensor on the CPU, after the current stream's earlier work.

    With pin_memory they are pinned, or it raises BudgetError. With non_blocking too it takes a
    snapshot: a deep copy, which returns while the GPU fills it. Call wait before reading that.
    InvalidError names a part that cannot be copied.

    >>> snapshot = pinpool.torch.to_host(model.state_dict(), pin_memory=True, non_blocking=True)
    """
    if pin_memory:
        return take_snapshot(tree) if non_blocking else _pin_tree(tree)  # type: ignore[no-any-return]
    return _move_tree(tree, torch.device("cpu"), moves.download)  # type: ignore[no-any-return]


@uncompiled
def wait(tree: object) -> None:
    """Returns when the tree's tensors on the host have their data, from to_host or from copy_.

    Raises ForkedError in a child that was forked during a copy, and CudaError if CUDA has failed.

    >>> pinpool.torch.wait(snapshot); torch.save(snapshot, "checkpoint.pt")
    """
    parts = list(tree) if isinstance(tree, MappingView | Iterator) else tree  # type: ignore[arg-type]
    wait_for(tensors_within(parts), in_any_memory=True)
