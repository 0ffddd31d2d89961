"""Walking a tree."""

import collections
import dataclasses
import types

import pytest
import torch

import samples
from pinpool.torch._transfer import walk


def convert_leaves(batch, convert):
    tree = walk.Tree(batch, walk.is_tensor)
    return tree.with_leaves(map(convert, tree.leaves))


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


@pytest.mark.parametrize("kind", [Noted, collections.OrderedDict])
def test_items_deep_in_an_attribute_get_their_results_in_order(kind):
    tensor, nested = torch.tensor(1), [torch.tensor(2)]
    sample = kind(inputs=tensor, labels=tensor, nested=nested)
    sample.index = {"all": (tensor, tensor, nested)}
    first, second = convert_leaves([sample, sample], torch.clone)
    for converted in (first, second):
        assert [*map(id, converted.index["all"])] == [*map(id, converted.values())]
    assert len({id(tensor), *map(id, first.values()), *map(id, second.values())}) == 7


class Fields(collections.OrderedDict):
    """As transformers' ModelOutput, it has each item as an attribute too."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


def test_an_attribute_follows_the_item_of_its_own_name():
    tensor = torch.tensor(1)
    converted = convert_leaves(Fields(inputs=tensor, labels=tensor), torch.clone)
    assert converted.inputs is converted["inputs"] is not converted["labels"] is converted.labels


def test_a_dataclass_that_is_a_sequence_too_is_entered():
    methods = {"__len__": lambda _: 1, "__getitem__": lambda self, index: [self.value][index]}
    kind = dataclasses.make_dataclass(
        "Row", ["value"], bases=(collections.abc.Sequence,), namespace=methods
    )
    assert convert_leaves(kind(torch.tensor(1)), lambda leaf: leaf + 1)[0] == 2


class Lazy(collections.abc.Sequence):
    def __init__(self):
        self.table, self.paths = torch.ones(9), ["one", "two"]

    def __len__(self):
        raise AssertionError("it was read")

    __getitem__ = __iter__ = __getattr__ = __len__


class LazyMapping(collections.abc.Mapping):
    __len__ = __getitem__ = __iter__ = __getattr__ = Lazy.__len__


def test_what_is_not_understood_passes_through_unread():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"rate": "???", "more": [{"x": "${nowhere}"}]})
    released = memoryview(b"x")
    released.release()
    others = [Lazy(), LazyMapping(), released, config, config.more, torch.Size([1]), range(10**18)]
    sample = {"value": torch.tensor(1), "others": others}
    first, second = convert_leaves([sample, sample], torch.clone)
    assert first["others"] is second["others"] is others and first["value"] is not second["value"]


def test_a_containers_own_code_does_not_run_and_its_state_is_kept():
    class Frozen(dict):
        __setitem__ = __copy__ = __reduce_ex__ = __iter__ = items = update = Lazy.__len__
        __getattr__ = dict.__getitem__

    one, hidden = torch.tensor(1), FallsBackToItems(value=torch.tensor(1))
    object.__setattr__(hidden, "default", 5)
    factory, window = collections.defaultdict(list, a=one), collections.deque([one], 3)
    originals = [Frozen(a=one), hidden, factory, window, torch.ones(2).max(0)]
    converted = convert_leaves(originals, lambda leaf: leaf + 1)
    assert [*map(type, converted)] == [*map(type, originals)]
    frozen, hidden, factory, window, largest = converted
    assert frozen.a == hidden.value == factory["a"] == window[0] == largest.values == 2
    assert (hidden.default, factory["b"], window.maxlen) == (5, [], 3)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_no_tree_is_too_deep(wrap):
    tree = torch.tensor(1)
    for _ in range(5000):
        tree = wrap(tree)
    tree = convert_leaves(tree, lambda leaf: leaf + 1)
    for _ in range(5000):
        tree = tree[0]
    assert tree == 2


def test_a_cycle_through_tuples_is_kept():
    outer = ([], torch.tensor(1))
    outer[0].append((outer,))
    converted = convert_leaves(outer, lambda leaf: leaf + 1)
    assert converted[0][0][0] is converted and converted[1] == 2


def test_what_is_shared_and_has_no_tensor_is_walked_once():
    shared = [1]
    for _ in range(100):
        shared = [shared, shared]
    assert convert_leaves([shared, torch.tensor(1)], torch.clone)[0] is shared
