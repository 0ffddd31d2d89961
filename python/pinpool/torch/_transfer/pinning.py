"""Having PyTorch pin from the default pool, with or without install()."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pinpool.torch._allocator import shim
from pinpool.torch._compat import tensors
from pinpool.torch._memory.forks import keep_for_children
from pinpool.torch._transfer import walk

_Tree = TypeVar("_Tree")


def from_the_pool(pin: Callable[[], _Tree]) -> _Tree:
    """With no shim, or no room, the tree's tensors are in PyTorch's own pinned memory."""
    tree, was_served = shim.serve_during(pin)
    if not was_served:
        keep_for_children(*walk.Tree(tree, walk.is_tensor, once=True).leaves)
    return tree


def pin_as_stock(batch: _Tree) -> _Tree:
    """By the stock loader's own function."""
    return from_the_pool(partial(tensors.pin_as_stock, batch))  # type: ignore[no-any-return]
