"""Pinned tensors in a pool's blocks, which may be dropped while PyTorch is copying them."""

from collections.abc import Sequence

import torch

from pinpool import _native
from pinpool._errors import InvalidError
from pinpool._interop import packed_words
from pinpool._pool import Pool, is_pinning, pool_for
from pinpool.torch._allocator import shim
from pinpool.torch._memory import storages
from pinpool.torch._memory.forks import keep_for_children


def new_blocks(pool: Pool, sizes: list[int]) -> Sequence[_native.Block]:
    """It needs the shim to be listening, if the pool pins."""
    has_gpu = torch.cuda.is_available() and is_pinning(pool)
    if has_gpu:
        torch.cuda.init()  # until then PyTorch calls nothing pinned
        shim.watch_streams(sum(sizes))
    blocks = _native.alloc_batch(pool, packed_words(sizes))
    if has_gpu and torch.cuda.is_current_stream_capturing():
        for block in blocks:  # a kernel may read them at each replay
            _native.record(block.address, torch.cuda.current_stream().cuda_stream)
    return blocks


def tensor_in(block: _native.Block, like: torch.Tensor, *, is_pinned: bool = True) -> torch.Tensor:
    """like is dense, and of the block's size."""
    storage = storages.in_block(block, like.nbytes, is_pinned=is_pinned)
    tensor = storages.tensor_on(storage, like.dtype, like.shape, like.stride())
    if any(names := getattr(like, "names", ())):
        tensor.rename_(*names)
    return tensor


def empty(
    shape: int | Sequence[int], dtype: torch.dtype | None = None, *, pool: Pool | None = None
) -> torch.Tensor:
    """Returns torch.empty(shape, dtype=dtype, pin_memory=True), from pool or the default pool.

    With no shim it is PyTorch's own. Raises InvalidError for a bad shape or a quantized dtype, and
    BudgetError if there is no room.

    >>> on_gpu = pinpool.torch.empty((256, 1024)).normal_().to("cuda", non_blocking=True)
    """
    try:
        like = torch.empty(shape, dtype=dtype, device="meta")
    except RuntimeError as error:
        raise InvalidError(f"there is no plain tensor of shape {shape} and type {dtype}") from error
    if like.is_quantized:
        raise InvalidError(f"{dtype} is not a type of plain bytes")
    pool = pool or pool_for(pinned=True)
    if not like.nbytes or (not shim.listen() and is_pinning(pool)):
        can_pin = is_pinning(pool) and (like.nbytes > 0 or torch.cuda.is_available())
        keep_for_children(tensor := torch.empty_like(like, device="cpu", pin_memory=can_pin))
        return tensor
    return tensor_in(new_blocks(pool, [like.nbytes])[0], like, is_pinned=is_pinning(pool))
