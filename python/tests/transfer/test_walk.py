"""Walking a batch."""

import collections
import dataclasses
import types

import pytest
import torch

import samples
from pinpool.torch._transfer import walk


def convert_leaves(batch, convert):
    return walk.convert_leaves(batch, walk.moves_itself, convert)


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


def test_converting_a_wrapper_of_a_wrapper_leaves_the_sample_alone():
    kind = type("Sample", (Wrapper,), {})
    sample = kind([])
    sample.items = kind([torch.tensor(1)])
    sample.items.owner = sample
    converted = convert_leaves(sample, lambda leaf: leaf + 1)
    assert (sample[0], converted[0]) == (1, 2)


class FallsBackToItems(dict):
    __dict__ = property(dict)

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __copy__(self):
        return type(self)(self)


class IsItsOwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize("kind", [FallsBackToItems, IsItsOwnNamespace])
def test_items_that_are_read_as_attributes_are_converted(kind):
    sample = kind(target=kind(boxes=torch.tensor(1)))
    converted = convert_leaves(sample, lambda leaf: leaf + 1)
    assert (sample.target.boxes, converted.target.boxes) == (1, 2)
    assert converted.target is converted["target"]


@pytest.mark.parametrize("count", [1, 30])
def test_records_that_refer_to_each_other_are_converted_once(count):
    node = dataclasses.make_dataclass("Node", ["value", "family"], eq=False, repr=False)
    records = [node(torch.tensor(1), []) for _ in range(count)]
    for record in records:
        record.family.extend(records)
    leaves = []

    def convert(leaf):
        leaves.append(leaf)
        assert len(leaves) <= count
        return leaf + 1

    converted = convert_leaves(records, convert)
    assert all(record.value == 2 and record.family == converted for record in converted)
    assert all(record.value == 1 and record.family == records for record in records)


def test_a_container_that_occurs_twice_gives_two_copies():
    sample = {"value": torch.tensor(1)}
    first, second = convert_leaves([sample, sample], torch.clone)
    first["value"].zero_()
    assert second["value"] == 1


class Noted(collections.UserDict):
    pass


def test_a_mappings_attributes_are_converted_and_share_its_items_results():
    sample = Noted(value=torch.tensor(1))
    sample.same, sample.other, sample.itself = sample["value"], [torch.tensor(5)], sample
    converted = convert_leaves(sample, lambda leaf: leaf + 1)
    assert converted.same is converted["value"] and converted.itself is converted
    assert (converted.same, converted.other) == (2, [6])
    assert (sample.same, sample["value"]) == (1, 1)
