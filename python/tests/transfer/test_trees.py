"""to_device and to_host, against .to()."""

import copy
import dataclasses
import gc
import io
import random
import threading
import weakref
from collections import OrderedDict, UserDict, UserString, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import pinpool
from pinpool.torch import to_device, to_host, wait
from runtime import MIB, TWO_GPUS, eventually, keep_busy, run_python, stopped

Pair = namedtuple("Pair", "first second")
DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]
TO_HOST = [{}, {"non_blocking": True}, {"pin_memory": True}]
SNAPSHOT = {"pin_memory": True, "non_blocking": True}


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


class Marked(torch.Tensor):
    pass


def random_tensor(draw):
    shape = [draw.choice([1, 2, 3, 17, 40] * 4 + [0]) for _ in range(draw.randrange(4))]
    if draw.random() < 0.03:
        shape = [3, 5, 211, 199]
    tensor = torch.randint(100, shape).to(draw.choice(DTYPES))
    change = draw.randrange(12)
    if change == 0:
        return tensor.permute(draw.sample(range(len(shape)), len(shape)))
    if change == 1:
        return tensor.reshape(2, 3, 1, -1) if tensor.numel() % 6 == 0 < tensor.numel() else tensor
    if change == 2 and shape:
        return tensor[1:] if draw.random() < 0.5 else tensor[..., ::2]
    if change == 3:
        return tensor.expand(3, *shape)
    if change == 4:
        return torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    if change == 5:
        return tensor.pin_memory()
    if change == 6:
        return torch.nn.Parameter(torch.rand(shape), requires_grad=draw.random() < 0.5)
    return tensor.as_subclass(Marked) if change == 7 else tensor


def random_tree(draw, depth=3):
    if depth == 0 or draw.random() < 0.2:
        others = [None, "text", 1.5, b"bytes", {1}, range(10**12), UserString("ab")]
        return draw.choice(others) if draw.random() < 0.2 else random_tensor(draw)
    items = [random_tree(draw, depth - 1) for _ in range(draw.randrange(2, 5))]
    named = {f"key{draw.random()}": item for item in items}
    makers = [list, tuple, deque, lambda _: Pair(*items[:2]), lambda _: Record(*items[:2])]
    mappings = [dict, OrderedDict, UserDict, MappingProxyType, lambda m: defaultdict(list, m)]
    return draw.choice(makers)(items) if draw.random() < 0.5 else draw.choice(mappings)(named)


def pairs(source, result):
    """Each tensor with its result. All else must be as it was."""
    if isinstance(source, torch.Tensor):
        yield source, result
        return
    assert type(result) is type(source)
    if isinstance(source, Record):
        source, result = vars(source), vars(result)
    if isinstance(source, Mapping):
        assert list(result) == list(source)
        source, result = list(source.values()), list(result.values())
    if isinstance(source, list | tuple | deque):
        for both in zip(source, result, strict=True):
            yield from pairs(*both)
    else:
        assert result is source


def facts(tensor):
    grad = tensor.requires_grad, tensor.is_leaf
    return type(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), grad


def check(source, result, device):
    storages = set()
    for tensor, moved in pairs(source, result):
        expected = tensor.to(device)
        assert facts(moved) == facts(expected)
        assert moved.cpu().equal(expected.cpu())
        if moved is not tensor and moved.numel():
            assert moved.untyped_storage().nbytes() == moved.nbytes
            assert moved.data_ptr() not in storages
            storages.add(moved.data_ptr())


@pytest.mark.parametrize("seed", range(40))
def test_any_tree_moves_as_by_to(seed):
    torch.manual_seed(seed)
    tree = random_tree(random.Random(seed))
    with torch.set_grad_enabled(seed % 3 > 0):
        on_gpu = to_device(tree)
        check(tree, on_gpu, "cuda")
        check(on_gpu, to_device(on_gpu), "cuda")
        for flags in [*TO_HOST, SNAPSHOT]:
            back = to_host(on_gpu, **flags)
            if flags == SNAPSHOT:
                wait(back)
            check(on_gpu, back, "cpu")
            for _, moved in pairs(on_gpu, back):
                assert not moved.numel() or moved.is_pinned() == ("pin_memory" in flags)


@pytest.mark.parametrize("seed", range(10))
def test_a_snapshot_of_the_cpus_tensors_is_a_copy(seed):
    tree = random_tree(random.Random(seed))
    for tensor, same in pairs(tree, to_host(tree)):
        assert same is tensor
    for tensor, clone in pairs(tree, to_host(tree, **SNAPSHOT)):
        assert clone.equal(tensor)
        assert not clone.numel() or (clone.is_pinned() and clone.data_ptr() != tensor.data_ptr())


