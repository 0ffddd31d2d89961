"""The stock loader under patch_dataloader."""

import dataclasses
import pickle
import threading

import pytest
import torch
from torch.utils import data

import pinpool.torch
import samples
from pinpool.torch import patch_dataloader
from runtime import MIB, DeviceArray, run_python, stopped
from samples import Made, assert_same, epochs_of, fast_batches_of

pytestmark = [
    pytest.mark.installed,
    pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning"),
]


class Plain(data.DataLoader):
    device = "meta"  # its own, and not pinpool's


class Wrapping(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class OwnIterator(data.DataLoader):
    def _get_iterator(self):
        iterator = super()._get_iterator()
        assert iterator._pin_memory_thread.is_alive()
        return iterator


@pytest.mark.parametrize("kind", [data.DataLoader, Plain, Wrapping])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_was_made_earlier_gives_the_same_on_the_fast_path(kind, workers):
    loader = kind(Made(samples.nested), 4, True, num_workers=workers, pin_memory=True)
    stock, fields, iterator = epochs_of(loader), [*vars(loader)], type(iter(loader))
    with patch_dataloader():
        assert_same(epochs_of(loader), stock)
        assert isinstance(iter(loader), iterator) and type(loader) is kind
    assert fast_batches_of(loader) == 12 and [*vars(loader)] == fields
    assert b"pinpool" not in pickle.dumps(loader)


def test_persistent_workers_serve_each_epoch():
    def make():
        how = {"num_workers": 2, "pin_memory": True, "persistent_workers": True}
        return data.DataLoader(samples.Streamed(), 2, **how)

    stock, loader = epochs_of(make()), make()
    with patch_dataloader():
        assert_same(epochs_of(loader), stock)
    assert fast_batches_of(loader) == len(stock)


@dataclasses.dataclass
class Unpinnable:
    positions: torch.Tensor
    whole: torch.Tensor
    part: torch.Tensor


class Opaque:
    __init__ = Unpinnable.__init__


@pytest.mark.parametrize("length", [4, MIB])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Unpinnable, Opaque])
def test_what_the_stock_loader_does_not_pin_keeps_its_strides_and_aliases(kind, workers, length):
    def collate(_):
        whole = torch.ones(length)
        return kind(torch.arange(5).expand(3, 5), whole, whole[1:]), torch.ones(2), range(2)

    with patch_dataloader():
        loader = data.DataLoader([0], num_workers=workers, collate_fn=collate, pin_memory=True)
        batch, _, numbers = next(iter(loader))
    batch.part.zero_()
    assert batch.whole.sum() == 1 and batch.positions.stride() == (0, 1) and numbers == [0, 1]


def test_an_error_is_the_stock_loaders():
    with patch_dataloader(), pytest.raises(KeyError, match="sample 9 is broken"):
        list(data.DataLoader(Made(samples.failing), num_workers=2, pin_memory=True))


@pytest.mark.parametrize(
    ("kind", "pins", "why"),
    [(data.DataLoader, False, "nothing to pin"), (OwnIterator, True, "iterator of its own")],
)
def test_the_report_says_why_a_loader_was_left_alone(kind, pins, why):
    loader = kind(range(3), num_workers=int(pins), pin_memory=pins)
    with patch_dataloader() as patch:
        assert [batch.is_pinned() for batch in loader] == [pins] * 3
    lines = [line for line in patch.report().splitlines() if f"{kind.__name__} of range" in line]
    assert fast_batches_of(loader) == 0 and any(why in line for line in lines)


def test_a_loader_that_does_not_pin_takes_the_fast_path_and_stays_unpinned():
    loader = data.DataLoader(torch.arange(1 << 20).view(4, -1), num_workers=2)
    with patch_dataloader():
        batches = list(loader)
    assert fast_batches_of(loader) == 4 and not any(batch.is_pinned() for batch in batches)
    assert torch.equal(torch.cat(batches).flatten(), torch.arange(1 << 20))


def test_the_last_undo_leaves_the_class_as_it_was():
    before, loader = dict(vars(data.DataLoader)), data.DataLoader([1], pin_memory=True)
    outer = patch_dataloader()
    with pytest.raises(ZeroDivisionError), patch_dataloader() as inner:
        inner.undo()
        raise ZeroDivisionError
    assert len(list(loader)) == fast_batches_of(loader) == 1
    outer.undo()
    assert len(list(loader)) == fast_batches_of(loader) == 1
    assert dict(vars(data.DataLoader)) == before


def test_an_epoch_goes_on_after_the_undo():
    with patch_dataloader():
        batches = iter(data.DataLoader(range(9), num_workers=2, pin_memory=True))
    assert not any("pin_memory" in thread.name for thread in threading.enumerate())
    assert [batch.item() for batch in batches] == list(range(9))


def test_pinpools_own_loader_keeps_its_device():
    with patch_dataloader():
        assert all(batch.is_cuda for batch in pinpool.torch.DataLoader(range(3), device="cuda"))


def test_a_batch_outlasts_its_copy_on_an_external_stream(stream):
    dataset = Made(lambda index: torch.full((MIB,), index, dtype=torch.uint8), 30)
    device = DeviceArray(MIB)
    with patch_dataloader():
        batches = iter(data.DataLoader(dataset, None, num_workers=1, pin_memory=True))
        batch, target = next(batches), torch.as_tensor(device, device="cuda")
        with stopped(stream.handle):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
                target.copy_(batch, non_blocking=True)
            del batch
            assert len([next(batches)[0].item() for _ in range(20)]) == 20
    assert device.read() == bytes(MIB)


def test_it_installs_without_cuda_and_covers_a_later_import():
    pytest.importorskip("torchdata")
    run_python("""
        import sys, torch, pinpool.torch, samples
        with pinpool.torch.patch_dataloader():
            assert not torch.cuda.is_initialized() and "torchdata" not in sys.modules
            from torchdata.stateful_dataloader import StatefulDataLoader
            loader = StatefulDataLoader(range(4), num_workers=1, pin_memory=True)
            assert len(list(loader)) == samples.fast_batches_of(loader) == 4
        assert len(list(loader)) == samples.fast_batches_of(loader) == 4
        kept = torch.empty(12345, dtype=torch.uint8, pin_memory=True)
        pinpool.wait(kept)  # which knows only a pool's blocks
    """)


def test_without_install_loaders_stay_stock_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    output = run_python("""
        import torch, pinpool.torch, samples
        pinpool.torch._allocator.build._PREBUILT /= "absent"
        patch = pinpool.torch.patch_dataloader()
        for workers in (0, 1):
            loader = torch.utils.data.DataLoader(range(3), num_workers=workers, pin_memory=True)
            assert all(batch.is_pinned() for batch in loader)
            assert samples.fast_batches_of(loader) == 0
        assert patch.report().count("no C++ compiler") == 2
    """, "-Walways")  # fmt: skip
    assert output.count("FallbackWarning") == 1 and "Install g++" in output
