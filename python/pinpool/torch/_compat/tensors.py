"""Tensors, modules and their pickles, where PyTorch has no public name for what we need."""

import pickle
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils import data

from pinpool.torch._compat.wrappers import inner_tensors


def storage_id(storage: torch.UntypedStorage) -> int:
    """The address of its StorageImpl."""
    return int(storage._cdata)


class WeakStorage(int):
    """PyTorch's own weak pointer. In older releases Python's weak references to a storage crash."""

    # It runs no Python code, in which a signal handler's exception would be lost.
    __del__ = property(partial(partial, getattr(torch.UntypedStorage, "_free_weak_ref", int)))

    @classmethod
    def to(cls, storage: Any) -> "WeakStorage":
        return cls(storage._weak_ref())

    def get(self) -> torch.UntypedStorage | None:
        found: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(self)
        return found


def shared_descriptor(storage: torch.UntypedStorage) -> int | None:
    """Of one in shared memory. A mapped file has none, and nor has one that is shared by name."""
    try:
        descriptor: int = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError as error:
        if "shared file descriptor" not in str(error):  # a signal handler's, say
            raise
        return None
    return descriptor if descriptor >= 0 else None


def has_tensors(storage: torch.UntypedStorage) -> bool:
    return bool(torch._C._storage_Use_Count(storage_id(storage)) > 1)


def version_of(tensor: Tensor) -> int | None:
    """It grows with each write. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def plain_view(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def of_type(kind: type[Tensor], plain: Tensor) -> Tensor:
    """Unlike as_subclass it gives no view."""
    return Tensor._make_subclass(kind, plain)


def drop_cached_attributes(tensor: Tensor) -> None:
    """Those that PyTorch keeps on a wrapper, and that cannot be copied."""
    tensor._clear_non_serializable_cached_data()


def tensors_with_data(tensor: Tensor) -> list[Tensor]:
    """The strided CPU tensors that hold its bytes: itself, or a wrapper's or a sparse one's."""
    parts: Any
    if (inner := inner_tensors(tensor)) is not None:
        return [part for each in inner for part in tensors_with_data(each)]
    if not tensor.is_cpu or type(tensor).__name__ == "FakeTensor" or is_lazy(tensor):
        return []
    if tensor.layout is torch.sparse_coo:
        parts = tensor._indices(), tensor._values()
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    else:
        parts = [tensor]
    try:
        return [part for part in parts if part.numel() and part.data_ptr()]
    except RuntimeError as error:
        if "data pointer" not in str(error):  # a signal handler's, say
            raise
        return []


def is_traced() -> bool:
    """Whether something must see each operation: a tracer, a transform, or a graph's capture."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def pin_as_stock(batch: Any) -> Any:
    return data._utils.pin_memory.pin_memory(batch)


@cache
def pins_tuples_as_lists() -> bool:
    """Older releases do."""
    return type(pin_as_stock((0,))) is list


def reduce_subclass(tensor: Tensor) -> tuple[Any, Tensor | None]:
    """Its data goes as a plain tensor. That is given too, if the subclass has no other state."""
    reduced: Any = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced, None
    (_, new_type, _, state), plain = reduced[1], plain_view(tensor)
    return (reduced[0], (_itself, new_type, (plain,), state)), None if state else plain


def _itself(thing: Any) -> Any:
    return thing


def wrap_error(where: str) -> Any:
    """Of the exception that is being handled. Its reraise() raises it as the stock loader does."""
    return torch._utils.ExceptionWrapper(where=where)


def reduce_if_workers_error(thing: Any) -> Any:
    """An exception's class goes apart, since the trainer may be unable to name it."""
    if type(thing) is not torch._utils.ExceptionWrapper:
        return NotImplemented
    kind = b""
    with suppress(pickle.PicklingError, AttributeError):  # it is local to a function
        kind = pickle.dumps(thing.exc_type)
    return _rebuild_error, ({**vars(thing), "exc_type": RuntimeError}, kind)


def _rebuild_error(fields: dict[str, Any], kind: bytes) -> Any:
    """If it stays a RuntimeError, its traceback still names its class."""
    wrapper = object.__new__(torch._utils.ExceptionWrapper)
    vars(wrapper).update(fields)
    if kind:
        with suppress(ImportError, AttributeError):
            wrapper.exc_type = pickle.loads(kind)
    return wrapper
