"""Which of a batch's tensors can be made where they belong, with no way for a program to tell.

That is so if pinning or moving is sure to replace the tensor by a copy, and nothing else in the
batch refers to it. Anything in doubt is left to PyTorch's own code, or to the object's.
"""

import dataclasses
import sys
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from pinpool.torch._compat.libraries import converts_as_tensor_does, is_transformers_dict
from pinpool.torch._memory import layout
from pinpool.torch._transfer import walk
from pinpool.torch._transfer.containers import ATOMS, attributes_of

_OWN_CODE = """
    to pin_memory __getattr__ __setattr__ __getstate__ __setstate__ __reduce__ __reduce_ex__
"""


@cache
def _inherits(kind: type, base: type) -> bool:
    return all(getattr(kind, name, None) is getattr(base, name, None) for name in _OWN_CODE.split())


@cache
def _is_plain_sequence(kind: type) -> bool:
    is_named_tuple = kind.__bases__ == (tuple,) and "_fields" in vars(kind)
    return kind in (list, tuple, deque) or (is_named_tuple and _inherits(kind, tuple))


@cache
def _is_plain_dataclass(kind: Any) -> bool:
    is_record = dataclasses.is_dataclass(kind) and not issubclass(kind, Mapping | Sequence)  # type: ignore[arg-type]
    return is_record and not hasattr(kind, "__slots__") and _inherits(kind, object)


def _holds_no_tensor(thing: Any) -> bool:
    if isinstance(thing, type | FunctionType | BuiltinFunctionType | torch.dtype | torch.Size):
        return not hasattr(thing, "pin_memory")
    numpy = sys.modules.get("numpy")
    if numpy and (type(thing) is numpy.ndarray or isinstance(thing, numpy.number | numpy.bool_)):
        return not thing.dtype.hasobject
    return False


class Survey:
    """moves: the batch goes to a GPU, and otherwise it is pinned.

    references has the number of references to each object in the batch's pickle, and plain_data the
    data of the subclasses that have no other state; both by id.
    """

    def __init__(
        self, batch: Any, references: dict[int, int], plain_data: dict[int, Tensor], *, moves: bool
    ) -> None:
        self.direct: set[int] = set()  # the ids of plain tensors
        self.is_simple = True
        self.first_left: str | None = None  # what the first part is that others must pin or move
        self._references, self._plain_data, self._moves = references, plain_data, moves
        walk.Tree(batch, self._stops_at, atoms=ATOMS - {range})  # which pinning makes a list

    def _is_understood(self, container: Any) -> bool:
        """The walk enters attributes, and pinning does not."""
        kind: type = type(container)
        if kind in (dict, defaultdict) or _is_plain_sequence(kind):
            return True
        if kind in (OrderedDict, UserDict):
            return [*attributes_of(container)] == ["data"] * (kind is UserDict)
        return self._moves and _is_plain_dataclass(kind)

    def _stops_at(self, thing: Any) -> bool:
        kind: type = type(thing)
        references = self._references.get(id(thing), int(kind is tuple))  # of atoms, if not there
        if references != 1 and not _holds_no_tensor(thing):
            cause = " that occurs twice" if kind in (Tensor, dict, list, tuple) else ""
            self._leave(thing, f"an object of type {kind.__name__}{cause}")
        elif isinstance(thing, Tensor):
            self._look_at_tensor(thing)
        elif self._is_understood(thing):
            return False
        elif is_transformers_dict(kind) and self._references.get(id(thing.data)) == 1:
            self.is_simple = False
            for tensor in filter(walk.is_tensor, thing.data.values()):
                self._stops_at(tensor)
        elif not _holds_no_tensor(thing):
            self._leave(thing, f"an object of type {kind.__name__}")
        return True

    def _look_at_tensor(self, tensor: Tensor) -> None:
        plain: Tensor | None = tensor
        if (kind := type(tensor)) is not Tensor:
            self.is_simple = False
            keeps_type = _inherits(kind, Tensor) and converts_as_tensor_does(kind)
            plain = self._plain_data.get(id(tensor)) if keeps_type else None
        if plain is None or not layout.has_plain_data(plain):
            self._leave(tensor, f"a {kind.__name__} that has more to it than its bytes")
        # Pinning keeps a view's gaps and overlaps. A move closes them, which can take more room.
        elif not (layout.is_dense(plain) or (self._moves and plain.nbytes <= layout.span(plain))):
            self._leave(tensor, "a view with gaps or overlaps")
        else:
            self.direct.add(id(plain))

    def _leave(self, thing: Any, what: str) -> None:
        self.is_simple = False
        kind = type(thing)
        is_entered = hasattr(kind, "pin_memory") or issubclass(kind, Mapping | Sequence)
        is_moved = self._moves and (hasattr(kind, "to") or dataclasses.is_dataclass(kind))
        if (is_entered or is_moved) and kind is not range:
            self.first_left = self.first_left or what
