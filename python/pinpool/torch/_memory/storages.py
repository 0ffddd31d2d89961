"""Storages in blocks, and beside them. A block is freed when its storage lets go of it."""

import torch

from pinpool import _native
from pinpool.torch._allocator import shim
from pinpool.torch._compat.tensors import plain_view


def in_block(block: _native.Block, *, is_pinned: bool) -> torch.UntypedStorage:
    """As one from PyTorch's allocators. Pinned memory needs the shim to be listening."""
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
    shim.make_resizable(storage, is_pinned=is_pinned)
    return storage


def _tied(storage: torch.UntypedStorage, owner: object) -> torch.UntypedStorage:
    """As one that is shared already: it cannot be resized, and its NumPy views stay valid.

    share_memory_, and so any multiprocessing queue, would otherwise drop the memory under those.
    """
    vars(storage)["_pinpool_owner"] = owner
    return storage


def as_if_shared_in(block: _native.Block) -> torch.UntypedStorage:
    return _tied(torch.frombuffer(block, dtype=torch.uint8).untyped_storage(), block)


def as_if_shared(size: int) -> torch.UntypedStorage:
    owner = torch.UntypedStorage(size, device="cpu")
    return _tied(owner[:], owner) if size else owner


def pinned(size: int) -> torch.UntypedStorage:
    """In PyTorch's pinned memory."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Of one with plain, dense data. PyTorch's own copy would wake its whole thread pool."""
    source = plain_view(tensor)
    copy = torch.empty_like(source, pin_memory=True)
    _native.gather(copy.data_ptr(), [source.data_ptr()], source.nbytes)
    if type(tensor) is not torch.Tensor:
        copy = copy.as_subclass(type(tensor))
        vars(copy).update(vars(tensor))
    return copy


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] = (),
    offset: int = 0,
) -> torch.Tensor:
    """Without strides it is contiguous. It is no view, which detach_ would refuse."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
