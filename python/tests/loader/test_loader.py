"""The loader beside the stock one."""

import copy
import gc
import random
import threading
import time
from collections.abc import Sequence

import pytest
import torch
from torch.utils import data

import samples
from pinpool.torch import DataLoader
from runtime import MIB, has_shim, stopped
from samples import Made, assert_same, channel_of, epochs_of

pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")


def assert_as_stock(mode, dataset, own=None, **arguments):
    stock = data.DataLoader(dataset, pin_memory="pin_memory" in mode, **copy.deepcopy(arguments))
    ours = DataLoader(dataset, **mode, **(own or {}), **arguments)
    assert_same(epochs_of(ours), epochs_of(stock), mode.get("device", "cpu"))
    return ours


class Lottery(data.Sampler):
    """Shows any reading ahead, because the training loop draws from the same generator."""

    def __iter__(self):
        return (random.randrange(22) for _ in range(30))


CASES = {
    "nested": (Made(samples.nested), {"batch_size": 4, "shuffle": True}),
    "drop_last": (Made(samples.image), {"batch_size": 4, "drop_last": True}),
    "unbatched": (Made(samples.nested, 5), {"batch_size": None}),
    "sampler": (Made(samples.image), {"batch_size": 2, "sampler": Lottery()}),
    "varying": (Made(samples.sequence), {"batch_size": 3, "collate_fn": samples.pad}),
    "oddities": (Made(samples.image), {"batch_size": 8, "collate_fn": samples.oddities}),
    "keeper": (Made(samples.image), {"batch_size": 2, "collate_fn": samples.MixWithLast()}),
    "iterable": (samples.Streamed(), {"batch_size": 2}),
    "empty": (Made(samples.image, 0), {}),
}
WORKERS = {
    "none": {},
    "fork": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
}


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize(("dataset", "arguments"), CASES.values(), ids=CASES)
def test_batches_are_the_stock_loaders(mode, dataset, arguments, workers):
    assert_as_stock(mode, dataset, **copy.deepcopy(arguments), **workers)


def expanded(index):
    return torch.rand(3).expand(9000, 3)


@pytest.mark.parametrize("mode", [{}, {"device": "cuda"}])
def test_an_expanded_tensor_is_the_stock_loaders(mode):
    """PyTorch cannot pin one."""
    assert_as_stock(mode, Made(expanded), batch_size=None, num_workers=1)


def parse_records(records):
    batch = data.default_collate(records).detach_()
    return torch.frombuffer(batch.numpy(), dtype=torch.int16, offset=1, count=20000)


def test_a_tensor_at_an_odd_address_of_a_batch_is_the_stock_loaders(mode):
    dataset = Made(lambda index: torch.arange(index, index + 50000).byte(), 3)
    assert_as_stock(mode, dataset, num_workers=1, collate_fn=parse_records)


@pytest.mark.parametrize("length", [100, 1 << 16])
def test_an_array_keeps_its_values_when_its_batch_moves_to_shared_memory(length):
    batches = iter(DataLoader(Made(lambda index: torch.full((length,), index)), num_workers=1))
    first = next(batches)
    array = first.numpy()
    gc.collect()
    first.share_memory_()
    assert not any(array.any() for _ in batches)


def tagged_and_array(tensors):
    batch = data.default_collate(tensors)
    return batch.as_subclass(samples.Tagged), batch.numpy()


def test_an_array_keeps_its_values_when_pickling_moves_its_batch():
    dataset = Made(lambda index: torch.full((100,), index))
    loader = DataLoader(dataset, num_workers=1, collate_fn=tagged_and_array)
    assert all((array == index).all() for index, (_, array) in enumerate(loader))


class Unkept(Sequence):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((2000,), range(6)[index])


@pytest.mark.parametrize("kind", [data.DataLoader, DataLoader])
def test_samples_that_nothing_keeps_alive_are_refused(kind):
    batches = iter(kind([Unkept()], None, num_workers=1, collate_fn=data.default_collate))
    with pytest.raises(TypeError, match="tuple of Tensors"):
        next(batches)
    assert not list(batches)


@pytest.mark.parametrize(
    ("method", "mode"),
    [
        pytest.param("spawn", {}, marks=pytest.mark.long),
        pytest.param("spawn", {"device": "cuda"}, marks=pytest.mark.long),
        ("forkserver", {"pin_memory": True}),
    ],
)
def test_workers_that_are_not_forks_give_the_same(method, mode):
    spawn = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    loader = assert_as_stock(mode, Made(samples.nested), batch_size=4, shuffle=True, **spawn)
    assert loader.stats().fast_batches == 12


def test_out_of_order_batches_all_arrive(mode):
    loader = DataLoader(Made(samples.numbered), num_workers=2, in_order=False, **mode)
    assert sorted(batch.cpu().mean().item() for batch in loader) == list(range(22))


OWN_CHANNEL = {"channel_size": 64 * MIB}


def collate_into_dict(tensors):
    return {"batch": data.default_collate(tensors)}


@pytest.mark.parametrize("collate_fn", [None, collate_into_dict])
def test_workers_collate_straight_into_the_channel(mode, collate_fn):
    loader = DataLoader(
        Made(samples.numbered, 400), 2, num_workers=2, collate_fn=collate_fn, **OWN_CHANNEL, **mode
    )
    assert isinstance(loader, data.DataLoader)
    for _ in loader:
        assert not any("pin_memory" in thread.name for thread in threading.enumerate())
    assert channel_of(loader).stats().total_blocks == 2 * 200  # the tensor, and the pack


