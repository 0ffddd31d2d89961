"""Snapshots. copy.deepcopy makes them, and is handed a pinned copy in place of each tensor."""

import copy
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode

from pinpool._errors import Error, InvalidError
from pinpool.torch._compat import tensors, wrappers
from pinpool.torch._compat.libraries import forget_devices
from pinpool.torch._memory.waiting import tensors_within, wait_for
from pinpool.torch._transfer import containers, moves, walk

_COPYING = ("__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__")
_READ_NO_DATA = {"__get__", "detach", "requires_grad_", "dim", "numel", "size", "stride"}
_CPU = torch.device("cpu")
_download = partial(moves.download_pinned, is_snapshot=True)

Memo = dict[Any, Any]


@cache
def _has_own_copying(kind: type) -> bool:
    """Then only its own code knows which of its parts are copied."""
    base = containers.base_of(kind)
    return not base or any(getattr(kind, n, None) is not getattr(base, n, None) for n in _COPYING)


def _is_copied_whole(thing: object) -> bool:
    kind: type = type(thing)
    return _has_own_copying(kind)


def _is_compiled(thing: object) -> bool:
    kind: type = type(thing)
    return not containers.base_of(kind)


def _has_data(tensor: Tensor) -> bool:
    return wrappers.is_sharded(tensor) or not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


def _is_copied_ahead(thing: Any) -> bool:
    if type(thing) is Tensor:
        return not thing.is_meta
    usual = (Tensor.__deepcopy__, Parameter.__deepcopy__)
    return walk.is_tensor(thing) and type(thing).__deepcopy__ in usual and _has_data(thing)


def _data_of(tensor: Tensor) -> Tensor:
    is_direct = type(tensor) in moves.PLAIN_TYPES or wrappers.is_wrapper(tensor)
    return tensor if is_direct else tensors.plain_view(tensor)


def _is_parameter(tensor: Tensor) -> bool:
    """deepcopy takes only the data of one, and unties that."""
    return type(tensor).__deepcopy__ is Parameter.__deepcopy__


def _like(source: Tensor, data: Tensor) -> Tensor:
    kind: Any = type(source)
    if kind is not Tensor:
        if wrappers.is_sharded(source):  # it is complete, and warns at each question
            return data
        if _is_parameter(source):
            return kind(data, source.requires_grad)  # type: ignore[no-any-return]
        if type(data) is not kind and not wrappers.is_wrapper(source):
            data = tensors.of_type(kind, data)
    return data.requires_grad_() if source.requires_grad else data


