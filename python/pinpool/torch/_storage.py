"""Storages for batches, whose memory stays for as long as they do.

share_memory_, and so any multiprocessing queue, moves a storage to new memory and drops the old,
from under its NumPy views. The stock loader's batches are shared already, and never move.
"""

import torch

from pinpool import _native


def _tied(storage: torch.UntypedStorage, owner: object) -> torch.UntypedStorage:
    vars(storage)["_pinpool_owner"] = owner
    return storage


def in_block(block: _native.Block) -> torch.UntypedStorage:
    return _tied(torch.frombuffer(block, dtype=torch.uint8).untyped_storage(), block)


def ordinary(size: int) -> torch.UntypedStorage:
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
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
