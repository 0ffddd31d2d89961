"""Waiting until no copy is running into tensors on the host."""

import gc
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from types import FunctionType, ModuleType
from typing import cast

import torch

from pinpool import _native, _pytorch
from pinpool._errors import BusyError, ForkedError, UnknownPointerError
from pinpool.torch._compat import cuda
from pinpool.torch._compat.tensors import tensors_with_data

_CODE = (type, FunctionType, ModuleType)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _is_in_a_shared_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        if address < int(span.partition(b"-")[2], 16):
            return permissions.endswith(b"s")
    return False


def _is_pinned(tensor: torch.Tensor) -> bool:
    """A forked child cannot ask CUDA. PyTorch pins shared mappings, unless told to register."""
    if not cuda.was_in_use_before_fork():
        return torch.cuda.is_initialized() and tensor.is_pinned()
    settings = os.getenv("PYTORCH_ALLOC_CONF", "") + os.getenv("PYTORCH_CUDA_ALLOC_CONF", "")
    registers = "host_register:True" in settings.replace(" ", "")
    if registers or _is_in_a_shared_mapping(tensor.data_ptr()):
        raise ForkedError(
            "this tensor is not in pinpool's memory and may be pinned, so a forked child cannot "
            "tell whether it has its data; wait before the fork, and not after it"
        )
    return False


def tensors_within(root: object) -> list[torch.Tensor]:
    """Those that the garbage collector reaches from it, not through code; and their gradients."""
    found: list[torch.Tensor] = []
    seen: dict[int, object] = {}
    level = [root]
    while level:
        new = {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in seen}
        seen |= new
        data = [each for each in new.values() if not issubclass(type(each), _CODE)]
        level = gc.get_referents(*data)
        for each in data:
            if torch.Tensor in type(each).__mro__:
                found.append(tensor := cast(torch.Tensor, each))
                if type(tensor) in _PLAIN_TYPES and tensor.is_leaf:
                    level.append(tensor.grad)
            elif torch.jit.ScriptModule in type(each).__mro__:
                level += cast(torch.nn.Module, each).state_dict().values()
    return found


def wait_for(tensors: Iterable[torch.Tensor], *, in_any_memory: bool) -> None:
    """Covers a pool's memory and snapshots, and with the flag any pinned memory.

    Only the whole GPU can be waited for where the copies are unknown, as a graph's launches are.
    """
    has_unknown_copies = has_others = False
    for tensor in chain.from_iterable(map(tensors_with_data, tensors)):
        try:
            _native.wait_for_uses(tensor.data_ptr(), -1)
            has_unknown_copies |= in_any_memory and _pytorch.has_no_shim
        except BusyError:
            has_unknown_copies = True
        except UnknownPointerError:
            has_others = True
            has_unknown_copies = has_unknown_copies or (in_any_memory and _is_pinned(tensor))
    if has_unknown_copies:
        _pytorch.synchronize()
    elif has_others and not in_any_memory:
        _pytorch.wait_for_recorded()
