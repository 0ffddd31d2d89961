"""Parting a batch's structure from its data."""

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from pinpool.torch._compat.tensors import reduce_subclass
from pinpool.torch._loader.ipc import handles
from pinpool.torch._loader.ipc.format import MIN_BLOCK_BYTES
from pinpool.torch._memory.layout import has_plain_data, is_plain
from pinpool.torch._transfer.containers import ATOMS

_MIN_LONG_LIST = 16


def _is_large_array(thing: Any) -> bool:
    """That pickling would leave as a copy does: native, and open to writes."""
    numpy = sys.modules.get("numpy")
    return bool(
        numpy
        and type(thing) is numpy.ndarray
        and thing.nbytes >= MIN_BLOCK_BYTES
        and thing.dtype.isnative
        and (thing.flags.writeable or pickle.DEFAULT_PROTOCOL < 5)
        and not thing.dtype.hasobject
    )


def _is_item(thing: Any) -> bool:
    if isinstance(thing, torch.UntypedStorage):
        return thing.device.type == "cpu"
    return is_plain(thing) or handles.is_handle(thing)


class Pickled(ForkingPickler):
    """PyTorch's own reducers take odd tensors apart, down to their storages."""

    def __init__(self, batch: Any) -> None:
        super().__init__(output := io.BytesIO())
        self.items: list[Any] = []  # in the structure, its index stands for each
        self.references: dict[int, int] = {}  # how many each object has, by its id
        self.plain_data: dict[int, Tensor] = {}  # of the subclasses that have no other state
        self._seen: dict[int, tuple[Any, Any]] = {}  # kept alive, so no id is used twice
        self.dump(batch)
        self.structure = output.getvalue()

    def persistent_id(self, thing: Any) -> Any:
        kind = type(thing)
        if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, thing))):
            return None
        if (key := id(thing)) in self._seen:
            self.references[key] += 1
            return self._seen[key][1]
        name: Any = None
        if kind is list and len(thing) >= _MIN_LONG_LIST and ATOMS.issuperset(map(type, thing)):
            name = key, pickle.dumps(thing)  # which spares each element a call of this method
        elif _is_item(thing) or (kind not in self.dispatch_table and _is_large_array(thing)):
            name = len(self.items)
            self.items.append(thing)
        self._seen[key], self.references[key] = (thing, name), 1
        return name

    def reducer_override(self, thing: Any) -> Any:
        kind: Any = type(thing)
        if not isinstance(thing, Tensor) or kind in self.dispatch_table:
            return NotImplemented
        if kind.__reduce_ex__ is not Tensor.__reduce_ex__ or not has_plain_data(thing):
            return NotImplemented
        reduced, plain = reduce_subclass(thing)
        if plain is not None:
            self.plain_data[id(thing)] = plain
        return reduced
