"""Moving an object by its own to(), while pinpool makes the copies that it asks for."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from pinpool.torch._compat.modules import announcing_moves
from pinpool.torch._transfer import moves

_DEVICE_OF = {Tensor.to: None, Tensor.cpu: "cpu", Tensor.cuda: "cuda"}


def has_to(thing: Any) -> bool:
    return callable(getattr(type(thing), "to", None))


def _result(thing: Any, moved: Any) -> Any:
    return thing if moved is None else moved  # it has moved in place


def call_to(thing: Any, device: torch.device, *, non_blocking: bool) -> Any:
    """No signature tells whether it takes non_blocking: one with **kwargs may pass them on."""
    try:
        return _result(thing, thing.to(device, non_blocking=non_blocking))
    except TypeError as error:
        if "keyword argument" not in str(error) and "non_blocking" not in str(error):
            raise
    return _result(thing, thing.to(device))


def _with_index(device: torch.device) -> torch.device:
    lacks_index = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if lacks_index else device


def only_moves(
    func: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: torch.device
) -> bool:
    """Whether a call of to, cpu or cuda takes its tensor to that device, and changes nothing."""
    source, *how = args
    if kwargs.get("copy") or [*map(type, how)].count(bool) > 1:
        return False
    neutral = {*map(id, (None, False, True, source.dtype, torch.preserve_format))}
    named = [each for each in (*how, *kwargs.values()) if id(each) not in neutral]
    place, *others = named or [_DEVICE_OF[func]]
    if others or type(place) not in (torch.device, str, int):
        return False
    return _with_index(torch.device(place)) == _with_index(device)


class _MovingMode(TorchFunctionMode):
    def __init__(self, device: torch.device, move: moves.Move) -> None:
        super().__init__()
        self._device, self._move = device, move
        self._list_next: Callable[[], list[Tensor]] | None = None
        self._ready: dict[int, tuple[Tensor, Tensor]] = {}  # sources and results, by the former

    def announce(self, list_next: Callable[[], list[Tensor]] | None) -> None:
        self._list_next = list_next
        self._ready.clear()

    def _move_ahead(self, tensors: list[Tensor]) -> None:
        """As to() does, it parts two tensors on one memory."""
        with torch.no_grad():
            sources = [*{id(each): each for each in filter(moves.can_move, tensors)}.values()]
            results = moves.move_all(sources, count(), self._device, self._move)
        self._ready = {id(pair[0]): pair for pair in zip(sources, results, strict=True)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _DEVICE_OF or not moves.can_move(args[0]):
            return func(*args, **kwargs)
        # What is asked for a subtree's first tensor will be asked for the rest.
        list_next, self._list_next = self._list_next, None
        if not only_moves(func, args, kwargs, self._device):
            return func(*args, **kwargs)
        if list_next:
            self._move_ahead(list_next())
        if ready := self._ready.pop(id(args[0]), None):
            return ready[1]
        return moves.move_all([args[0]], count(), self._device, self._move)[0]


def move_by_own_to(thing: Any, device: torch.device, move: moves.Move) -> Any:
    with _MovingMode(device, move) as mode:
        work = partial(thing.to, device)
        is_module = isinstance(thing, Module)
        return _result(thing, announcing_moves(thing, mode.announce, work) if is_module else work())
