"""Every kind of batch arrives as the stock loader's does, and with no wait for the GPU."""

import collections
import dataclasses
import functools
import gc
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

import kinds
import runtime
import samples
from pinpool.torch import DataLoader
from pinpool.torch._compat import libraries
from pinpool.torch._loader.receive import pacing
from pinpool.torch._memory import layout
from runtime import MIB, calls_on_this_thread, has_shim, keep_busy, stopped
from samples import assert_same, bits

pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")
with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])


def first_of(kind, collate_fn, workers, **how):
    torch.manual_seed(0)
    np.random.seed(0)
    return next(iter(kind([0], num_workers=workers, collate_fn=collate_fn, **how)))


@pytest.fixture(params=kinds.COLLATES)
def collate_fn(request):
    if library := kinds.missing_library(request.param):
        pytest.skip(f"needs {library}")
    kinds.COLLATES[request.param](None)  # so that workers need not import its parts
    return kinds.COLLATES[request.param]


@with_and_without_workers
def test_a_frameworks_batch_has_the_stock_loaders_type_and_values(mode, collate_fn, workers):
    ours = first_of(DataLoader, collate_fn, workers, **mode)
    stock = first_of(data.DataLoader, collate_fn, workers, pin_memory="pin_memory" in mode)
    assert type(ours) is type(stock)
    pairs = list(zip(kinds.tensors_in(ours), kinds.tensors_in(stock), strict=True))
    assert pairs
    for one, other in pairs:
        assert (type(one), one.shape, one.is_cuda) == (type(other), other.shape, "device" in mode)
        assert bits(one).equal(bits(other)) and (one.is_pinned() or not other.is_pinned())
        assert one.__dict__ == other.__dict__
    if "device" in mode:
        storages = [tensor.untyped_storage() for tensor, _ in pairs]
        assert len({storage.data_ptr() for storage in storages}) == len(pairs)
        assert [storage.nbytes() for storage in storages] == [tensor.nbytes for tensor, _ in pairs]


@with_and_without_workers
def test_next_does_not_wait_for_the_gpus_earlier_work(collate_fn, workers):
    batches = iter(DataLoader(range(4), num_workers=workers, collate_fn=collate_fn, device="cuda"))
    with stopped(torch.cuda.current_stream()):
        kept = [next(batches) for _ in range(pacing.BATCHES_AHEAD)]
    assert all(tensor.is_cuda for tensor in kinds.tensors_in(kept))


@with_and_without_workers
def test_attributes_and_weak_references_follow_the_batch(workers):
    def moved(name):
        return first_of(DataLoader, kinds.COLLATES[name], workers, device="cuda")

    both, parent = moved("attribute_dict"), moved("parent")
    assert both.x is both["x"] and both.x.is_cuda
    assert parent.child.content() is parent and parent.values.is_cuda


@with_and_without_workers
def test_a_graph_knows_its_store_after_the_trip(mode, workers):
    pytest.importorskip("torch_geometric", exc_type=ImportError)
    batch = first_of(DataLoader, kinds.graphs, workers, **mode)
    assert batch.num_nodes == 600 and batch._store._parent() is batch
    assert (batch.x.data_ptr() != batch.y.data_ptr()) == bool(mode)


@with_and_without_workers
def test_an_object_with_no_method_stays_as_it_is_beside_the_same_tensor(workers):
    def collate(_):
        tensor = kinds.large()
        return tensor, kinds.Opaque(tensor)

    moved, opaque = first_of(DataLoader, collate, workers, device="cuda")
    assert moved.is_cuda and opaque.content.is_cpu and moved.cpu().equal(opaque.content)


class Blocking(kinds.Opaque):
    def to(self, device):
        return Blocking(self.content.to(device))


class Forwarding(kinds.Opaque):
    def to(self, *arguments, **keywords):
        return Forwarding(self.content.to(*arguments, **keywords))


