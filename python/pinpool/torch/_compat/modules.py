"""Knowing which tensors a module's to() is about to move, so that they can be copied together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_STOCK = (Module._apply, torch.nn.RNNBase._apply)


def _stock_subtrees(module: Module) -> list[Module]:
    """The largest in which nobody overrides _apply, and so nobody can keep a tensor back."""
    children = [*module.children()]
    below = [root for child in children for root in _stock_subtrees(child)]
    is_stock = type(module)._apply in _STOCK and "_apply" not in vars(module)
    return [module] if is_stock and [*map(id, below)] == [*map(id, children)] else below


def _converted_tensors(root: Module) -> list[Tensor]:
    """Without the buffers that record a gradient."""
    found: list[Tensor | None] = []
    for module in root.modules():
        for parameter in module._parameters.values():
            found += [] if parameter is None else [parameter, parameter.grad]
        found += [b for b in module._buffers.values() if b is not None and not b.requires_grad]
    return [tensor for tensor in found if tensor is not None]


def announcing_moves(
    module: Module, announce: Callable[[Callable[[], list[Tensor]] | None], None], work: Any
) -> Any:
    """Runs work. announce gets a way to list the tensors that move next, and then None."""

    def apply(root: Module, convert: Any, *arguments: Any, **keywords: Any) -> Any:
        del vars(root)["_apply"]
        is_uniform = getattr(convert, "__qualname__", "") == "Module.to.<locals>.convert"
        if is_uniform and not (arguments or keywords):
            announce(partial(_converted_tensors, root))
        try:
            return root._apply(convert, *arguments, **keywords)
        finally:
            announce(None)

    roots = _stock_subtrees(module)
    try:
        for root in roots:
            vars(root)["_apply"] = partial(apply, root)
        return work()
    finally:
        for root in roots:
            vars(root).pop("_apply", None)
