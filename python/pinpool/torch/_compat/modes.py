"""The modes that a thread of PyTorch's can be in."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def any_is_on() -> bool:
    """Whether a tensor that is made now could differ from one that a new thread makes."""
    return bool(
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    )


def uncompiled(function: _Function) -> _Function:
    """torch.compiler.disable, without the seconds that importing the compiler takes.

    The compiler passes over the wrapper, since that has no tensor and does not name torch.
    """
    disabled: list[Callable[..., Any]] = []
    modules = sys.modules  # a destructor may call it after Python has cleared this module

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not disabled:
            if not (disable := getattr(modules.get("torch._dynamo"), "disable", None)):
                return function(*arguments, **keywords)
            disabled.append(disable(function))
        return disabled[0](*arguments, **keywords)

    return cast(_Function, call)