@with_and_without_workers
def test_an_objects_own_to_decides_and_need_not_take_non_blocking(workers):
    def collate(_):
        return Forwarding(Blocking(kinds.large())), kinds.odd_tensors(_)["packed"]

    outer, packed = first_of(DataLoader, collate, workers, device="cuda")
    assert outer.content.content.is_cuda and packed.data.is_cuda and packed.batch_sizes.is_cpu


def test_a_data_set_may_refill_what_an_objects_to_reads():
    buffer = torch.empty(1 << 16, pin_memory=True)
    loader = DataLoader(range(2), collate_fn=lambda i: kinds.Movable(buffer.fill_(i[0])), device=0)
    keep_busy(torch.cuda.current_stream(), 0.3)
    assert [batch.content.cpu().unique().item() for batch in list(loader)] == [0, 1]


@pytest.mark.parametrize("mode", [{}, {"pin_memory": True}])
def test_odd_tensors_are_the_stock_loaders(mode):
    def collate(_):
        return {key: x for key, x in kinds.odd_tensors(_).items() if key != "storage" or not mode}

    ours, stock = (first_of(kind, collate, 1, **mode) for kind in (DataLoader, data.DataLoader))
    assert bytes(ours.pop("storage", b""))[:999] == bytes(stock.pop("storage", b""))[:999]
    assert_same(ours.pop("packed").data, stock.pop("packed").data)
    for key, other in stock.items():
        one = ours[key]
        assert isinstance(one, type(other)) and one.layout == other.layout
        assert one.requires_grad == other.requires_grad and one.is_pinned() == other.is_pinned()
        assert one.detach().to_dense().equal(other.detach().to_dense())


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(samples.Tagged), torch.Tensor.numpy])
def test_subclasses_and_arrays_travel_in_a_block_without_the_rest_of_their_storage(mode, wrap):
    rows = torch.rand(50, 1 << 17)
    loader = DataLoader([*map(wrap, rows[:3])], None, num_workers=1, collate_fn=lambda x: x, **mode)
    for index, batch in enumerate(loader):
        assert type(batch) is type(wrap(rows[0]))
        assert torch.as_tensor(batch).cpu().as_subclass(torch.Tensor).equal(rows[index])
    stats = loader.stats()
    travelled = stats.fast_bytes if has_shim() else stats.fast_bytes + stats.slow_bytes
    assert 3 * rows[0].nbytes < travelled < 4 * rows[0].nbytes


def test_an_array_is_as_private_unpinned_and_native_as_the_stock_loaders(mode):
    def collate(_):
        return np.ones(MIB), np.ones(MIB, ">i4")

    array, swapped = first_of(DataLoader, collate, 1, **mode)
    assert array.flags.owndata and not torch.from_numpy(array).is_pinned()
    assert swapped.dtype == first_of(data.DataLoader, collate, 1)[1].dtype


class Cyclic(kinds.Movable):
    def __init__(self, content):
        self.content, self.itself = content, self


def test_what_an_objects_to_reads_is_kept_for_a_stream_that_pytorch_did_not_make(stream):
    def collate(indices):
        return Cyclic(torch.full((MIB,), indices[0]))

    batches = iter(DataLoader(range(12), num_workers=1, collate_fn=collate, device="cuda"))
    with stopped(stream.handle):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            first = next(batches)
        gc.collect()
        for _ in range(2):
            next(batches)
            time.sleep(0.2)
    assert first.content.cpu().eq(0).all()


def test_a_sample_that_a_cache_refers_to_weakly_stays_on_the_host():
    sample = kinds.Derived(kinds.large())
    cache = weakref.ref(sample)
    assert next(iter(DataLoader([sample], None, collate_fn=lambda x: x, device=0))).values.is_cuda
    assert cache().values.is_cpu


class Forgetful(kinds.Derived):
    def __getstate__(self):
        return {"values": self.values}


def test_what_a_pickle_leaves_out_is_not_looked_at():
    def collate(_):
        batch = dataclasses.dataclass(Forgetful)(kinds.small())
        batch.mask = [batch]
        return batch

    assert first_of(DataLoader, collate, 1, device="cuda", timeout=60).values.is_cuda