def overwrite(tensor):
    tensor.copy_(torch.zeros_like(tensor, device="cpu"))


def test_tensors_share_memory_only_where_the_stock_loaders_do(mode):
    loader = DataLoader(Made(samples.image), 8, num_workers=1, collate_fn=samples.oddities, **mode)
    batch = next(iter(loader))
    overwrite(batch["twice"][0])
    assert batch["twice"][1].cpu().any() == batch["views"][0].cpu().any() == bool(mode)


def shifted(images):
    batch = torch.cat(images)
    return batch[:-1], batch


def test_views_of_a_collate_fns_own_tensor_share_memory_as_the_stock_loaders_do(mode):
    loader = DataLoader(Made(samples.image), 8, num_workers=1, collate_fn=shifted, **mode)
    part, whole = next(iter(loader))
    overwrite(whole)
    assert part.cpu().any() == bool(mode)


class Buckets(data.Sampler):
    def __iter__(self):
        return ([random.randrange(22)] for _ in range(6))

    def __len__(self):
        return sum(1 for _ in self)


def test_a_samplers_length_is_not_asked_for(mode):
    assert_as_stock(mode, Made(samples.image), batch_sampler=Buckets(), num_workers=2)


def test_a_subclass_is_not_copied(mode):
    class Delegating(DataLoader):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __del__(self):
            self.dataset.length = 0

    loader = Delegating(Made(samples.image), num_workers=1, **mode)
    assert [sum(1 for _ in loader) for _ in "12"] == [22, 22]


def mismatched(index):
    return torch.zeros(10000 + index)


def slow(index):
    time.sleep(0.5)
    return index


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (samples.failing, {}),
        (samples.failing, {"num_workers": 2}),
        (mismatched, {"num_workers": 2}),
        (slow, {"num_workers": 1, "timeout": 0.01}),
    ],
)
def test_errors_are_the_stock_loaders_and_come_in_their_place(mode, make, arguments):
    def outcomes(loader):
        batches = iter(loader)
        for _ in range(7):
            try:
                yield next(batches).cpu().sum().item()
            except Exception as error:
                yield type(error), str(error).strip().splitlines()[-1]
        if arguments:  # after an error, PyTorch leaves this to the garbage collector
            batches._shutdown_workers()

    ours = list(outcomes(DataLoader(Made(make), 2, **mode, **arguments)))
    assert ours == list(outcomes(data.DataLoader(Made(make), 2, **arguments)))
    assert any(isinstance(outcome, tuple) for outcome in ours)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        ({"channel_size": "64M"}, TypeError, "give bytes"),
        ({"channel_size": 0}, ValueError, "channel_size"),
        ({"channel_size": 1 << 50, "num_workers": 1}, MemoryError, "max_pinned"),
        ({"device": "meta"}, ValueError, "accepts a CUDA device"),
        ({"device": "cuda:99"}, RuntimeError, "no such GPU"),
        ({"devise": "cuda"}, TypeError, "devise"),
    ],
)
def test_bad_arguments_are_clear_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        iter(DataLoader(Made(samples.image), **arguments))


@pytest.mark.shim
def test_a_channels_size_may_be_a_float():
    loader = DataLoader(Made(samples.numbered), num_workers=1, channel_size=4e6, pin_memory=True)
    assert sum(1 for _ in loader) == 22
    assert 0 < loader.stats().pinned_bytes <= 4 * MIB


def refuses_locally(index):
    class LocalError(Exception):
        pass

    raise LocalError("x" * 300_000 + " the end")


def test_an_error_of_any_length_and_class_arrives_whole():
    with pytest.raises(RuntimeError, match=r"LocalError: x{300000} the end"):
        next(iter(DataLoader(Made(refuses_locally), num_workers=2)))


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_count_batches_and_bytes(mode, workers):
    loader = DataLoader(Made(samples.numbered), 2, num_workers=workers, **mode)
    assert loader.stats().fast_batches == loader.stats().pinned_bytes == 0
    assert sum(1 for _ in loader) == 11
    stats = loader.stats()
    assert 22 << 18 <= stats.fast_bytes + stats.slow_bytes <= 23 << 18
    pins_its_channel = "device" in mode or (mode and has_shim())
    assert (stats.pinned_bytes > 0) == bool(workers and pins_its_channel)
    if workers and mode and not pins_its_channel:
        assert [("no shim" in why, count) for why, count in stats.slow_reasons.items()] == [(1, 11)]
    elif workers or mode:
        assert (stats.fast_batches, stats.slow_batches, stats.slow_reasons) == (11, 0, {})
    else:
        assert stats.slow_reasons == {"no workers, and nothing to pin": 11}


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_tell_waits_for_workers_from_waits_for_the_gpu(workers):
    starved = DataLoader(Made(slow, 3), num_workers=workers, device="cuda")
    assert len(list(starved)) == 3
    assert starved.stats().worker_wait_seconds > 0.4 and starved.stats().gpu_wait_seconds == 0
    held = DataLoader(range(4), num_workers=workers, device="cuda")
    batches = iter(held)
    with stopped(torch.cuda.current_stream()):
        assert len([next(batches) for _ in range(3)]) == 3
    assert held.stats().gpu_wait_seconds >= 1


def test_a_used_loader_can_be_copied(mode):
    loader = DataLoader(Made(samples.numbered, 2), num_workers=1, **mode)
    assert_same(list(loader), list(copy.deepcopy(loader)), mode.get("device", "cpu"))
