"""Seeded trees of tensors, for comparing moves and snapshots with PyTorch's own."""

import dataclasses
from collections import OrderedDict, UserDict, UserString, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType

import torch

Pair = namedtuple("Pair", "first second")
DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]
TO_HOST = [{}, {"non_blocking": True}, {"pin_memory": True}]
SNAPSHOT = {"pin_memory": True, "non_blocking": True}


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


class Marked(torch.Tensor):
    pass


def random_tensor(draw):
    shape = [draw.choice([1, 2, 3, 17, 40] * 4 + [0]) for _ in range(draw.randrange(4))]
    if draw.random() < 0.03:
        shape = [3, 5, 211, 199]
    tensor = torch.randint(100, shape).to(draw.choice(DTYPES))
    change = draw.randrange(12)
    if change == 0:
        return tensor.permute(draw.sample(range(len(shape)), len(shape)))
    if change == 1:
        return tensor.reshape(2, 3, 1, -1) if tensor.numel() % 6 == 0 < tensor.numel() else tensor
    if change == 2 and shape:
        return tensor[1:] if draw.random() < 0.5 else tensor[..., ::2]
    if change == 3:
        return tensor.expand(3, *shape)
    if change == 4:
        return torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    if change == 5:
        return tensor.pin_memory()
    if change == 6:
        return torch.nn.Parameter(torch.rand(shape), requires_grad=draw.random() < 0.5)
    return tensor.as_subclass(Marked) if change == 7 else tensor


def random_tree(draw, depth=3, made=None):
    """made has the tensors so far, which may occur again, or be tied to."""
    made = [] if made is None else made
    if depth == 0 or draw.random() < 0.2:
        if draw.random() < 0.2:
            return draw.choice([None, "text", 1.5, b"bytes", {1}, range(10**12), UserString("ab")])
        if made and draw.random() < 0.2:
            return draw.choice([again := draw.choice(made), again.detach()])
        made.append(random_tensor(draw))
        return made[-1]
    items = [random_tree(draw, depth - 1, made) for _ in range(draw.randrange(2, 5))]
    named = {f"key{draw.random()}": item for item in items}
    makers = [list, tuple, deque, lambda _: Pair(*items[:2]), lambda _: Record(*items[:2])]
    mappings = [dict, OrderedDict, UserDict, MappingProxyType, lambda m: defaultdict(list, m)]
    return draw.choice(makers)(items) if draw.random() < 0.5 else draw.choice(mappings)(named)


def pairs(source, result):
    """Each tensor, or other leaf, with its result."""
    if not isinstance(source, Record | Mapping | list | tuple | deque):
        yield source, result
        return
    assert type(result) is type(source)
    if isinstance(source, Record):
        source, result = vars(source), vars(result)
    if isinstance(source, Mapping):
        assert list(result) == list(source)
        source, result = source.values(), result.values()
    for both in zip(source, result, strict=True):
        yield from pairs(*both)


def facts(tensor):
    grad = tensor.requires_grad, tensor.is_leaf
    return type(tensor), tensor.dtype, tensor.shape, grad
