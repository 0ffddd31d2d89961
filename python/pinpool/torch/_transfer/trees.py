"""Trees of tensors, and modules, between the host and a GPU."""

from collections.abc import Callable, Iterator, MappingView
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from pinpool.torch._compat import tensors
from pinpool.torch._memory.waiting import wait_for
from pinpool.torch._transfer import moves, walk

Tree = TypeVar("Tree")


def _tensors_of(module: Module) -> Iterator[Tensor]:
    for parameter in module.parameters(recurse=False):
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad
    yield from (buffer for buffer in module.buffers(recurse=False) if not buffer.requires_grad)


def _movable_tensors(module: Module, found: dict[int, Tensor]) -> dict[int, Tensor]:
    found.update(
        (id(tensor), tensor)
        for tensor in _tensors_of(module)
        if type(tensor) in (Tensor, torch.nn.Parameter)
    )
    for child in module.children():
        if tensors.converts_all_its_tensors(child):
            _movable_tensors(child, found)
    return found


def _move_module(module: Module, device: torch.device, move: moves.Move) -> Module:
    """The module's own to() runs, with its checks and its bookkeeping, and finds the work done."""

    def prepare() -> Callable[[Tensor], Tensor]:
        sources = _movable_tensors(module, {})
        with torch.no_grad():
            results = moves.move_all(sources.values(), move)
        wait_for(results.values(), in_any_memory=False)  # the module's own code may read them
        return lambda tensor: results[id(tensor)] if id(tensor) in sources else tensor

    tensors.move_module(module, device, prepare)
    return module


def _move_tree(
    tree: Any, device: torch.device, move: moves.Move, *, copies_all: bool = False
) -> Any:
    # A PackedSequence keeps one of its tensors on the CPU.
    kinds = (Tensor, Module) if device.type == "cpu" else (Tensor, Module, PackedSequence)

    def is_leaf(thing: Any) -> bool:
        return isinstance(thing, kinds)

    leaves = walk.find(tree, is_leaf)
    results = moves.move_all([leaf for leaf in leaves.values() if isinstance(leaf, Tensor)], move)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # its container makes a new one for each access
            return moves.move_all([leaf], move)[id(leaf)]
        return _move_module(leaf, device, move) if isinstance(leaf, Module) else leaf.to(device)

    return walk.replace(tree, is_leaf, results, convert, copies_all=copies_all)


def to_device(tree: Tree, device: torch.device | str | int = "cuda") -> Tree:
    """Returns the tree with each tensor as .to(device) gives it, but copies them all at once.

    A tree is a tensor, or nested mappings, sequences, named tuples and dataclasses. A module is
    moved in place. The results are for the current stream, and the sources may change at once.
    Raises what .to() would, and CudaError if a copy fails.

    >>> batch = pinpool.torch.to_device({"images": images, "labels": labels})
    """
    target = torch.device(device)
    return _move_tree(tree, target, partial(moves.upload, device=target))  # type: ignore[no-any-return]


def to_host(tree: Tree, *, pin_memory: bool = False, non_blocking: bool = False) -> Tree:
    """Returns the tree with each tensor on the CPU, after the current stream's earlier work.

    With pin_memory they are pinned, or it raises BudgetError. With non_blocking too it takes a
    snapshot, and returns while the copies run: call wait before reading.

    >>> snapshot = pinpool.torch.to_host(model.state_dict(), pin_memory=True, non_blocking=True)
    """
    is_snapshot = pin_memory and non_blocking
    move = partial(moves.download_pinned, is_snapshot=is_snapshot) if pin_memory else moves.download
    return _move_tree(tree, torch.device("cpu"), move, copies_all=is_snapshot)  # type: ignore[no-any-return]


def wait(tree: object) -> None:
    """Returns when the tree's tensors on the host have their data, from to_host or from copy_.

    Raises ForkedError in a child that was forked during a copy, and CudaError if CUDA has failed.

    >>> pinpool.torch.wait(snapshot); torch.save(snapshot, "checkpoint.pt")
    """
    found: list[Tensor] = []
    parts = list(tree) if isinstance(tree, MappingView | Iterator) else tree  # type: ignore[arg-type]
    for leaf in walk.find(parts, lambda thing: isinstance(thing, Tensor | Module)).values():
        is_module = isinstance(leaf, Module)
        found += chain.from_iterable(map(_tensors_of, leaf.modules())) if is_module else [leaf]
    wait_for(found, in_any_memory=True)
