"""to_device and to_host, against .to()."""

import copy
import gc
import random
import weakref
from collections import UserDict

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import pinpool
from pinpool.torch import to_device, to_host, wait
from random_trees import SNAPSHOT, TO_HOST, Record, facts, pairs, random_tree
from runtime import MIB, TWO_GPUS, keep_busy, run_python


def tensor_pairs(source, result):
    for leaf, moved in pairs(source, result):
        assert torch.is_tensor(leaf) or moved is leaf
        if torch.is_tensor(leaf):
            yield leaf, moved


def check(source, result, device):
    owners = {}  # by the results' addresses
    for tensor, moved in tensor_pairs(source, result):
        expected = tensor.to(device)
        assert facts(moved) == facts(expected)
        assert (moved.device, moved.stride()) == (expected.device, expected.stride())
        assert moved.cpu().equal(expected.cpu())
        if moved is not tensor and moved.numel():
            assert moved.untyped_storage().nbytes() == moved.nbytes
            for other in owners.setdefault(moved.data_ptr(), []):
                assert other.is_set_to(tensor)
                assert other is not tensor or isinstance(tensor, torch.nn.Parameter)
            owners[moved.data_ptr()].append(tensor)


@pytest.mark.parametrize("seed", range(40))
def test_any_tree_moves_as_by_to(seed):
    torch.manual_seed(seed)
    tree = random_tree(random.Random(seed))
    with torch.set_grad_enabled(seed % 3 > 0):
        on_gpu = to_device(tree)
        check(tree, on_gpu, "cuda")
        check(on_gpu, to_device(on_gpu), "cuda")
        for flags in TO_HOST:
            back = to_host(on_gpu, **flags)
            check(on_gpu, back, "cpu")
            for _, moved in tensor_pairs(on_gpu, back):
                assert not moved.numel() or moved.is_pinned() == ("pin_memory" in flags)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("has_private_call", [True, False])
def test_contiguous_tensors_of_any_type_move_as_by_to(monkeypatch, mode, has_private_call):
    if not has_private_call:
        monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cuda")
    dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64]
    shapes = [(), (7,), (3, 1, 5), (1, 2) * 5]
    tree = [(torch.rand(shape) * 3).round().to(dtype) for dtype in dtypes for shape in shapes]
    tree += [torch.rand(4).as_strided((1, 4), (9, 1)), torch.rand(9)[2:], tree[0]]
    with mode():
        moved = to_device(tree)
        check(tree, moved, "cuda")
        assert {each.is_inference() for each in moved} == {tree[0].to("cuda").is_inference()}


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_dimensions_keep_their_names():
    tree = [torch.rand(2), torch.rand(2, 3, names=("rows", None))]
    for tensor, moved in zip(tree, to_device(tree), strict=True):
        assert moved.names == tensor.names
        assert moved.rename(None).cpu().equal(tensor.rename(None))


def test_a_full_or_missing_gpu_raises_what_to_does():
    result = run_python("""
        import torch, pinpool.torch
        torch.cuda.set_per_process_memory_fraction(1e-5)
        for device in ("cuda", "cuda:99"):
            kinds = []
            for move in (torch.Tensor.to, pinpool.torch.to_device):
                try:
                    move(torch.zeros(1 << 22), device)
                except RuntimeError as error:
                    kinds.append(type(error))
            print(len(kinds), len({*kinds}), kinds[0] is torch.OutOfMemoryError)
    """)
    assert result == "2 1 True\n2 1 False\n"


@pytest.mark.parametrize("flags", [*TO_HOST, SNAPSHOT])
def test_tied_weights_stay_tied_and_other_views_do_not(flags):
    weight = torch.rand(6, 6)
    views = [weight, weight.detach(), weight.t(), weight.t(), weight[:3], weight.view(torch.int32)]
    moved = to_device(views)
    back = to_host(moved, **flags)
    wait(back)
    for results in (moved, back):
        assert results[0].is_set_to(results[1]) and results[2].is_set_to(results[3])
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


@pytest.mark.parametrize("flags", TO_HOST)
def test_a_module_moves_in_place_with_its_gradients(flags):
    model = Model()
    model.layers(torch.rand(9)).sum().backward()
    weight, before = model.layers[0].weight, copy.deepcopy(model.state_dict())
    grad, blocks = weight.grad.clone(), pinpool.default_pool().stats().total_blocks
    assert to_device({"model": model})["model"] is model
    assert pinpool.default_pool().stats().total_blocks > blocks
    assert all(tensor.is_cuda for tensor in [*model.state_dict().values(), weight, weight.grad])
    to_host(model, **flags)
    assert model.layers[1].weight is weight and weight.is_leaf and weight.grad.equal(grad)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    assert weight.is_pinned() == ("pin_memory" in flags)
    assert model.devices == ["cuda", "cpu"] and "_apply" not in vars(model)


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
    for flags in TO_HOST:
        views = [whole[:, ::2], whole[0].expand(3, 8), whole.t()[::2]]
        check(views, to_host(views, **flags), "cpu")


def test_a_modules_own_code_sees_its_data():
    class Reads(torch.nn.Linear):
        def to(self, device):
            self.seen = super().to(device).weight.detach().cpu().clone()
            return self

    model = to_device(Reads(50, 50))
    expected = model.seen
    keep_busy(0, 0.1)
    assert to_host(model, pin_memory=True).seen.equal(expected)


