"""Moving many tensors at once, with the results of .to(). What is not plain bytes goes by that."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pinpool import _native, _pytorch
from pinpool._interop import entered, packed_words
from pinpool._pool import pool_for
from pinpool.torch._allocator import shim
from pinpool.torch._compat import cuda, wrappers
from pinpool.torch._compat.tensors import is_traced
from pinpool.torch._memory.blocks import new_blocks, tensor_in
from pinpool.torch._memory.forks import keep_for_children
from pinpool.torch._memory.layout import is_dense
from pinpool.torch._memory.waiting import wait_for
from pinpool.torch._transfer.pinning import from_the_pool

# A tensor's address is 0 unless its bytes, type, shape and strides are all that there is to it.
Move = Callable[[list[Tensor], list[int]], list[Tensor]]
_Wrapper = tuple[Tensor, list[Tensor], list[Any]]  # with its inner tensors, and their _Wrappers

_STRIDED = torch.strided
# Neither quantized nor complex: to know that saves two questions.
_COMMON_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8})
_is_cpu, _nbytes = operator.attrgetter("is_cpu"), operator.attrgetter("nbytes")
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def _plain_addresses(tensors: list[Tensor]) -> list[int]:
    has_grad = torch.is_grad_enabled()
    return [
        tensor.data_ptr()
        if type(tensor) in PLAIN_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is _STRIDED
        and (tensor.dtype in _COMMON_DTYPES or not (tensor.is_quantized or tensor.is_conj()))
        and not (tensor.is_nested or tensor.is_neg() or (has_grad and tensor.requires_grad))
        else 0
        for tensor in tensors
    ]


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _move_unwrapped(tensors: list[Tensor], groups: Iterable[int], move: Move) -> list[Tensor]:
    addresses = [0] * len(tensors) if is_traced() else _plain_addresses(tensors)
    if len({*addresses}) == len(addresses):
        return move(tensors, addresses)
    ties: dict[int, int] = {}  # to the index of the first that is the same view
    by_address: dict[tuple[int, int], int] = {}
    by_layout: dict[tuple[object, ...], int] = {}  # only of those that share an address
    for index, (tensor, address, group) in enumerate(zip(tensors, addresses, groups, strict=False)):
        if address and (first := by_address.setdefault((address, group), index)) != index:
            by_layout.setdefault((group, *_layout(tensors[first])), first)
            if (first := by_layout.setdefault((group, *_layout(tensor)), index)) != index:
                ties[index] = first
    is_first = [index not in ties for index in range(len(tensors))]
    results = move([*compress(tensors, is_first)], [*compress(addresses, is_first)])
    for index, first in ties.items():
        has_stayed = results[first] is tensors[first]
        results.insert(index, tensors[index] if has_stayed else results[first].detach())
    return results


def _inner(tensor: Tensor) -> list[Tensor] | None:
    if type(tensor) in PLAIN_TYPES or (inner := wrappers.inner_tensors(tensor)) is None:
        return None
    return inner if wrappers.is_sharded(tensor) or not tensor.is_nested else None


def _unwrap(tensor: Tensor, parts: list[Tensor]) -> _Wrapper | None:
    """Adds to parts the tensors that hold its data."""
    if (inner := _inner(tensor)) is None:
        parts.append(tensor)
        return None
    return tensor, inner, [_unwrap(each, parts) for each in inner]


def _rewrap(wrapper: _Wrapper | None, results: Iterator[Tensor], device: torch.device) -> Tensor:
    if wrapper is None:
        return next(results)
    tensor, inner, below = wrapper
    moved = [_rewrap(each, results, device) for each in below]
    has_stayed = inner and all(map(operator.is_, inner, moved))
    return tensor if has_stayed else wrappers.with_inner_tensors(tensor, moved, device)


def can_move(thing: Any) -> bool:
    """Anything else needs its own to(): for its code, or to record a gradient."""
    kind = type(thing)
    if kind in PLAIN_TYPES or wrappers.is_sharded(thing):
        return True
    if kind.to is not Tensor.to:
        return False
    is_watched = is_traced() or (thing.requires_grad and torch.is_grad_enabled())
    return not (is_watched and wrappers.is_wrapper(thing))


def move_all(
    tensors: list[Tensor], groups: Iterable[int], device: torch.device, move: Move
) -> list[Tensor]:
    """Those of one group that are the same view are copied once, and their results share memory.

    A wrapper's inner tensors move with the rest. Its gradient does not flow back.
    """
    if PLAIN_TYPES.issuperset(map(type, tensors)):
        return _move_unwrapped(tensors, groups, move)
    parts: list[Tensor] = []
    parts_groups: list[int] = []
    shapes = []
    for tensor, group in zip(tensors, groups, strict=False):
        shapes.append(_unwrap(tensor, parts))
        parts_groups += [group] * (len(parts) - len(parts_groups))
    results = iter(_move_unwrapped(parts, parts_groups, move))
    return [_rewrap(each, results, device) for each in shapes]


def _upload_dense(tensors: list[Tensor], addresses: list[int], index: int | None) -> list[Tensor]:
    """It makes a pass for each step, since a loop in Python would cost more than small copies."""
    current = torch.cuda.current_device()  # with no GPU, this raises what .to() would
    gpu = current if index is None else index
    results = cuda.on_gpu(gpu, cuda.empty_like_each, tensors)
    copies = [0] * (3 * len(results))
    copies[0::3] = map(Tensor.data_ptr, results)
    copies[1::3] = addresses
    copies[2::3] = map(_nbytes, tensors)
    pool, stream = pool_for(pinned=True), cuda.current_handle(gpu)
    cuda.on_gpu(gpu, _native.upload_batch, pool, packed_words(copies), False, stream)
    return results


def upload(tensors: list[Tensor], addresses: list[int], device: torch.device) -> list[Tensor]:
    if device.type != "cuda" or not any(addresses):
        return [tensor.to(device) for tensor in tensors]
    if all(addresses) and all(map(_is_cpu, tensors)) and all(map(Tensor.is_contiguous, tensors)):
        return _upload_dense(tensors, addresses, device.index)
    are_dense = [
        address and tensor.is_cpu and is_dense(tensor)
        for tensor, address in zip(tensors, addresses, strict=True)
    ]
    others = [None if each else t.to(device) for t, each in zip(tensors, are_dense, strict=True)]
    dense = [*compress(tensors, are_dense)], [*compress(addresses, are_dense)]
    uploaded = iter(_upload_dense(*dense, device.index) if any(are_dense) else ())
    return [next(uploaded) if result is None else result for result in others]


def _run_downloads(copies: dict[int, list[int]], *, is_async: bool) -> None:
    for device, words in copies.items():
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            _native.download_batch(pool_for(pinned=True), packed_words(words), is_async, stream)


def _wait_for_snapshots(tensors: list[Tensor]) -> None:
    wait_for(filter(_is_cpu, tensors), in_any_memory=False)


def download(tensors: list[Tensor], addresses: list[int]) -> list[Tensor]:
    _wait_for_snapshots(tensors)
    results = []
    copies: dict[int, list[int]] = defaultdict(list)
    for tensor, address in zip(tensors, addresses, strict=True):
        if address and tensor.is_cuda and is_dense(tensor):
            result = torch.empty_like(tensor, device="cpu")
            copies[tensor.get_device()] += [result.data_ptr(), address, tensor.nbytes]
        else:
            result = tensor.to("cpu")
        results.append(result)
    _run_downloads(copies, is_async=False)
    return results


def _pinned_by_pytorch(tensor: Tensor, *, is_snapshot: bool) -> Tensor:
    host = tensor.to("cpu", copy=is_snapshot)
    if host.is_quantized or host.is_mkldnn or torch.nn.parameter.is_lazy(host):
        return host
    try:
        return from_the_pool(host.pin_memory)
    except (NotImplementedError, TypeError):  # as for some layouts, and some wrappers
        return host


def download_pinned(
    tensors: list[Tensor], addresses: list[int], *, is_snapshot: bool
) -> list[Tensor]:
    """What has to wait for the GPU comes first, and what needs only the CPU comes last."""
    _wait_for_snapshots(tensors)
    results = [*tensors]
    indexes, sizes, devices = [], [], []
    for index, (tensor, address) in enumerate(zip(tensors, addresses, strict=True)):
        device = tensor.get_device() if address else -1
        if not address or not (size := tensor.nbytes):
            results[index] = _pinned_by_pytorch(tensor, is_snapshot=is_snapshot)
        elif is_snapshot or device >= 0 or not tensor.is_pinned():
            if not is_dense(tensor):
                results[index], device = tensor.to("cpu", copy=True), -1
            indexes.append(index)
            sizes.append(size)
            devices.append(device)
    if not indexes:
        return results
    if not shim.listen():
        for index in indexes:
            pinned = torch.empty_like(results[index], device="cpu", pin_memory=True)
            keep_for_children(pinned)
            results[index] = pinned.copy_(results[index], non_blocking=is_snapshot)
        for device in {*devices} - {-1}:  # for wait
            with entered(torch.cuda.current_stream(device)) as stream:
                _pytorch.keep_while_used(None, stream, pool_for(pinned=False))
        return results
    # Memory is pinned under the current device's context, which must not be a new one.
    with torch.cuda.device(max(devices)):
        blocks = new_blocks(pool_for(pinned=True), sizes)
    copies: dict[int, list[int]] = defaultdict(list)
    for index, size, device, block in zip(indexes, sizes, devices, blocks, strict=True):
        if device >= 0:
            copies[device] += block.address, addresses[index], size
    _run_downloads(copies, is_async=True)
    for index, device, block in zip(indexes, devices, blocks, strict=True):
        pinned = tensor_in(block, results[index])
        results[index] = pinned if device >= 0 else pinned.copy_(results[index])
    if not is_snapshot:
        for block in blocks:
            _native.wait_for_uses(block.address, -1)
    return results