class _Copier(TorchFunctionMode):
    """Sees the tensors that an object's own code copies, and any that it reads too early."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[Tensor] = []

    def start(self, sources: list[Tensor]) -> list[Tensor]:
        """Gives tensors of the same types, without their attributes and gradients."""
        data, groups = sources, [0] * len(sources)
        if {*map(type, sources)} != {Tensor}:  # the GPU is idle until the copies begin
            data = [*map(_data_of, sources)]
            groups = [id(each) if _is_parameter(each) else 0 for each in sources]
        with torch.no_grad():
            copies = [*map(_like, sources, moves.move_all(data, groups, _CPU, _download))]
        self.copies += copies
        return copies

    def copy_the_rest(self, source: Tensor, made: Tensor, memo: Memo) -> None:
        if _is_parameter(source) or type(made) is not type(source) or wrappers.is_sharded(source):
            return
        if source.is_leaf and source.grad is not None:
            grad = source.grad
            with self:
                grad = copy.deepcopy(grad, memo)
            made.grad = grad
        if vars(source) or not (type(source) is Tensor or wrappers.is_distributed(source)):
            tensors.drop_cached_attributes(source)
            present = containers.attributes_of(made)
            for name, value in containers.attributes_of(source).items():
                if name not in present:
                    with self:
                        containers.set_attributes(made, [(name, copy.deepcopy(value, memo))])

    def pin_what_is_left(self, container: Any) -> Any:
        """A container's own code may have copied on the GPU, as a TensorDict's does."""
        tree = walk.Tree(
            container, lambda thing: type(thing) is Tensor and thing.is_cuda, once=True
        )
        left = {id(leaf): leaf for leaf in tree.leaves}
        copies = dict(zip(left, self.start([*left.values()]), strict=True))
        return tree.with_leaves([copies[id(leaf)] for leaf in tree.leaves])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__deepcopy__ and _has_data(args[0]):
            source, memo = args
            memo[id(source)] = made = self.start([source])[0]
            self.copy_the_rest(source, made, memo)
            return made
        is_clone = func in (Tensor.clone, torch.clone) and len(args) == 1 and args[0].is_cuda
        if is_clone and {*kwargs.values()} <= {torch.preserve_format}:  # as in Parameter's
            made = self.start([args[0]])[0]
            self.copy_the_rest(args[0], made, {})
            return made
        if getattr(func, "__name__", "") not in _READ_NO_DATA:
            wait_for(walk.Tree((args, kwargs), walk.is_tensor).leaves, in_any_memory=False)
        return func(*args, **kwargs)


def _deepcopy(thing: Any, memo: Memo) -> None:
    if id(thing) in memo:
        return
    if type(thing) is MappingProxyType:  # which deepcopy refuses
        memo[id(thing)] = MappingProxyType(copy.deepcopy(dict(thing), memo))
    else:
        containers.keep_own_namespace(thing, copy.deepcopy(thing, memo))


def _culprit(thing: Any) -> tuple[str, Any]:
    """The first object of compiled code in it that cannot be copied, and the way there."""
    inside = walk.Tree(thing, _is_compiled, once=True, any_object=True)
    for leaf, place in zip(inside.leaves, inside.places, strict=True):
        try:
            walk.is_tensor(leaf) or copy.copy(leaf)
        except TypeError:
            return walk.path_to(place), leaf
    return "", thing


def _naming(thing: Any, place: walk.Place, work: Callable[..., object], *arguments: Any) -> None:
    try:
        work(thing, *arguments)
    except (Error, MemoryError):
        raise
    except Exception as error:
        way, part = _culprit(thing)
        if type(part).__name__ not in str(error):  # its owner may leave that out
            way, part = "", thing
        what = f"tree{walk.path_to(place)}{way}, of type {type(part).__name__}"
        raise InvalidError(f"a snapshot cannot copy {what}: {error}") from error


def _wait_for_hidden(copies: Iterable[Tensor], snapshot: Any) -> None:
    """wait cannot find a tensor that only compiled code holds, such as NumPy's."""
    found = tensors_within(snapshot)
    identities = {*map(id, found)}
    if missing := [each for each in copies if id(each) not in identities]:
        known = {part.data_ptr() for each in found for part in tensors.tensors_with_data(each)}
        parts = (part for each in missing for part in tensors.tensors_with_data(each))
        wait_for((part for part in parts if part.data_ptr() not in known), in_any_memory=False)


def take_snapshot(root: Any) -> Any:
    """It copies from the leaves up, so that deepcopy never goes deep, and an error has a place."""
    tree = walk.Tree(root, _is_copied_whole, once=True, any_object=True)
    leaves = [*zip(tree.leaves, tree.places, strict=True)]
    for leaf, place in leaves[:]:
        if isinstance(leaf, Module) and not hasattr(leaf, "__deepcopy__"):
            leaves += [(tensor, place) for tensor in (*leaf.parameters(), *leaf.buffers())]
    ahead = {id(leaf): (leaf, place) for leaf, place in leaves if _is_copied_ahead(leaf)}
    copier = _Copier()
    try:
        memo = dict(zip(ahead, copier.start([leaf for leaf, _ in ahead.values()]), strict=True))
    except (NotImplementedError, TypeError):  # from a tensor of some rare kind
        for source, place in ahead.values():
            _naming(source, place, lambda tensor: copier.start([tensor]))
        raise
    for source, place in ahead.values():
        _naming(source, place, copier.copy_the_rest, memo[id(source)], memo)
    for leaf, place in leaves:
        if id(leaf) not in memo:
            with copier:
                _naming(leaf, place, _deepcopy, memo)
            if id(leaf) in memo and containers.is_container(leaf):
                memo[id(leaf)] = copier.pin_what_is_left(memo[id(leaf)])
    with copier:
        for container, place in tree.containers():
            _naming(container, place, _deepcopy, memo)
        snapshot = copy.deepcopy(root, memo)
    if len(copier.copies) > len(ahead) or not all(id(leaf) in ahead for leaf in tree.leaves):
        _wait_for_hidden(copier.copies, snapshot)
    forget_devices(memo.values())
    return snapshot
