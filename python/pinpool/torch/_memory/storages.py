"""Storages in blocks, and beside them. A block is freed when its storage lets go of it."""

import torch

from pinpool import _native
from pinpool.torch._allocator import shim


def _on(block: _native.Block, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(block, dtype=torch.uint8, count=size).untyped_storage()


def in_block(block: _native.Block, size: int, *, is_pinned: bool) -> torch.UntypedStorage:
    """As one from PyTorch's allocators. Pinned memory needs the shim to be listening."""
    storage = _on(block, size)
    shim.make_resizable(storage, is_pinned=is_pinned)
    return storage


def _tied(storage: torch.UntypedStorage, owner: object) -> torch.UntypedStorage:
    """As one that is shared already: it cannot be resized, and its NumPy views stay valid.

    share_memory_, and so any multiprocessing queue, would otherwise drop the memory under those.
    """
    vars(storage)["_pinpool_owner"] = owner
    return storage


def is_tied(storage: torch.UntypedStorage) -> bool:
    return "_pinpool_owner" in vars(storage)


def as_if_shared_in(block: _native.Block, size: int) -> torch.UntypedStorage:
    return _tied(_on(block, size), block)


def as_if_shared(size: int) -> torch.UntypedStorage:
    owner = torch.UntypedStorage(size, device="cpu")
    return _tied(owner[:], owner) if size else owner


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] = (),
    offset: int = 0,
) -> torch.Tensor:
    """Without strides it is contiguous. It is no view, which detach_ would refuse."""
    # In deterministic mode torch.empty fills, and cannot for the narrowest floats.
    kind = torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
    tensor = torch.empty(0, dtype=kind, device=storage.device)
    return (tensor if kind is dtype else tensor.view(dtype)).set_(storage, offset, shape, strides)