@pytest.mark.parametrize("mode", [{"pin_memory": True}, {"device": "cuda"}])
def test_a_wrapper_that_has_the_name_of_pytorchs_collate_function_runs(mode, monkeypatch):
    stock = data._utils.collate
    marked = functools.wraps(stock.collate_tensor_fn)(lambda rows, **_: "mine")
    monkeypatch.setitem(stock.default_collate_fn_map, torch.Tensor, marked)
    assert [*DataLoader([torch.ones(2 * MIB)], **mode)] == ["mine"]


class Unreadable(collections.abc.Sequence):
    __len__ = __getitem__ = None


def test_counting_a_batchs_bytes_runs_no_code_of_its_own():
    assert type(first_of(DataLoader, lambda _: [Unreadable()], 0)[0]) is Unreadable


class Delegating(kinds.Opaque):
    def __getattr__(self, name):
        if name != "pin_memory":
            raise AttributeError(name)
        return lambda: Delegating(self.content.pin_memory())


def test_a_wrapper_that_delegates_pin_memory_is_pinned():
    batch = first_of(DataLoader, lambda _: Delegating(kinds.small()), 0, pin_memory=True)
    assert batch.content.is_pinned()


@pytest.mark.simulator("it counts CUDA's calls")
@with_and_without_workers
@pytest.mark.parametrize("container", [dict, collections.UserDict])
def test_many_small_tensors_go_in_one_copy(workers, container, monkeypatch):
    def collate(_):
        return container({key: torch.full((1024,), key) for key in range(200)})

    calls, upload = [], runtime.pinpool._native.upload_batch

    def counted(*arguments):
        before = calls_on_this_thread()
        upload(*arguments)
        calls.append(calls_on_this_thread() - before)

    monkeypatch.setattr(runtime.pinpool._native, "upload_batch", counted)
    gc.collect()  # or other tests' garbage may make its CUDA calls during the count
    batch = first_of(DataLoader, collate, workers, device="cuda")
    assert len(calls) == 1 and 0 < calls[0] < 50
    assert [column.cpu().unique().item() for column in batch.values()] == list(range(200))


