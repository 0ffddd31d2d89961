"""Whatever pinned memory a tensor lies in, its copies hold it, and nothing else does."""

import ctypes
import gc
import os
import threading
from ctypes import byref, c_void_p

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import pinpool
import runtime
from pinpool.torch import DataLoader, empty, pin_in_place, to_host, wait
from runtime import MIB, Stream, calls_on_this_thread, eventually, keep_busy, stopped

pytestmark = pytest.mark.filterwarnings("ignore:pin_in_place leaves tensors unpinned")
SNAPSHOT = {"pin_memory": True, "non_blocking": True}


def ordinary(value):
    return torch.full((MIB,), value, dtype=torch.uint8)


def from_a_loader(value):
    return next(iter(DataLoader([ordinary(value)], None, num_workers=1, pin_memory=True)))


def from_a_loader_without_workers(value):
    return next(iter(DataLoader([ordinary(value)], None, pin_memory=True)))


def from_a_resize(value):
    return empty(9, torch.uint8).resize_(MIB).fill_(value)


def from_an_array(value):
    return torch.from_numpy(pinpool.default_pool().empty(MIB, "uint8")).fill_(value)


def from_a_buffer(value):
    return torch.frombuffer(pinpool.default_pool().alloc(MIB), dtype=torch.uint8).fill_(value)


IN_A_POOL = {
    "empty": lambda value: empty(MIB, torch.uint8).fill_(value),
    "empty, through NumPy": lambda value: torch.from_numpy(empty(MIB, torch.uint8).numpy()).fill_(
        value
    ),
    "to_host": lambda value: to_host(ordinary(value), pin_memory=True),
    "resized": from_a_resize,
    "batch, no workers": from_a_loader_without_workers,
    "array": from_an_array,
    "buffer": from_a_buffer,
}
MAKERS = {
    **IN_A_POOL,
    "batch": from_a_loader,
    "in place": lambda value: pin_in_place(ordinary(value)),
}
each_in_a_pool = pytest.mark.parametrize("make", IN_A_POOL.values(), ids=IN_A_POOL)
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
each_stream = pytest.mark.parametrize(
    "make_stream",
    [
        torch.cuda.default_stream,
        torch.cuda.Stream,
        lambda: torch.cuda.ExternalStream(Stream().handle),
    ],
    ids=["default", "side", "external"],
)


@pytest.fixture
def target():
    """Leaves idle memory, so that nothing is pinned behind a stopped stream."""
    gc.collect()
    [from_a_buffer(0) for _ in range(12)]
    [ordinary(0).pin_memory() for _ in range(12)]
    yield ordinary(0).cuda()
    torch.cuda.synchronize()
    pinpool.default_pool().trim(1 << 30)


def churn(make):
    """Whatever is reused too early is overwritten."""
    for _ in range(2):
        [make(6) if make in IN_A_POOL.values() else ordinary(6).pin_memory() for _ in range(4)]
        [ordinary(6) for _ in range(4)]


@each_stream
@each_kind
def test_a_tensor_may_be_dropped_under_its_copy(make, make_stream, target):
    stream, tensors = make_stream(), [make(5).detach()]
    keep_busy(stream, 0.2)
    with torch.cuda.stream(stream):
        target.copy_(tensors.pop(), non_blocking=True)
    churn(make)
    stream.synchronize()
    assert target.cpu().eq(5).all()


@pytest.mark.shim
@each_kind
@pytest.mark.parametrize("dies", ["in the capture", "after it"])
def test_a_graph_keeps_the_tensor_that_it_copies(make, dies, target, stream):
    tensors = [make(5)]
    current = torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))
    with current, stream.capturing() as destroy_graph:
        target.copy_(tensors.pop() if dies == "in the capture" else tensors[0], non_blocking=True)
    tensors.clear()
    churn(make)
    stream.launch(destroy_graph)
    assert target.cpu().eq(5).all()
    destroy_graph()
    eventually(lambda: not pinpool.default_pool().stats().held_bytes)


@pytest.mark.shim
def test_a_graph_keeps_a_tensor_that_is_made_in_its_capture_for_its_kernels(pool, stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)), stream.capturing() as destroy:
        empty(MIB, torch.uint8, pool=pool)
    assert pool.stats().held_bytes == MIB
    destroy()


