"""Tensors that are pinned where they are."""

import copy
import gc
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import pinpool
from pinpool.torch import DataLoader, pin_in_place, to_device
from runtime import MIB, eventually, keep_busy, stopped

pytestmark = pytest.mark.shim
SIZE = 40 * MIB  # malloc unmaps this much at once, so a use after the free faults


def fives():
    return torch.full((SIZE,), 5, dtype=torch.uint8)


def pinned(pool):
    return pool.stats().pinned_bytes


@pytest.fixture
def device():
    return torch.zeros(SIZE, dtype=torch.uint8).cuda()


@pytest.fixture
def pool(pool):
    yield pool
    gc.collect()
    eventually(lambda: pinned(pool) == 0)


def test_the_whole_storage_is_pinned_until_its_last_tensor_dies(pool):
    parameter = torch.nn.Parameter(torch.rand(1000, 100))
    address, view = parameter.data_ptr(), parameter.data[5:7, ::2]
    assert pin_in_place(view, pool=pool) is view and pin_in_place(parameter, pool=pool) is parameter
    del view
    gc.collect()
    assert parameter.is_pinned() and parameter.data_ptr() == address
    assert parameter.nbytes <= pinned(pool) <= parameter.nbytes + 8192


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_it_may_die_under_a_copy(pool, device, is_in_a_cycle):
    tensor, stream = pin_in_place(fives(), pool=pool), torch.cuda.Stream()
    tensor.itself = tensor if is_in_a_cycle else None
    with stopped(stream):
        with torch.cuda.stream(stream):
            device.copy_(tensor, non_blocking=True)
        del tensor
        gc.collect()
        assert torch.zeros(SIZE, dtype=torch.uint8).sum() == 0 and pinned(pool) >= SIZE
    assert device.cpu().eq(5).all()


def test_it_may_die_in_a_capture_that_copies_it(pool, device, stream):
    tensor = pin_in_place(fives(), pool=pool)
    current = torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))
    with current, stream.capturing() as destroy_graph:
        device.copy_(tensor, non_blocking=True)
        del tensor
    pool.trim()
    stream.launch(destroy_graph)
    assert device.cpu().eq(5).all() and pinned(pool) >= SIZE
    destroy_graph()


def test_it_may_die_in_a_forked_child(pool, device):
    tensor = pin_in_place(fives(), pool=pool)
    if not (child := os.fork()):
        is_whole = (tensor.numpy() == 5).all()
        del tensor
        os._exit(not is_whole)
    assert os.waitpid(child, 0)[1] == 0
    assert tensor.is_pinned() and device.copy_(tensor, non_blocking=True).cpu().eq(5).all()


MOVES = {
    "resize_": lambda tensor: tensor.resize_(2 * SIZE),
    "the storage's resize_": lambda tensor: tensor.untyped_storage().resize_(2 * SIZE),
    "out=": lambda tensor: torch.cat([fives(), fives()], out=tensor[:0]),
    "a write beside a lazy clone": lambda tensor: (torch._lazy_clone(tensor), tensor.add_(0)),
    "set_": lambda tensor: tensor.set_(fives()),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_memory_that_pytorch_leaves_is_unpinned_after_its_copy(pool, device, move):
    tensor = pin_in_place(fives(), pool=pool)
    assert type(tensor.untyped_storage()) is torch.UntypedStorage
    keep_busy(torch.cuda.current_stream(), 0.2)
    device.copy_(tensor, non_blocking=True)
    move(tensor)
    assert torch.zeros(SIZE, dtype=torch.uint8).sum() == 0
    eventually(lambda: pinned(pool) == 0)
    assert device.cpu().eq(5).all() and tensor[:SIZE].eq(5).all() and not tensor.is_pinned()
    assert pin_in_place(tensor, pool=pool).is_pinned()


def test_the_last_lazy_clone_keeps_the_pin(pool):
    clone = torch._lazy_clone(pin_in_place(fives(), pool=pool))
    assert pin_in_place(clone.add_(1), pool=pool).is_pinned() and clone.eq(6).all()
    assert SIZE <= pinned(pool) < 2 * SIZE


@pytest.mark.parametrize("size", [100, MIB])
def test_a_batch_that_is_not_pinned_can_be(pool, size):
    (batch,) = DataLoader([torch.full((size,), 5)], num_workers=1)
    address, stream = batch.data_ptr(), torch.cuda.Stream()
    assert pin_in_place(batch, pool=pool).is_pinned() and batch.data_ptr() == address
    keep_busy(stream, 0.2)
    with torch.cuda.stream(stream):
        copy = batch.to("cuda", non_blocking=True)
    del batch
    list(DataLoader([torch.full((size,), 6)] * 4, num_workers=1))
    stream.synchronize()
    assert copy.cpu().eq(5).all()


def test_a_file_that_pytorch_maps_stays_shared(pool, tmp_path):
    tensor = torch.from_file(str(tmp_path / "weights"), True, 1000, dtype=torch.uint8)
    assert pin_in_place(tensor, read_only=True, pool=pool).is_pinned() and tensor.is_shared()
    assert tensor.untyped_storage().filename == str(tmp_path / "weights")


@pytest.fixture(params=["file_descriptor", "file_system"])
def strategy(request, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", request.param)


@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, ForkingPickler.dumps])
def test_a_move_to_shared_memory_unpins_it_after_its_copy(pool, device, share, strategy):
    tensor = pin_in_place(fives(), pool=pool)
    keep_busy(torch.cuda.current_stream(), 0.3)
    device.copy_(tensor, non_blocking=True)
    sent = share(tensor)
    assert tensor.is_shared() and not tensor.is_pinned()
    eventually(lambda: pinned(pool) == 0)
    assert device.cpu().eq(5).all() and tensor.eq(5).all()
    assert (sent if sent is tensor else pickle.loads(sent)).is_shared()