def test_a_dataclass_moves_its_derived_attributes():
    record = Record(torch.ones(3), None)
    vars(record)["derived"] = record.first + 1
    assert to_device(record).derived.is_cuda and record.derived.is_cpu


@pytest.mark.parametrize("flags", TO_HOST)
def test_a_tensor_that_occurs_twice_gets_two_results_and_a_parameter_one(flags):
    tokens, weight = torch.ones(5), torch.nn.Parameter(torch.ones(5))
    moved = to_device({"inputs": tokens, "labels": tokens, "weights": [weight, weight]})
    back = to_host({**moved, "labels": moved["inputs"]}, **flags)
    assert moved["weights"][0] is moved["weights"][1]
    for results in (moved, back):
        results["inputs"].copy_(torch.zeros(5))
        assert results["labels"].cpu().eq(1).all()
    assert to_host([tokens, tokens])[1] is tokens


class KeepsItself(torch.nn.Linear):
    def _apply(self, *_):
        return self


class KeepsItsTable(torch.nn.Module):
    def __init__(self, table, head):
        super().__init__()
        self.table, self.head = table, head

    def _apply(self, convert):
        self.head._apply(convert)
        return self


class KeepsItsMatrices(torch.nn.Sequential):
    def _apply(self, convert):
        return super()._apply(lambda tensor: tensor if tensor.dim() > 1 else convert(tensor))


class KeepsByTo(KeepsItsTable):
    _apply = torch.nn.Module._apply

    def to(self, device):
        self.head.to(device)


class StaysHome(torch.nn.Sequential):
    def to(self, _):
        return super().to("cpu")


def random_module(draw, made, depth=3):
    if depth == 0 or draw.random() < 0.2:
        module = draw.choice([torch.nn.Linear] * 4 + [KeepsItself])(64, 64)
        change = draw.randrange(8)
        if change == 0:
            module.register_buffer("start", module.weight.detach())
        elif change == 1:
            module.weight.grad = torch.rand(64, 64)
        elif change == 2:
            module._apply = lambda *_: None
        elif change == 3 and made:
            module.weight = draw.choice(made).weight
        elif change == 4 and made:
            module.register_buffer("count", (other := draw.choice(made)).weight.detach() + 1)
            other.register_buffer("same", module.count)
        made.append(module)
        return module
    kinds = [torch.nn.Sequential] * 3 + [KeepsItsTable, KeepsItsMatrices, KeepsByTo, StaysHome]
    return draw.choice(kinds)(*(random_module(draw, made, depth - 1) for _ in range(2)))


def state_after(move, seed):
    torch.manual_seed(seed)
    model = random_module(random.Random(seed), [])
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    move(model)
    tensors = [*model.state_dict(keep_vars=True).values()]
    tensors += [each.grad for each in tensors if each.grad is not None]
    addresses = [each.data_ptr() for each in tensors]
    return {
        "peak": torch.cuda.max_memory_allocated() - before,
        "ties": [*map(addresses.index, addresses)],
        "hooks": ["_apply" in vars(module) for module in model.modules()],
        "tensors": [(facts(each), each.device, each.cpu().tolist()) for each in tensors],
    }


@pytest.mark.parametrize("seed", range(12))
def test_any_module_ends_as_after_its_own_to(seed):
    assert state_after(to_device, seed) == state_after(lambda model: model.to("cuda"), seed)


def test_a_module_with_its_own_to_is_still_copied_at_once(monkeypatch):
    sizes, upload = [], pinpool._native.upload_batch
    monkeypatch.setattr(
        pinpool._native, "upload_batch", lambda *how: sizes.append(len(how[1])) or upload(*how)
    )
    to_device(Model())
    assert sizes == [8 * 3 * 8]  # three words for each tensor


@pytest.mark.parametrize("flags", TO_HOST)
def test_an_object_is_moved_by_its_own_to(flags):
    class Pose:
        def __init__(self, points, mask):
            self.points, self.mask = points, mask

        def to(self, device):
            return Pose(self.points.to(device, non_blocking=True), self.mask)

    pose = Pose(torch.rand(4), torch.ones(4))
    (moved,) = to_device([pose])
    assert moved.points.is_cuda and moved.mask is pose.mask
    keep_busy(0, 0.05)
    back = to_host(moved, **flags)
    assert back.points.equal(pose.points) and back.points.is_pinned() == ("pin_memory" in flags)


def test_an_objects_own_to_gets_the_conversions_and_copies_that_it_asks_for():
    class Asks:
        def to(self, device):
            one = torch.ones(2)
            copies = one.to(device, copy=True), one.to(device, None, False, True)
            return one, [*copies, one.to(device, torch.int8), one.to("meta"), one.to(one.double())]

    one, results = to_host(Asks())
    assert not any(result is one for result in results)
    assert results[2].dtype is torch.int8 and results[3].is_meta and results[4].itemsize == 8


@pytest.mark.slow
def test_a_tensordict_knows_its_new_device():
    rollout = pytest.importorskip("tensordict").TensorDict({"obs": torch.rand(4)}, [4], "cpu")
    moved = to_device(rollout)
    assert moved.device.type == "cuda" and moved["obs"].is_cuda and rollout["obs"].is_cpu
    for source in (moved, rollout):
        back = to_host(source, pin_memory=True)
        assert back.device.type == "cpu" and back["obs"].is_pinned()
        assert back["obs"].equal(rollout["obs"]) and not rollout["obs"].is_pinned()
