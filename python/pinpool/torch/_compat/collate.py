"""Reaching into PyTorch's collate functions."""

import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

# Gives a stack of the samples, or None to leave that to PyTorch.
Stack = Callable[[Sequence[Tensor]], Tensor | None]

# If PyTorch has moved it, the checks keep everything here from being called.
_stock: Any = getattr(getattr(data, "_utils", None), "collate", None)


def _is_stocks(function: object) -> bool:
    """A wrapper can copy a function's name and module, but not its globals."""
    return type(function) is FunctionType and function.__globals__ is vars(_stock)


def is_stock(collate: Any) -> bool:
    """Whether it is default_collate, with its own functions for tensors and what holds them."""
    kinds = (dict, list, tuple, Tensor, getattr(sys.modules.get("numpy"), "ndarray", Tensor))
    is_default = _is_stocks(collate) and collate.__name__ == "default_collate"
    return is_default and all(
        _is_stocks(function) or not any(issubclass(kind, registered) for kind in kinds)
        for registered, function in _stock.default_collate_fn_map.items()
    )


_OWN_FUNCTIONS = [*filter(_is_stocks, getattr(_stock, "default_collate_fn_map", {}).values())]


def makes_only_new_tensors() -> bool:
    """default_collate does, until the program registers a function with it."""
    return [*_stock.default_collate_fn_map.values()] == _OWN_FUNCTIONS


def _tried_first(stack: Stack) -> Callable[..., Any]:
    def collate_tensors(samples: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        if (batch := stack(samples)) is not None:
            return batch
        return _stock.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)

    return collate_tensors


def collate_with(stack: Stack, samples: list[Any]) -> Any:
    functions = {**_stock.default_collate_fn_map, Tensor: _tried_first(stack)}
    return _stock.collate(samples, collate_fn_map=functions)


def redirect_in_worker(allocate: Callable[[int], torch.UntypedStorage], stack: Stack) -> None:
    """There default_collate, and its copies in libraries, would stack into /dev/shm."""
    new_shared: Any = torch.UntypedStorage._new_shared

    def new_storage(size: int, *, device: Any = "cpu") -> Any:
        is_cpu = torch.device(device).type == "cpu"
        return allocate(size) if is_cpu else new_shared(size, device=device)

    torch.UntypedStorage._new_shared = staticmethod(new_storage)  # type: ignore[method-assign]
    if _stock.default_collate_fn_map.get(Tensor) is _stock.collate_tensor_fn:
        _stock.default_collate_fn_map[Tensor] = _tried_first(stack)
