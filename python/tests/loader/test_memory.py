"""Memory follows the batches under way, and a lack of it makes a loader slower, never fail."""

import gc
import random
import warnings

import pytest
import torch
from torch.utils import data

import pinpool
import runtime
import samples
from pinpool.torch import DataLoader, FallbackWarning
from runtime import KIB, MIB, bystander, has_shim, keep_busy, open_files
from samples import Filled, Made, is_filled, run_with

pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")
COUNTS_PYTORCHS = torch.__version__ >= "2.10"  # before that, the figures are others, or none
PINNING = [{"pin_memory": True}, {"device": "cuda"}]


@pytest.fixture(autouse=True)
def nothing_is_pinned():
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    if COUNTS_PYTORCHS:
        torch.cuda.reset_peak_host_memory_stats()
    pinpool.default_pool().trim()
    pinpool.default_pool().reset_peak()


def peak_pinned():
    theirs = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0) if COUNTS_PYTORCHS else 0
    ours = pinpool.default_pool().stats().peak_pinned_bytes
    return max(ours, theirs) if "install()" in runtime.prelude else ours + theirs  # which has ours


def shared_bytes():
    return sum(file.st_blocks * 512 for name, file in open_files() if "pinpool-channel" in name)


def bound(sizes, under_way, factor=1.5):
    span = max(sum(sizes[start : start + under_way + 4]) for start in range(len(sizes)))
    return factor * span + max(sizes) + 32 * MIB


def run_epoch(loader):
    """Under a GPU that is the limit. Gives the most shared memory that it saw."""
    most = 0
    for index, batch in enumerate(loader):
        assert batch.nbytes == loader.dataset.sizes[index]
        assert index % 7 or is_filled(batch, index)
        assert batch.is_pinned() == (loader.pin_memory and not loader.device)
        keep_busy(torch.cuda.current_stream(), 0.004)
        most = max(most, shared_bytes())
    return most


def log_normal(seed):
    numbers = random.Random(seed)
    return [int(numbers.lognormvariate(0, 0.8) * 5 * MIB) for _ in range(70)]