@pytest.mark.parametrize("flags", [*TO_HOST, SNAPSHOT])
def test_tied_weights_stay_tied_and_other_views_do_not(flags):
    weight = torch.rand(6, 6)
    views = [weight, weight.detach(), weight.t(), weight.t(), weight[:3], weight.view(torch.int32)]
    moved = to_device(views)
    back = to_host([*moved[:3], moved[2].detach(), *moved[4:]], **flags)
    wait(back)
    for results in (moved, back):
        assert results[0] is results[1] and results[2] is results[3]
        assert len({result.data_ptr() for result in results}) == 4
        assert all(result.cpu().equal(view) for result, view in zip(results, views, strict=True))


def test_nothing_outlives_the_call_until_a_collection():
    tree = {"tensors": [torch.rand(3)]}
    gc.disable()
    try:
        tensors = [tree["tensors"][0], to_device(tree)["tensors"][0]]
        tensors += [to_host(tensors, **flags)[1] for flags in [*TO_HOST, SNAPSHOT]]
        references = [weakref.ref(tensor) for tensor in tensors]
        del tree, tensors
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_gradient_flows_back():
    weight = torch.rand(3, requires_grad=True)
    to_host(to_device({"weight": weight}))["weight"].sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_what_is_not_plain_bytes_goes_by_to():
    packed, sparse = pack_sequence([torch.rand(3), torch.rand(2)]), torch.eye(3).to_sparse()
    moved, meta = to_device([packed, sparse]), to_device([torch.rand(2)], "meta")
    assert moved[0].data.is_cuda and moved[0].batch_sizes.is_cpu and meta[0].is_meta
    for flags in [*TO_HOST, SNAPSHOT]:
        back = to_host(moved, **flags)
        wait(back)
        assert back[0].data.equal(packed.data) and back[1].to_dense().equal(torch.eye(3))
    negated = torch.tensor([1 + 2j]).conj()
    assert to_host(negated, **SNAPSHOT).tolist() == [1 - 2j]


def test_cycles_and_containers_that_make_their_tensors():
    class Fresh(UserDict):
        def __getitem__(self, key):
            return self.data[key].detach()

    tree = [Fresh(tensor=torch.ones(3))]
    tree.append(tree)
    moved = to_device(tree)
    assert moved[1] is moved and moved[0]["tensor"].is_cuda and tree[0]["tensor"].is_cpu
    assert moved[0]["tensor"].cpu().tolist() == [1, 1, 1]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
        self.norm = torch.nn.BatchNorm1d(9)
        self.layers[1].weight = self.layers[0].weight
        self.devices = []

    def to(self, device):
        self.devices.append(device.type)
        return super().to(device)


@pytest.mark.parametrize("flags", [*TO_HOST, SNAPSHOT])
def test_a_module_moves_in_place_with_its_gradients(flags):
    model = Model()
    model.layers(torch.rand(9)).sum().backward()
    weight, before = model.layers[0].weight, copy.deepcopy(model.state_dict())
    grad, blocks = weight.grad.clone(), pinpool.default_pool().stats().total_blocks
    assert to_device({"model": model})["model"] is model
    assert pinpool.default_pool().stats().total_blocks > blocks
    assert all(tensor.is_cuda for tensor in [*model.state_dict().values(), weight, weight.grad])
    wait(to_host(model, **flags))
    assert model.layers[1].weight is weight and weight.is_leaf and weight.grad.equal(grad)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    assert weight.is_pinned() == ("pin_memory" in flags)
    assert model.devices == ["cuda", "cpu"] and "_apply" not in vars(model)


def test_a_submodule_may_keep_its_tensors_back():
    class Stays(torch.nn.Linear):
        def _apply(self, *_):
            return self

    model = to_device(torch.nn.Sequential(Stays(2, 2), torch.nn.Linear(2, 2)))
    assert model[0].weight.is_cpu and model[1].weight.is_cuda


def test_both_ways_follow_the_current_stream_and_free_their_sources():
    stream, sevens = torch.cuda.Stream(), torch.full((MIB,), 7).cuda()
    pinned, ordinary = torch.zeros_like(sevens, device="cpu").pin_memory(), torch.full((99,), 8)
    with torch.cuda.stream(stream):
        keep_busy(stream, 0.2)
        pinned.copy_(sevens, non_blocking=True)
        moved = to_device([pinned, ordinary])
        pinned.zero_(), ordinary.zero_()
        assert moved[0].cpu().eq(7).all() and moved[1].cpu().eq(8).all()
        keep_busy(stream, 0.2)
        moved[0].copy_(pinned, non_blocking=True)
        assert not to_host(moved)[0].any()


