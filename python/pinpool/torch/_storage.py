"""Tensors as plain bytes, and storages whose memory stays for as long as they do.

share_memory_, and so any multiprocessing queue, moves a storage to new memory and drops the old,
from under its NumPy views. The stock loader's batches are shared already, and never move.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch

from pinpool import _native

_MIN_DIRECT_BYTES = 64 << 10
_NAMES = ["names"] if hasattr(torch.Tensor, "names") else []
_traits = attrgetter("dtype", "shape", "is_cpu", "layout", "requires_grad", *_NAMES)


def has_plain_data(tensor: torch.Tensor) -> bool:
    """Whether its bytes, type, shape and strides are all that there is to its data."""
    if type(tensor) is not torch.Tensor:
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or torch.nn.parameter.is_lazy(tensor):
            return False
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or any(getattr(tensor, "names", ())))
    )


def is_plain(thing: object) -> bool:
    return type(thing) is torch.Tensor and has_plain_data(thing)


def are_plain_contiguous_and_alike(tensors: Sequence[torch.Tensor]) -> bool:
    """A pass for each question takes half the time of is_plain for each tensor."""
    kind = torch.Tensor
    return (
        {*map(type, tensors)} == {kind}
        and has_plain_data(tensors[0])
        and not any(map(attrgetter("is_nested"), tensors))  # which have no shape
        and [*map(_traits, tensors)].count(_traits(tensors[0])) == len(tensors)
        and not (any(map(kind.is_conj, tensors)) or any(map(kind.is_neg, tensors)))
        and all(map(kind.is_contiguous, tensors))
    )


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill its bytes, in whatever order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def is_large_and_pinned(tensor: torch.Tensor) -> bool:
    """Then a copy of its own, straight to the GPU, costs less than packing it with others."""
    return tensor.nbytes >= _MIN_DIRECT_BYTES and tensor.is_pinned()


def _tied(storage: torch.UntypedStorage, owner: object) -> torch.UntypedStorage:
    vars(storage)["_pinpool_owner"] = owner
    return storage


def in_block(block: _native.Block) -> torch.UntypedStorage:
    return _tied(torch.frombuffer(block, dtype=torch.uint8).untyped_storage(), block)


def ordinary(size: int) -> torch.UntypedStorage:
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
