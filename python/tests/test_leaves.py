"""Walking a batch, which needs no GPU."""

import collections
import types

import pytest
import torch

import samples
from pinpool.torch._leaves import convert_leaves, pin


class Encoding(collections.UserDict):
    def to(self, device):
        return self


class Pins:
    def __init__(self, items):
        self.first, self.second = items.values()
        self.itself = self

    def pin_memory(self):
        return {"first": self.first.pin_memory(), "second": self.second.pin_memory()}


@pytest.mark.parametrize("container", [dict, Encoding, Pins])
def test_pinning_parts_a_tensor_that_occurs_twice(monkeypatch, container):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)  # as if in the channel
    tensor = torch.ones(3)
    first, second = pin(container({"first": tensor, "second": tensor})).values()
    assert first is tensor
    first.zero_()
    assert second.eq(1).all()


def test_every_container_keeps_its_type():
    def batch(value):
        tensor = torch.tensor(value)
        return [
            (tensor, "text", [1, 2]),
            samples.Pair(tensor, None),
            collections.deque([tensor]),
            collections.OrderedDict(record=samples.Record(tensor, "name")),
            types.MappingProxyType({"key": tensor}),
        ]

    original = batch(1)
    samples.assert_same(convert_leaves(original, lambda leaf: leaf + 1), batch(2))
    samples.assert_same(original, batch(1))