def test_a_snapshot_returns_at_once_and_another_thread_can_wait_for_it():
    weights, step = to_device([torch.full((MIB,), n) for n in range(5)]), torch.tensor(1.0)
    state = {"weights": weights, "step": step, "groups": [{"rate": 0.1}]}
    zeros, file = torch.zeros_like(weights[4], device="cpu").pin_memory(), io.BytesIO()
    wait(to_host(state, **SNAPSHOT))  # so that nothing is pinned behind the stopped stream
    eventually(lambda: not pinpool.default_pool().stats().pending_bytes)
    with stopped(torch.cuda.current_stream()):
        snapshot = to_host(state, **SNAPSHOT)
        writer = threading.Thread(target=lambda: (wait(snapshot), torch.save(snapshot, file)))
        writer.start()
        weights[4].copy_(zeros, non_blocking=True)
        step += 1
        state["groups"][0]["rate"] = 0.2
        writer.join(0.1)
        assert writer.is_alive()
    writer.join()
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert all(weight.eq(n).all() for n, weight in enumerate(saved["weights"]))
    assert saved["step"] == 1 and saved["groups"] == [{"rate": 0.1}]


@pytest.mark.shim
@pytest.mark.slow
def test_a_snapshot_pins_once_and_a_kept_tensor_keeps_no_other():
    run_python("""
        import pinpool, torch
        from runtime import MIB, eventually
        tree = [torch.zeros(size, dtype=torch.uint8).cuda() for size in [33 * MIB, 5, 9000] * 4]
        stats = pinpool.default_pool().stats
        for _ in range(3):
            kept = None
            eventually(lambda: stats().pending_bytes == stats().live_bytes == 0)
            kept = pinpool.torch.to_host(tree, pin_memory=True, non_blocking=True)[3]
            assert stats().live_bytes == 33 * MIB
        assert stats().pin_calls == 1 and stats().pinned_bytes < 1.05 * 4 * 33 * MIB
    """)


@pytest.mark.shim
@pytest.mark.slow
def test_trees_move_when_the_budget_is_spent():
    run_python("""
        import pinpool, pytest, torch
        kept = pinpool.default_pool(max_pinned="2M").alloc(2 << 20)
        tree = [torch.rand(1 << 20), torch.rand(5)]
        moved = pinpool.torch.to_device(tree)
        assert all(map(torch.equal, pinpool.torch.to_host(moved), tree))
        with pytest.raises(pinpool.BudgetError, match="max_pinned"):
            pinpool.torch.to_host(moved, pin_memory=True)
    """)


@pytest.mark.simulator(TWO_GPUS)
@pytest.mark.slow
def test_another_gpu_gets_its_own_stream_and_the_first_no_context():
    run_python("""
        import pinpool, torch
        from runtime import keep_busy
        moved = pinpool.torch.to_device([torch.ones(99), torch.ones(7)], 1)
        assert all(tensor.device.index == 1 for tensor in moved)
        assert pinpool.torch.to_host(moved, pin_memory=True)[0].eq(1).all()
        assert not torch._C._cuda_hasPrimaryContext(0)
        moved.append(torch.ones(3).cuda(0))
        twos = torch.full((99,), 2.0).pin_memory()
        with torch.cuda.device(1):
            keep_busy(0, 0.2)
            moved[0].copy_(twos, non_blocking=True)
        assert [int(tensor[0]) for tensor in pinpool.torch.to_host(moved)] == [2, 1, 1]
    """)


@pytest.mark.gpu("PyTorch gathers such views with a kernel")
def test_views_with_gaps_come_back_dense():
    whole = torch.rand(8, 8, device="cuda")
    for flags in [*TO_HOST, SNAPSHOT]:
        views = [whole[:, ::2], whole[0].expand(3, 8), whole.t()[::2]]
        check(views, to_host(views, **flags), "cpu")


@pytest.mark.parametrize(
    "finish",
    [
        lambda snapshot: wait(snapshot.values()) or snapshot,
        lambda snapshot: wait(iter([snapshot["a"].as_subclass(Marked)[1:]])) or snapshot,
        lambda snapshot: wait(again := to_host(snapshot, **SNAPSHOT)) or again,
        to_host,
        lambda snapshot: to_host(snapshot, pin_memory=True),
    ],
)
def test_every_way_to_a_running_snapshots_data_waits(finish):
    source = torch.rand(1000)
    on_gpu = to_device({"a": source})
    keep_busy(0, 0.1)
    assert finish(to_host(on_gpu, **SNAPSHOT))["a"].equal(source)


def test_a_modules_own_code_sees_its_data():
    class Reads(torch.nn.Linear):
        def to(self, device):
            self.seen = super().to(device).weight.detach().cpu().clone()
            return self

    model = to_device(Reads(50, 50))
    expected = model.seen
    keep_busy(0, 0.1)
    assert to_host(model, **SNAPSHOT).seen.equal(expected)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_what_cannot_be_pinned_is_still_copied():
    quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    snapshot = to_host([quantized, torch.nn.LazyLinear(3).state_dict()], **SNAPSHOT)
    wait(snapshot)
    assert snapshot[0] is not quantized and snapshot[0].equal(quantized)


def test_a_dataclass_moves_its_derived_attributes():
    record = Record(torch.ones(3), None)
    vars(record)["derived"] = record.first + 1
    assert to_device(record).derived.is_cuda and record.derived.is_cpu