SIZES = {
    "even": [9 * MIB + 1] * 30,
    "log-normal": log_normal(1),
    "outlying": [(30 + index) * MIB if index % 20 == 15 else MIB for index in range(80)],
    "small": [200 * KIB] * 60,
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_memory_stays_within_its_bound(mode, sizes):
    loader = DataLoader(Filled(sizes), num_workers=2, prefetch_factor=3, **mode)
    assert max(run_epoch(loader), peak_pinned()) <= bound(sizes, 6)
    assert loader.stats().fast_batches == len(sizes) or ("pin_memory" in mode and not has_shim())


def test_memory_for_growing_batches_goes_back_at_the_epochs_end(mode):
    sizes = [(1 + index) * 300 * KIB for index in range(60)]
    loader = DataLoader(Filled(sizes), num_workers=2, **mode)
    assert max(run_epoch(loader), peak_pinned()) <= bound(sizes, 4, factor=3)
    assert shared_bytes() <= bound(sizes, 4)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_giant_batchs_room_goes_back_and_the_usual_room_stays(mode, persistent):
    sizes = [2 * MIB] * 10 + [100 * MIB] + [2 * MIB] * 20
    loader = DataLoader(Filled(sizes), num_workers=2, persistent_workers=persistent, **mode)
    assert run_epoch(loader) > 100 * MIB
    if "device" in mode or (mode and has_shim()):  # the channel is pinned
        assert 4 * MIB <= shared_bytes() <= 60 * MIB
    else:
        assert shared_bytes() == 0  # as with the stock loader


def test_loaders_that_are_used_in_turn_share_their_room(mode):
    lists = [[size * MIB] * 14 for size in (9, 4, 12, 9)]
    loaders = [DataLoader(Filled(sizes), num_workers=2, **mode) for sizes in lists]
    most = max(run_epoch(loader) for loader in loaders * 2)
    assert max(most, peak_pinned()) <= 1.25 * bound(lists[2], 4)


@pytest.mark.parametrize("mode", [{}, {"pin_memory": True}])
@pytest.mark.shim
def test_a_kept_batch_keeps_only_its_own_bytes(mode):
    kept = list(DataLoader(Filled([8 * MIB] * 12), num_workers=2, **mode))
    del kept[:5], kept[1:]
    with bystander.resting():
        pinpool.default_pool().trim()
    assert shared_bytes() == 8 * MIB and is_filled(kept[0], 5)
    kept.clear()
    assert shared_bytes() == 0


def test_kept_batches_go_back_when_they_are_dropped_though_the_loader_stays():
    loader = DataLoader(Filled([8 * MIB] * 40), num_workers=1)
    kept = list(loader)
    assert shared_bytes() >= 320 * MIB
    kept.clear()
    assert shared_bytes() <= bound([8 * MIB] * 8, 2)


@pytest.mark.shim
def test_persistent_workers_keep_no_inherited_batch_pinned():
    loader = DataLoader(Filled([8 * MIB] * 6), num_workers=1, pin_memory=True)
    kept = list(loader)
    other = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert len(list(other)) == 2
    kept.clear()
    with bystander.resting():
        pinpool.default_pool().trim()
    assert loader.stats().pinned_bytes == 0


def labelled(index):
    return torch.zeros(4 * MIB, dtype=torch.uint8), torch.full((4000,), index)


def test_kept_labels_take_no_room_in_the_channel(mode):
    loader = DataLoader(Made(labelled, 100), num_workers=2, **mode)
    labels = [label for _, label in loader]
    assert samples.channel_of(loader).stats().live_bytes == 0
    assert shared_bytes() <= bound([4 * MIB] * 8, 4)
    assert [label.cpu().unique().item() for label in labels] == list(range(100))


@pytest.mark.parametrize("collate_fn", [samples.MixWithLast(), samples.first_bytes_of_stack])
def test_what_a_collate_fn_keeps_or_drops_does_not_stay_in_the_channel(collate_fn):
    rows = Filled([MIB] * 40)
    loader = DataLoader(rows, num_workers=1, collate_fn=collate_fn, channel_size=64 * MIB)
    assert len(list(map(len, loader))) == 40
    blocks_each = 2 if isinstance(collate_fn, samples.MixWithLast) else 1
    assert samples.channel_of(loader).stats().total_blocks == 40 * blocks_each + 1


def test_a_collate_fns_temporaries_do_not_pile_up():
    def collate(rows):
        before = shared_bytes()
        return [data.default_collate(rows).sum() for _ in range(20)], shared_bytes() - before

    loader = DataLoader(Filled([4 * MIB]), num_workers=1, collate_fn=collate, channel_size=MIB << 8)
    [(_, growth)] = loader
    assert 4 * MIB <= growth < 20 * MIB


@pytest.mark.parametrize("mode", PINNING)
@pytest.mark.shim
def test_channel_size_caps_what_a_deep_prefetch_pins(mode):
    arguments = {"num_workers": 2, "prefetch_factor": 10, "channel_size": 24 * MIB}
    loader = DataLoader(Filled([4 * MIB] * 50), **arguments, **mode)
    assert run_epoch(loader) > 40 * MIB
    assert peak_pinned() <= 24 * MIB
    [(reason, count)] = loader.stats().slow_reasons.items()
    assert "too small for the prefetch" in reason and count + loader.stats().fast_batches == 50


def caught_by(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [warning for warning in caught if warning.category is FallbackWarning]


@pytest.mark.parametrize("mode", PINNING)
@pytest.mark.parametrize("collate_fn", [None, samples.oddities])
@pytest.mark.shim
def test_a_batch_too_large_for_the_cap_falls_back_with_one_warning(mode, collate_fn):
    arguments = {"batch_size": 90, "num_workers": 2, "collate_fn": collate_fn}
    rows = [samples.image(index) for index in range(270)]
    loader, ours = DataLoader(rows, channel_size=2 * MIB, **arguments, **mode), []
    torch.manual_seed(0)
    [warning] = caught_by(lambda: ours.extend(loader))
    assert "the channel may pin only 2 MiB" in str(warning.message)
    assert warning.filename == __file__
    torch.manual_seed(0)
    stock = data.DataLoader(rows, pin_memory="pin_memory" in mode, **arguments)
    samples.assert_same(ours, list(stock), mode.get("device", "cpu"))
    assert loader.stats().slow_reasons == {"the channel could not pin it": 3}


def test_a_budget_too_small_for_the_prefetch_only_slows_loaders_down():
    output = run_with("max_pinned=48M", f"""
        rows = [(Filled([9 * MIB] * 30)[index], index) for index in range(30)]
        for how in {PINNING} * 2:
            loader = pinpool.torch.DataLoader(rows, num_workers=4, **how)
            for batch, label in loader:
                assert is_filled(batch, label.item()) and (batch.is_cuda or batch.is_pinned())
                torch.empty(MIB, pin_memory=True)
            assert loader.stats().slow_batches > 0
        del batch, label
        assert pinpool.default_pool().stats().peak_pinned_bytes <= 48 * MIB
        pinpool.default_pool().alloc(48 * MIB)  # the channel gives its idle room back
    """)  # fmt: skip
    assert "FallbackWarning" not in output


@pytest.mark.listening
@pytest.mark.shim
def test_batches_that_are_kept_beyond_the_budget_get_pytorchs_pinned_memory():
    output = run_with("max_pinned=16M", """
        kept = list(pinpool.torch.DataLoader(Filled([MIB] * 40), num_workers=2, pin_memory=True))
        assert all(batch.is_pinned() and is_filled(batch, i) for i, batch in enumerate(kept))
    """)  # fmt: skip
    assert output.count("FallbackWarning") == 1 and "max_pinned leaves the channel 16 MiB" in output


@pytest.mark.listening
@pytest.mark.shim
def test_a_forked_child_keeps_a_batch_that_found_no_room():
    assert not run_with("max_pinned=2M", """
        import runtime
        warnings.simplefilter("ignore")
        for workers in 0, 1:
            rows = Filled([8 * MIB] * 9)
            batches = iter(pinpool.torch.DataLoader(rows, num_workers=workers, pin_memory=True))
            is_intact = runtime.fork_reader(next(batches).numpy(), 0)
            assert sum(1 for _ in batches) == 8 and is_intact()
    """)  # fmt: skip
