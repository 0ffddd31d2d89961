"""Shortcuts for other libraries. If one of those changes, only the shortcut is lost."""

import copy
import dis
import sys
from collections import UserDict
from collections.abc import Callable, Iterable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from pinpool.torch._compat.tensors import WeakStorage


class _TorchWithZeros:
    def __init__(self, place: Callable[[Tensor], Tensor | None]) -> None:
        self._place = place

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = getattr(torch, name)
        return found

    def zeros(self, *shape: Any, **options: Any) -> Any:
        is_simple = options.keys() <= {"dtype", "device"}
        placed = self._place(torch.empty(*shape, **options)) if is_simple else None
        return torch.zeros(*shape, **options) if placed is None else placed.zero_()


def with_timms_zeros_placed(collate: Any, place: Callable[[Tensor], Tensor | None]) -> Any:
    """timm's collate functions fill torch.zeros. Any other function is returned as it is.

    This gives a copy that has its own torch, so no other code sees the change. place may give a
    tensor like its own, which must behave as any other.
    """
    is_function = type(collate) is FunctionType
    function = collate if is_function else type(collate).__call__
    if not (
        type(function) is FunctionType
        and function.__globals__.get("__name__", "").startswith("timm.data.")
        and function.__globals__.get("torch") is torch
        and all(step.opname != "STORE_GLOBAL" for step in dis.get_instructions(function))
    ):
        return collate
    names = {**function.__globals__, "torch": _TorchWithZeros(place)}
    ours = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    ours.__kwdefaults__ = function.__kwdefaults__
    return ours if is_function else MethodType(ours, collate)


def converts_as_tensor_does(kind: Any) -> bool:
    """Whether a subclass's pin_memory and to give one type, whether or not they must copy."""
    home = getattr(kind.__torch_function__, "__module__", None)
    return home in (Tensor.__torch_function__.__module__, "torchvision.tv_tensors._tv_tensor")


@cache
def is_transformers_dict(kind: type) -> bool:
    """Whether it is BatchEncoding or BatchFeature, and still treats its tensors as a dict does."""
    is_named = kind.__name__ in ("BatchEncoding", "BatchFeature") and issubclass(kind, UserDict)
    if not (is_named and kind.__module__.startswith("transformers.")):
        return False
    try:
        arrived = copy.deepcopy(kind({"x": torch.ones(1, device="cpu")}))
        original = WeakStorage.to(arrived["x"].untyped_storage())
        pinned = copy.copy(arrived)  # as the stock loader pins it
        pinned.update({key: value.clone() for key, value in arrived.items()})
        moves = arrived.to(torch.device("meta"))["x"].is_meta
        del arrived
        return moves and original.get() is None and not hasattr(pinned, "pin_memory")
    except Exception:  # unknown code can fail in any way
        return False


def forget_devices(copies: Iterable[Any]) -> None:
    """A TensorDict would believe that it is still on the GPU, and skip a move to there."""
    if kind := getattr(sys.modules.get("tensordict"), "TensorDictBase", None):
        for each in copies:
            if kind in type(each).__mro__:
                each.clear_device_()