def test_one_that_is_shared_already_stays_pinned_and_shared(pool, strategy):
    tensor = pin_in_place(torch.ones(1000).share_memory_(), pool=pool)
    pickle.loads(ForkingPickler.dumps(tensor.share_memory_())).zero_()
    assert tensor.is_pinned() and tensor.sum() == 0


def test_a_move_to_the_other_kind_of_shared_memory_unpins_it(pool, strategy, monkeypatch):
    tensor = pin_in_place(torch.ones(1000).share_memory_(), pool=pool)
    (other,) = {"file_descriptor", "file_system"} - {torch.multiprocessing.get_sharing_strategy()}
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", other)
    assert pickle.loads(ForkingPickler.dumps(tensor)).sum() == 1000 and pinned(pool) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint16, torch.float8_e4m3fn])
def test_it_is_saved_and_copied_as_any_tensor(pool, dtype):
    tensor, file = pin_in_place(torch.rand(1000).mul(9).to(dtype), pool=pool), io.BytesIO()
    torch.save([tensor], file)
    assert b"pinpool" not in file.getvalue() + pickle.dumps([tensor, tensor.untyped_storage()])
    file.seek(0)
    for other in (torch.load(file)[0], copy.deepcopy(tensor)):
        assert other.float().equal(tensor.float()) and not other.is_pinned()
        assert other.share_memory_().is_shared()


def test_two_threads_may_send_it_at_once(pool, device):
    tensor = pin_in_place(fives(), pool=pool)
    keep_busy(torch.cuda.current_stream(), 0.3)
    device.copy_(tensor, non_blocking=True)
    with ThreadPoolExecutor(2) as threads:
        messages = list(threads.map(ForkingPickler.dumps, [tensor, tensor]))
    assert all(
        b"pinpool" not in bytes(each) and pickle.loads(each).eq(5).all() for each in messages
    )


def test_a_second_tensor_on_the_same_memory_stays_pinned(pool, device):
    array = np.ones(SIZE, np.uint8)
    first, second = (pin_in_place(torch.from_numpy(array), pool=pool) for _ in "12")
    del first
    assert second.is_pinned()
    keep_busy(torch.cuda.current_stream(), 0.3)
    device.copy_(second, non_blocking=True)
    del second
    third = pin_in_place(torch.from_numpy(array[:100]), pool=pool)
    last = pin_in_place(torch.from_numpy(array[-100:]), pool=pool)
    eventually(lambda: pinned(pool) < MIB)
    assert third.is_pinned() and last.is_pinned()
    with pytest.raises(pinpool.InvalidError, match="overlap"):
        pin_in_place(torch.from_numpy(array), pool=pool)


def test_a_tensor_on_anothers_array_shares_its_pin_and_both_can_die(pool):
    first = pin_in_place(fives(), pool=pool)
    second = pin_in_place(torch.from_numpy(first.numpy()[9:]), pool=pool)
    assert pin_in_place(first, pool=pool).is_pinned() and second.is_pinned()
    del first, second
    assert pinned(pool) == 0


@pytest.mark.no_shim
def test_with_no_shim_it_warns_and_leaves_the_tensor_as_it_is(pool, monkeypatch):
    monkeypatch.setattr(pinpool.torch._warnings, "_given", set())
    tensor = fives()
    with pytest.warns(pinpool.torch.FallbackWarning, match="leaves tensors unpinned"):
        assert pin_in_place(tensor, pool=pool) is tensor and not tensor.is_pinned()


def test_the_budget_raises_or_waits_for_dead_tensors(device):
    pool = pinpool.Pool(max_pinned="50M")
    first, second = pin_in_place(fives(), pool=pool), fives()
    with pytest.raises(pinpool.BudgetError):
        pin_in_place(second, pool=pool)
    assert second.resize_(SIZE + 1).numel() == SIZE + 1
    keep_busy(torch.cuda.current_stream(), 0.5)
    device.copy_(first, non_blocking=True)
    del first
    assert pin_in_place(second, pool=pool).is_pinned()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_mapped_file_needs_read_only(pool, tmp_path):
    np.save(tmp_path / "weights.npy", np.arange(100000))
    tensor = torch.from_numpy(np.load(tmp_path / "weights.npy", mmap_mode="r"))
    with pytest.raises(pinpool.InvalidError, match="read-only"):
        pin_in_place(tensor, pool=pool)
    assert pin_in_place(tensor, read_only=True, pool=pool).cuda().cpu().equal(tensor)


def test_what_has_no_memory_to_pin_is_refused_or_left():
    for odd in (torch.ones(2).cuda(), torch.ones(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(pinpool.InvalidError, match="strided tensor"):
            pin_in_place(odd)
    with pytest.raises(TypeError, match="ndarray"):
        pin_in_place(np.ones(2))
    for ready in (torch.empty(0), torch.ones(2).pin_memory()):
        assert type(pin_in_place(ready).untyped_storage()) is torch.UntypedStorage


@pytest.mark.parametrize("batch_size", [None, 2, 40])
def test_the_loader_and_to_device_send_it_with_no_copy_on_the_host(pool, batch_size, monkeypatch):
    rows = pin_in_place(torch.rand(80, 1 << 15), pool=pool)
    monkeypatch.setattr(torch, "stack", None)
    before = pinpool.default_pool().stats().total_blocks
    batches = list(DataLoader(rows, batch_size, device="cuda"))
    assert to_device({"rows": rows})["rows"].cpu().equal(rows)
    assert pinpool.default_pool().stats().total_blocks == before
    assert torch.cat([batch.cpu().flatten() for batch in batches]).equal(rows.flatten())
