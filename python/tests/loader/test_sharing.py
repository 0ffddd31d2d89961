"""Which tensors share memory: with each other, with the data set, and with the workers."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch.utils import data

from kinds import Opaque
from pinpool.torch import DataLoader
from runtime import MIB, run_python
from samples import Made

pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")


def first_of(kind, make, **how):
    return next(iter(kind(Made(make, 1), None, num_workers=1, **how))).content


def test_writes_reach_the_data_sets_shared_memory(mode):
    visits = torch.zeros(8, dtype=torch.int64).share_memory_()
    for batch in DataLoader(Made(lambda i: Opaque(visits[i:]), 8), None, num_workers=2, **mode):
        batch.content[0] += 1
    assert visits.tolist() == [1] * 8


@pytest.mark.listening
def test_memory_that_is_shared_by_name_stays_shared_and_kept_batches_spare_descriptors():
    run_python("""
        import resource, torch, pinpool.torch, samples
        from kinds import Opaque
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        rows = samples.Made(lambda i: torch.full((9,), i).share_memory_(), 300)
        kept = list(pinpool.torch.DataLoader(rows, None, num_workers=1))
        assert [row[8].item() for row in kept] == [*range(300)]

        torch.multiprocessing.set_sharing_strategy("file_system")
        visits = torch.zeros(()).share_memory_()
        for batch in pinpool.torch.DataLoader([Opaque(visits)] * 3, None, num_workers=1):
            batch.content += 1
        assert visits == 3
    """)


class Lease:
    """Its memory goes back to a pool when it is dropped."""

    def __init__(self, memory):
        self.memory = memory
        memory[:] = 1
        self.content = torch.from_numpy(memory)[1:]

    def __getstate__(self):
        return {"content": self.content, "memory": np.empty(0)}

    def __del__(self):
        self.memory[:] = -1


@pytest.mark.parametrize("length", [9, MIB])
def test_an_arrays_bytes_are_read_while_its_batch_lives(mode, length):
    assert first_of(DataLoader, lambda _: Lease(np.empty(length)), **mode).eq(1).all()


@pytest.mark.parametrize("is_refilled", [False, True])
def test_a_table_that_comes_with_each_batch_is_not_copied_for_each(mode, is_refilled):
    table = torch.zeros(MIB)
    rows = Made(lambda index: Opaque(table.fill_(index) if is_refilled else table), 6)
    kept = [batch.content for batch in DataLoader(rows, None, num_workers=1, **mode)]
    assert [each[0].item() for each in kept] == [index * is_refilled for index in range(6)]
    assert len({each.data_ptr() for each in kept}) == (6 if is_refilled else 2)


def test_a_mapped_file_arrives_as_a_copy(tmp_path):
    (tmp_path / "table").write_bytes(bytes(range(9)))
    table = torch.from_file(str(tmp_path / "table"), size=9, dtype=torch.uint8)
    assert first_of(DataLoader, lambda _: Opaque(table[2:])).tolist() == [*range(2, 9)]


class Uneven(data.IterableDataset):
    """The second worker's only batch waits for its turn until that worker has left."""

    def __init__(self):
        self.table = torch.arange(2).share_memory_()
        self.pid = multiprocessing.Value("i")

    def __iter__(self):
        if data.get_worker_info().id == 1:
            self.pid.value = os.getpid()
        while data.get_worker_info().id == 0 and not self._has_left():
            pass
        yield Opaque(self.table[data.get_worker_info().id])

    def _has_left(self):
        try:
            with open(f"/proc/{self.pid.value}/stat") as stat:
                return stat.read().split()[2] == "Z"
        except FileNotFoundError:
            return self.pid.value > 0


def test_shared_memory_arrives_though_its_worker_leaves_before_its_turn(mode):
    loader = DataLoader(Uneven(), None, num_workers=2, timeout=60, **mode)
    assert [batch.content.item() for batch in loader] == [0, 1]


def test_abandoned_epochs_leave_no_descriptors_in_a_worker():
    table = torch.zeros(2).share_memory_()
    rows = Made(lambda _: (Opaque(table), len(os.listdir("/proc/self/fd"))))
    loader = DataLoader(rows, None, num_workers=1, persistent_workers=True)
    counts = [next(iter(loader))[1] for _ in range(30)]
    assert counts[-1] < counts[1] + 10


def test_a_view_of_a_samples_own_large_storage_brings_it_as_the_stock_loaders_does(mode):
    def make(_):
        return Opaque(torch.arange(4 * MIB)[7:9])

    ours, stock = first_of(DataLoader, make, **mode), first_of(data.DataLoader, make)
    assert ours.untyped_storage().nbytes() == stock.untyped_storage().nbytes()
    assert ours.storage_offset() == 7 and ours.tolist() == [7, 8]


@pytest.mark.parametrize(
    "wrap", [lambda table: table, lambda table: torch.from_numpy(table.numpy())]
)
def test_views_of_a_large_data_set_share_their_bytes_and_come_without_the_rest(mode, wrap):
    kept = torch.arange(4 * MIB).view(1024, -1)

    def make(_):
        table = wrap(kept)
        return Opaque([table[500, 3:], table[500, 5:9].view(torch.int32), table[9, ::2]])

    row, part, other = views = first_of(DataLoader, make, **mode)
    for view, expected in zip(views, make(0).content, strict=True):
        assert view.equal(expected) and not view.is_pinned()
    part.zero_()
    assert row[1:7].count_nonzero() == 2 and other.stride() == (2,)
    assert row.untyped_storage().nbytes() + other.untyped_storage().nbytes() < MIB


@pytest.mark.parametrize("shift", [1, 4])
def test_a_large_tables_columns_are_copied_unless_they_overlap(shift):
    table = torch.arange(4 * MIB).view(1024, -1)
    inputs, labels = first_of(DataLoader, lambda _: Opaque([table[:, :4], table[:, shift:8]]))
    assert inputs.equal(table[:, :4]) and labels.equal(table[:, shift:8])
    labels.zero_()
    assert inputs[:, 1:].any() == inputs.is_contiguous() == (shift == 4)


@pytest.mark.parametrize("view", [lambda x: x.unfold(0, 512, 1), lambda x: x.expand(512, -1)])
def test_an_overlapping_view_is_not_spelt_out_on_its_way(mode, view):
    values = torch.arange(1 << 14)
    loader = DataLoader(Made(lambda _: Opaque(view(values)), 1), None, num_workers=1, **mode)
    assert next(iter(loader)).content.equal(view(values))
    if "pin_memory" not in mode or view(values).stride(0):  # PyTorch cannot pin an expanded one
        loader = DataLoader(Made(lambda _: view(values), 1), None, num_workers=1, **mode)
        assert next(iter(loader)).cpu().equal(view(values))
    assert loader.stats().fast_bytes + loader.stats().slow_bytes < 2 * values.nbytes