@pytest.mark.shim
@each_in_a_pool
def test_a_stream_that_did_not_copy_a_tensor_does_not_hold_it(make, target):
    stats = pinpool.default_pool().stats
    with stopped(torch.cuda.Stream()):
        target.copy_(make(5), non_blocking=True)
        torch.cuda.current_stream().synchronize()
        eventually(lambda: stats().pending_bytes == 0)


@pytest.mark.simulator("it counts CUDA's calls")
@each_in_a_pool
def test_dropping_a_tensor_that_nothing_copied_makes_no_cuda_call(make, target):
    tensor = make(5)
    before = calls_on_this_thread()
    del tensor
    assert calls_on_this_thread() == before


def test_tensors_come_and_go_beside_another_threads_captures():
    def repeat():
        while not done.is_set():
            empty(1000), pinpool.default_pool().empty(1000)

    handle, graph, done = c_void_p(torch.cuda.Stream().cuda_stream), c_void_p(), threading.Event()
    (thread := threading.Thread(target=repeat)).start()
    try:
        for _ in range(300):
            runtime.call("cudaStreamBeginCapture", handle, 1)
            ctypes.CDLL(None).usleep(100)
            runtime.call("cudaStreamEndCapture", handle, byref(graph))
            runtime.call("cudaGraphDestroy", graph)
    finally:
        done.set()
        thread.join()


@each_stream
@pytest.mark.parametrize("make", [*MAKERS.values(), lambda value: ordinary(value).pin_memory()])
def test_a_wait_covers_the_programs_own_copy(make, make_stream):
    tensor, source, stream = make(5), ordinary(7).cuda(), make_stream()
    torch.cuda.synchronize()
    keep_busy(stream, 0.1)
    with torch.cuda.stream(stream):
        tensor.copy_(source, non_blocking=True)
    wait({"part": tensor[9:]})
    assert tensor.eq(7).all()


def test_a_wait_covers_a_download_and_a_launch_while_a_graph_holds_the_tensor(stream):
    sevens, nines = ordinary(7).cuda(), ordinary(9).cuda()
    wait(to_host(sevens, **SNAPSHOT))
    keep_busy(0, 0.2)
    snapshot = to_host(sevens, **SNAPSHOT)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)), stream.capturing() as destroy:
        snapshot.copy_(nines, non_blocking=True)
    wait(snapshot)
    assert snapshot.eq(7).all()
    executable = c_void_p(
        runtime.made_by("cudaGraphInstantiate", destroy.args[1], ctypes.c_size_t())
    )
    keep_busy(stream.handle, 0.2)
    runtime.call("cudaGraphLaunch", executable, c_void_p(stream.handle))
    wait(snapshot)
    assert snapshot.eq(9).all()
    runtime.call("cudaGraphExecDestroy", executable)
    destroy()


