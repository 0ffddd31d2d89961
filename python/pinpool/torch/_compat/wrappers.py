"""Tensors whose data is in other tensors: DTensor, ShardedTensor, and all that can be flattened."""

import copy
from typing import Any

import torch
from torch import Tensor


def _is_of(tensor: Tensor, module: str, name: str) -> bool:
    """It imports nothing."""
    kind = type(tensor)
    return kind.__name__ == name and kind.__module__ == f"torch.distributed.{module}"


def is_sharded(tensor: Tensor) -> bool:
    return _is_of(tensor, "_shard.sharded_tensor.api", "ShardedTensor")


def is_distributed(tensor: Tensor) -> bool:
    kind = type(tensor)
    return kind.__name__ == "DTensor" and kind.__module__.startswith("torch.distributed.tensor")


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """None if it does not show them."""
    if is_distributed(tensor):
        return [tensor._local_tensor]
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [shard.tensor for shard in tensor.local_shards()] if is_sharded(tensor) else None
    if _is_of(tensor, "_functional_collectives", "AsyncCollectiveTensor"):
        return [tensor.trigger_wait()]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, Tensor)]


def _placed(shard_metadata: Any, device: torch.device) -> Any:
    moved = copy.copy(shard_metadata)
    moved.placement = copy.copy(moved.placement)
    moved.placement._device = device
    return moved


def _with_shards(tensor: Any, inner: list[Tensor], device: torch.device) -> Tensor:
    """As its own cpu() gives, which would refuse pinned shards."""
    from torch.distributed._shard.sharding_spec.api import _infer_sharding_spec_from_shards_metadata

    metadata = copy.copy(tensor.metadata())
    metadata.shards_metadata = [_placed(each, device) for each in metadata.shards_metadata]
    metadata.tensor_properties = properties = copy.copy(metadata.tensor_properties)
    properties.pin_memory = False
    made: Any = Tensor._make_wrapper_subclass(
        type(tensor), metadata.size, dtype=properties.dtype, requires_grad=properties.requires_grad
    )
    made._metadata = metadata
    made._sharding_spec = _infer_sharding_spec_from_shards_metadata(metadata.shards_metadata)
    made._local_shards = [
        type(shard)(data.requires_grad_(properties.requires_grad), _placed(shard.metadata, device))
        for shard, data in zip(tensor.local_shards(), inner, strict=True)
    ]
    made._prepare_init(tensor._process_group)
    return made  # type: ignore[no-any-return]


def with_inner_tensors(tensor: Any, inner: list[Tensor], device: torch.device) -> Tensor:
    """Gives one like it around these, which are on that device. It needs no gradient."""
    if is_distributed(tensor):  # the way below would make its specification anew
        kind: Any = type(tensor)
        return kind.__new__(kind, inner[0], tensor._spec, requires_grad=False)  # type: ignore[no-any-return]
    if is_sharded(tensor):
        return _with_shards(tensor, inner, inner[0].device if inner else device)
    if _is_of(tensor, "_functional_collectives", "AsyncCollectiveTensor"):
        return inner[0]
    tensor = tensor.detach() if tensor.requires_grad else tensor
    names, context = tensor.__tensor_flatten__()
    parts, left = {name: getattr(tensor, name) for name in names}, iter(inner)
    parts = {name: next(left) if isinstance(part, Tensor) else part for name, part in parts.items()}
    made: Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return made if made.device.type == device.type else made.to(device)  # its context had a device