def test_with_no_workers_samples_are_stacked_straight_on_the_gpu(monkeypatch):
    rows = [{"image": torch.rand(MIB // 4), "label": index} for index in range(12)]
    stock = list(data.DataLoader(rows, 6))
    monkeypatch.setattr(torch, "stack", None)
    assert_same(list(DataLoader(rows, 6, device="cuda")), stock, "cuda")


def test_with_no_workers_only_a_large_batch_after_a_small_one_is_stacked_on_the_host(monkeypatch):
    rows = [torch.rand(length) for length in (MIB, 8, 8, MIB, MIB) for _ in range(2)]
    stock, stack, stacked = list(data.DataLoader(rows, 2)), torch.stack, []

    def counted(tensors, *arguments, **keywords):
        stacked.append(len(tensors[0]))
        return stack(tensors, *arguments, **keywords)

    monkeypatch.setattr(torch, "stack", counted)
    assert_same(list(DataLoader(rows, 2, device="cuda")), stock, "cuda")
    assert stacked == [8, 8, MIB]


ODD_SAMPLES = {
    "conjugate": torch.Tensor.conj,
    "negated": torch._neg_view,
    "transposed": torch.Tensor.t,
    "shape": torch.Tensor.flatten,
    "type": lambda sample: sample.view(torch.int64),
    "gradient": torch.Tensor.requires_grad_,
    "subclass": lambda sample: sample.as_subclass(samples.Tagged),
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda sample: torch.nested.as_nested_tensor([sample]),
    "meta": lambda sample: sample.to("meta"),
    "array": torch.Tensor.numpy,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("change", ODD_SAMPLES.values(), ids=ODD_SAMPLES)
def test_one_odd_sample_keeps_a_stack_from_being_copied_as_bytes(change, place):
    rows = [torch.rand(4, 4, dtype=torch.complex64) for _ in range(3)]
    assert layout.are_plain_contiguous_and_alike(rows)
    rows[place] = change(rows[place])
    assert not layout.are_plain_contiguous_and_alike(rows)


def is_in_channel(tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "pinpool-channel" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def others_see_the_real_zeros():
    return torch.zeros is torch._C._VariableFunctions.zeros


def fill_zeros(self, indexes):
    """Like timm's. It also gives whether its batch lay in the channel."""
    batch = torch.zeros((4, MIB), dtype=torch.int16)
    batch[indexes[0] % 4] += indexes[0] + 1
    assert torch.zeros(2 * MIB, requires_grad=True).is_leaf and others_see_the_real_zeros()
    assert torch.zeros(2 * MIB, device="meta").is_meta
    was_in_channel = is_in_channel(batch)
    if self.habit == "keeps":
        self.kept.append(batch)
        batch += self.kept[len(self.kept) // 2]
    if self.habit == "resizes":
        batch.resize_(5, MIB)[4] = 7
    return batch * 2 if self.habit == "transforms" else batch, was_in_channel


@pytest.mark.shim
@pytest.mark.parametrize("habit", ["returns", "keeps", "transforms", "resizes"])
def test_timms_zeros_are_made_in_the_channel_whatever_it_does_with_them(habit):
    call = types.FunctionType(fill_zeros.__code__, {**globals(), "__name__": "timm.data.mixup"})
    collate = type("Collate", (), {"__call__": call, "habit": habit, "kept": []})()
    arguments = {"num_workers": 1, "collate_fn": collate, "pin_memory": True}
    loaders = [kind(range(6), **arguments) for kind in (DataLoader, data.DataLoader)]
    places = []
    for (batch, was_in_channel), (stock, _) in zip(*loaders, strict=True):
        assert batch.equal(stock)
        places.append(was_in_channel)
    assert places == [True] + [habit == "returns"] * 5


def test_timms_own_function_still_asks_for_its_zeros():
    fast_collate = pytest.importorskip("timm.data.loader", exc_type=ImportError).fast_collate
    taken = []
    redirected = libraries.with_timms_zeros_placed(fast_collate, taken.append)
    assert redirected([(np.ones(9, np.uint8), 1)] * 2)[0].sum() == 18
    assert (2, 9) in [like.shape for like in taken]


def grow_late(indexes):
    torch.zeros(3 * MIB).resize_(4 * MIB)
    batch = torch.zeros(2 * MIB)
    return batch.resize_(3 * MIB).zero_() if indexes[0] == 3 else batch


def test_another_collate_fn_may_resize_its_zeros():
    loader = DataLoader(range(5), num_workers=1, collate_fn=grow_late, pin_memory=True)
    assert [len(batch) // MIB for batch in loader] == [2, 2, 2, 3, 2]


def test_pinning_a_workers_batch_leaves_pytorchs_thread_pool_asleep():
    runtime.run_python("""
        import os, pinpool.torch, samples, torch
        torch.set_num_threads(40)
        large = torch.empty(1 << 22)
        rows = [large, large.as_subclass(samples.Tagged), large[::2]]
        loader = pinpool.torch.DataLoader(rows, None, num_workers=1, pin_memory=True)
        before = len(os.listdir("/proc/self/task"))
        for batch in loader:
            assert batch.is_pinned() and len(os.listdir("/proc/self/task")) < before + 30
    """)


@with_and_without_workers
def test_an_attribute_that_cannot_be_pinned_stays_as_the_stock_loader_leaves_it(workers):
    def collate(_):
        return samples.Record(torch.arange(5).expand(3, 5), torch.empty(2, device="meta"))

    batch = first_of(DataLoader, collate, workers, pin_memory=True)
    assert batch.image.stride() == (0, 1) and batch.name.is_meta


def test_views_in_an_object_that_nothing_looks_into_share_their_memory(mode):
    def collate(_):
        whole = torch.ones(8)
        return kinds.Opaque([whole, whole[2:]]), torch.ones(2)

    whole, part = first_of(DataLoader, collate, 1, **mode)[0].content
    part.zero_()
    assert whole.sum() == 2