def outcome_in_a_child(work):
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except pinpool.ForkedError:
            os._exit(1)
        finally:
            os._exit(2)
    return ["returns", "refuses", "fails"][os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


DOWNLOADS = {
    "snapshot": lambda source: to_host(source, **SNAPSHOT),
    "copy_": lambda source: empty(MIB, torch.uint8).copy_(source, non_blocking=True),
    "into an array": lambda source: from_an_array(0).copy_(source, non_blocking=True),
    "to": lambda source: source.to("cpu", non_blocking=True),
}


@pytest.mark.parametrize("download", DOWNLOADS.values(), ids=DOWNLOADS)
def test_a_forked_childs_wait_refuses_a_download_that_is_running(download, target):
    wait(download(target))
    with stopped(torch.cuda.current_stream()):
        tensor = download(target)
        assert outcome_in_a_child(lambda: wait(tensor)) == "refuses"


def test_a_forked_childs_wait_returns_for_what_has_its_data(target):
    tree = [to_host(target), ordinary(1), torch.empty(0)]
    if runtime.has_shim():
        wait(snapshot := to_host([target, target.as_subclass(Marked)], **SNAPSHOT))
        tree.append(snapshot)
    assert outcome_in_a_child(lambda: (wait(tree), to_host(tree))) == "returns"


@pytest.mark.parametrize("conf", ["", "pinned_use_cuda_host_register:True"])
def test_a_forked_childs_wait_refuses_what_may_be_pinned_by_others(target, monkeypatch, conf):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", conf)
    tensor = ordinary(1) if conf else ordinary(1).share_memory_()
    assert outcome_in_a_child(lambda: wait(tensor)) == "refuses"


def in_a_module(tensor):
    module = torch.nn.Sequential(torch.nn.Module())
    module[0].register_buffer("state", tensor)
    return module


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        made.inner = inner
        return made

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def sparse(values):
    return torch.sparse_coo_tensor(torch.arange(MIB)[None], values, check_invariants=False)


@pytest.mark.parametrize("wrap", [in_a_module, Wrapper, sparse])
def test_a_wait_finds_the_tensors_inside_others(wrap):
    tensor, source = empty(MIB, torch.uint8).zero_(), ordinary(7).cuda()
    wrapped = wrap(tensor)
    keep_busy(0, 0.1)
    tensor.copy_(source, non_blocking=True)
    wait([wrapped])
    assert tensor.eq(7).all()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_forked_child_keeps_a_batchs_small_tensors(workers):
    batches = iter(DataLoader(torch.arange(30), num_workers=workers, pin_memory=True))
    is_intact = runtime.fork_reader(next(batches).numpy(), 0)
    assert sum(batch.item() for batch in batches) == 435 and is_intact()


@pytest.mark.shim
def test_a_batch_that_is_not_pinned_may_outlive_its_stream(target, stream):
    (batch,) = DataLoader([ordinary(5)], None, num_workers=1)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        target.copy_(batch, non_blocking=True)
    stream.synchronize()
    runtime.call("cudaStreamDestroy", c_void_p(stream.handle))
    del batch
    assert target.cpu().eq(5).all()


class Marked(torch.Tensor):
    pass


@each_in_a_pool
def test_a_forked_child_keeps_what_it_inherited(make):
    is_intact = runtime.fork_reader(make(5).numpy(), 5)
    churn(make)
    pinpool.default_pool().trim()
    churn(make)
    assert is_intact()


@pytest.mark.no_shim
@pytest.mark.parametrize("make", [from_a_loader, IN_A_POOL["empty"], IN_A_POOL["to_host"]])
def test_with_no_shim_a_tensor_is_kept_only_while_the_child_runs(make):
    tensor = make(5)
    storage = StorageWeakRef(tensor.untyped_storage())
    is_intact = runtime.fork_reader(tensor.numpy(), 5)
    del tensor
    churn(make)
    assert not storage.expired() and is_intact()
    eventually(lambda: make(6).is_pinned() and storage.expired())


def test_a_record_covers_another_librarys_copy_of_a_tensor(stream, target):
    device, tensor = runtime.DeviceArray(MIB), empty(MIB, torch.uint8).fill_(5)
    with stopped(stream.handle):
        stream.copy(device, tensor.data_ptr())
        pinpool.record(tensor, stream)
        del tensor
        [empty(MIB, torch.uint8).fill_(6) for _ in range(8)]
    assert device.read() == b"\5" * MIB


@pytest.mark.no_shim
@pytest.mark.parametrize("timeout", [None, 60])
def test_with_no_shim_dropped_buffers_never_fill_the_budget(target, timeout):
    pool = pinpool.Pool(max_pinned="2M")
    for _ in range(5):
        pool.alloc(2 * MIB, timeout=timeout)
    kept = [pool.alloc(2 * MIB)]
    (freeing := threading.Timer(0.1, kept.clear)).start()
    assert len(pool.alloc(2 * MIB, timeout=60)) == 2 * MIB
    freeing.join()
    pool.close()


@pytest.mark.parametrize("end", [pinpool.Registration.close, id])
def test_a_registration_outlasts_pytorchs_copy(pool, target, end):
    tensor, stream = ordinary(5), torch.cuda.Stream()
    registrations = [pool.register(tensor)]
    keep_busy(stream, 0.2)
    with torch.cuda.stream(stream):
        target.copy_(tensor, non_blocking=True)
    end(registrations.pop())
    eventually(lambda: not pool.stats().pinned_bytes)
    assert stream.query() and target.cpu().eq(5).all()
