"""Walking a batch, which needs no GPU."""

import collections
import dataclasses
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


class Wrapper(collections.abc.MutableSequence):
    __slots__ = ()

    def __init__(self, items):
        self.items = list(items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, value):
        self.items[index] = value

    def __delitem__(self, index):
        del self.items[index]

    def __len__(self):
        return len(self.items)

    def insert(self, index, value):
        self.items.insert(index, value)


@pytest.mark.parametrize("members", [{}, {"__slots__": ("items", "unset")}])
def test_converting_a_wrapper_leaves_the_data_sets_own_sample_alone(members):
    sample = type("Sample", (Wrapper,), members)([torch.tensor(1)])
    converted = convert_leaves(sample, lambda leaf: leaf + 1)
    assert type(converted) is type(sample)
    assert (sample[0], converted[0]) == (1, 2)


def test_a_record_may_refer_back_to_itself():
    record = dataclasses.make_dataclass("Node", ["value", "family"])(torch.tensor(1), [])
    record.family.append(record)
    assert convert_leaves(record, lambda leaf: leaf + 1).value == 2
    assert record.value == 1
