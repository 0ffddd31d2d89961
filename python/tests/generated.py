"""Batches and samples of every kind, each from a seed."""

import collections
import dataclasses
import pathlib
import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.bool, torch.complex64]
SHAPES = [(), (0,), (5,), (3, 0), (4, 6), (2, 1, 9), (2, 3, 4, 5), (64, 600), (3, 40, 700)]


class Tagged(torch.Tensor):
    pass


class Unwrapping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})


class Opaque:
    def __init__(self, first, second):
        self.first, self.second = first, second


def _apply(thing, method, *arguments, **keywords):
    is_tensor = isinstance(thing, torch.Tensor)
    return getattr(thing, method)(*arguments, **keywords) if is_tensor else thing


class PinsItsFirst(Opaque):
    def pin_memory(self):
        self.saw = _apply(self.first, "is_pinned") is True, torch.is_inference_mode_enabled()
        self.first = _apply(self.first, "pin_memory")
        return self


class KeepsTheOriginal(Opaque):
    def pin_memory(self):
        return Opaque(_apply(self.first, "pin_memory"), self)


class MovesItsFirst(Opaque):
    def to(self, device, non_blocking=False):
        return Opaque(_apply(self.first, "to", device, non_blocking=non_blocking), self.second)


class Derives(Opaque):
    def __setstate__(self, state):
        vars(self).update(state, view=_apply(state["first"], "detach"), made=torch.ones(2))


@dataclasses.dataclass
class Fields:
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: object
    second: object


class Named(dict):
    """A subclass, whose attribute the stock loader does not pin."""


class ReadOnly(Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Rows(list):
    pass


def _named(first, second):
    made = Named(item=first)
    made.attribute = second
    return made


PLAIN = [
    lambda *parts: [*parts],
    lambda *parts: parts,
    lambda *parts: dict(zip("ab", parts, strict=True)),
    lambda *parts: collections.OrderedDict(enumerate(parts)),
    lambda *parts: collections.UserDict(enumerate(parts)),
    Pair,
]
UNUSUAL = [
    lambda *parts: collections.defaultdict(list, enumerate(parts)),
    lambda *parts: collections.deque(parts),
    lambda *parts: ReadOnly(enumerate(parts)),
    lambda *parts: Rows(parts),
    _named,
    Fields,
    Record,
    Opaque,
    PinsItsFirst,
    KeepsTheOriginal,
    MovesItsFirst,
    Derives,
]
VIEWS = [
    lambda x: x[1:],
    lambda x: x[:-1],
    lambda x: x[: len(x) * 5 // 8],
    lambda x: x[:1],
    lambda x: x[..., ::2],
    lambda x: x[..., 1:],
    lambda x: x.transpose(0, -1),
    lambda x: x.detach(),
    lambda x: x.unfold(-1, min(2, x.shape[-1]), 1),
    lambda x: x[:1].expand(3, *x.shape[1:]) if len(x) else x[:],
]


class Maker:
    """table is the data set's shared memory. kernels: tensors may need some to reach a GPU."""

    def __init__(self, seed, table, *, kernels):
        self.numbers, self.table, self.kernels = random.Random(seed), table, kernels
        self.generator = torch.Generator().manual_seed(seed)
        self.oddness = self.numbers.choice([0, 0.15, 0.5])
        self.earlier = []

    def is_odd(self):
        return self.numbers.random() < self.oddness

    def fresh(self):
        values = torch.rand(self.numbers.choice(SHAPES), generator=self.generator) * 9
        tensor = values.to(self.numbers.choice(DTYPES))
        if self.numbers.random() < 0.3:
            return default_collate([tensor] * self.numbers.randint(1, 8))
        return tensor

    def view(self, tensor):
        return self.numbers.choice(VIEWS)(tensor) if tensor.dim() else tensor

    def odd_tensor(self):
        tensors = [each for each in self.earlier if type(each) is torch.Tensor]
        strided = [each for each in tensors if each.layout is torch.strided and each.is_leaf]
        strided = [each for each in strided if not each.requires_grad]
        ways = [lambda: self.view(self.numbers.choice([self.fresh(), *strided[-3:]]))] * 6
        ways += [lambda: self.view(self.table)] * 2
        ways += [
            lambda: self.fresh().as_subclass(Tagged),
            lambda: self.fresh().as_subclass(Unwrapping),
            self.noted_subclass,
            lambda: torch.nn.Parameter(self.fresh().bool().float()),
            lambda: self.fresh().bool().float().requires_grad_(),
        ]
        if self.kernels:
            ways += [
                lambda: self.fresh().bool().float().to_sparse(),
                lambda: pack_sequence([torch.ones(3, 2), torch.zeros(2, 2)]),
            ]
        return self.numbers.choice(ways)()

    def noted_subclass(self):
        made = self.fresh().as_subclass(Tagged)
        made.note = "mine"
        return made

    def leaf(self):
        if self.is_odd():
            others = [
                range(3),
                pathlib.Path("a"),
                torch.Size([2]),
                {1},
                [*range(20)],
                *self.earlier[-3:],
            ]
            return self.odd_tensor() if self.numbers.random() < 0.7 else self.numbers.choice(others)
        if self.numbers.random() < 0.7:
            return self.fresh()
        array = np.arange(self.numbers.choice([6, 90000]), dtype=self.numbers.choice("fdB"))
        array = array.reshape(3, -1)
        return self.numbers.choice(
            [array, array.T, array[:, ::2], np.int8(3), None, "text", b"raw"]
        )

    def tree(self, depth):
        if depth == 0 or self.numbers.random() < 0.15:
            made = self.leaf()
        else:
            container = self.numbers.choice(UNUSUAL if self.is_odd() else PLAIN)
            made = container(self.tree(depth - 1), self.tree(depth - 1))
        self.earlier.append(made)
        return made

    def batch(self):
        return self.tree(self.numbers.randrange(4))


class PinsOneItem(dict):
    def pin_memory(self):
        return {**self, "pinned": self["pinned"].pin_memory()}


def sample(seed, index):
    """For default_collate. A seed's samples are alike, and may be large enough to be redirected."""
    numbers = random.Random(seed)
    shape = numbers.choice([(), (7,), (3, 8, 8), (1, 300, 300), (3, 400, 400)])
    image = torch.full(shape, float(index))
    image = numbers.choice(
        [
            image,
            image,
            image.numpy(),
            image.as_subclass(Tagged),
            image.t_() if len(shape) < 3 else image.permute(1, 2, 0),
        ]
    )
    return numbers.choice(
        [
            image,
            (image, index),
            {"x": image, "y": image, "name": "a"},
            Pair(image, 0.5),
            PinsOneItem(pinned=image, other=image),
        ]
    )
