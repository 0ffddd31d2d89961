"""Waiting until no copy is running into tensors on the host."""

from collections.abc import Iterable
from pathlib import Path

import torch

from pinpool import _native, _pytorch
from pinpool._errors import BusyError, UnknownPointerError
from pinpool.torch._compat import cuda


def _address_of(tensor: torch.Tensor) -> int:
    try:
        has_data = tensor.is_cpu and type(tensor).__name__ != "FakeTensor" and tensor.numel()
        return tensor.data_ptr() if has_data else 0
    except (RuntimeError, ValueError):  # it has no storage, or none yet
        return 0


def _is_in_a_shared_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        if address < int(span.partition(b"-")[2], 16):
            return permissions.endswith(b"s")
    return False


def _is_pinned(tensor: torch.Tensor, address: int) -> bool:
    """A forked child cannot ask CUDA. But the driver's pinned memory is a shared mapping."""
    if cuda.was_in_use_before_fork():
        return not tensor.is_shared() and _is_in_a_shared_mapping(address)
    return torch.cuda.is_initialized() and tensor.is_pinned()


def wait_for(tensors: Iterable[torch.Tensor], *, in_any_memory: bool) -> None:
    """Covers the tensors in a pool's memory, and with the flag those in other pinned memory.

    Only the whole GPU can be waited for where the copies are unknown, as a graph's launches are.
    """
    has_unknown_copies = False
    for tensor in tensors:
        address = _address_of(tensor)
        try:
            _native.wait_for_uses(address, -1)
            has_unknown_copies |= _pytorch.has_no_shim and bool(address)
        except BusyError:
            has_unknown_copies = True
        except UnknownPointerError:
            if (in_any_memory or _pytorch.has_no_shim) and not has_unknown_copies:
                has_unknown_copies = _is_pinned(tensor, address)
    if has_unknown_copies:
        _pytorch.synchronize()
