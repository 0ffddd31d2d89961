"""Snapshots, against copy.deepcopy."""

import copy
import functools
import io
import random
import re
import threading
from types import MappingProxyType

import numpy as np
import pytest
import torch

import pinpool
from pinpool.torch import to_device, to_host, wait
from random_trees import SNAPSHOT, Marked, facts, pairs, random_tree
from runtime import MIB, eventually, keep_busy, run_python, stopped


def take(tree):
    wait(snapshot := to_host(tree, **SNAPSHOT))
    return snapshot


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("seed", range(20))
def test_any_tree_is_copied_as_by_deepcopy(seed, device, monkeypatch):
    def copy_proxy(proxy, memo):
        return MappingProxyType(copy.deepcopy(dict(proxy), memo))

    def new_empty(tensor, shape):  # deepcopy asks a subclass for this
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device).as_subclass(Marked)

    with torch.no_grad():
        tree = to_device(random_tree(random.Random(seed)), device)
    snapshot = take(tree)
    monkeypatch.setitem(copy._deepcopy_dispatch, MappingProxyType, copy_proxy)
    monkeypatch.setattr(Marked, "new_empty", new_empty)
    sources, expected = zip(*pairs(tree, copy.deepcopy(tree)), strict=True)
    results = [result for _, result in pairs(tree, snapshot)]
    for source, theirs, ours in zip(sources, expected, results, strict=True):
        assert (ours is source) == (theirs is source)
        assert [each is ours for each in results] == [each is theirs for each in expected]
        if not torch.is_tensor(source):
            assert ours == theirs
            continue
        assert facts(ours) == facts(theirs) and ours.equal(theirs.cpu())
        assert not ours.numel() or (ours.is_pinned() and ours.data_ptr() != source.data_ptr())


class Plain:
    def __init__(self, tensor):
        self.tensor = tensor


class Slotted:
    __slots__ = ("tensor",)
    __init__ = Plain.__init__


class DropsItsLock(Plain):
    def __init__(self, tensor):
        self.tensor, self.lock = tensor, threading.Lock()

    def __getstate__(self):
        return {"tensor": self.tensor}


class Clones(Plain):
    def __deepcopy__(self, memo):
        return Clones(self.tensor.detach().clone())


class CopiesOnTheGpu(dict):
    tensor = property(lambda self: self["tensor"])

    def __deepcopy__(self, memo):
        return CopiesOnTheGpu(tensor=torch.empty_like(self.tensor).copy_(self.tensor))


class ReadsIt(DropsItsLock):
    def __setstate__(self, state):
        self.tensor = pinpool.torch.empty(9999).copy_(state["tensor"])


class Compiled(functools.partial):
    tensor = property(lambda self: self.args[0])


class InArray(Plain):
    def __init__(self, tensor):
        self.array = np.empty(1, object)
        self.array[0] = tensor

    tensor = property(lambda self: self.array[0])


def in_module(tensor):
    module = torch.nn.Module()
    module.tensor = torch.nn.Parameter(tensor)
    return module


class HidesAModule(DropsItsLock):
    def __init__(self, tensor):
        self.module = in_module(tensor)

    def __getstate__(self):
        return vars(self)

    tensor = property(lambda self: self.module.tensor)


class AsKey(dict):
    tensor = property(lambda self: next(iter(self)))


class OwnNamespace(dict):
    def __init__(self, tensor=None):
        super().__init__(tensor=tensor)
        self.__dict__ = self


def as_attribute(tensor):
    module = torch.nn.Module()
    module.tensor = tensor
    return module


FOUND_BY_WAIT = [Plain, Slotted, DropsItsLock, Clones, in_module, HidesAModule, OwnNamespace]
FOUND_BY_WAIT += [as_attribute, lambda x: Compiled(print, x), lambda x: AsKey({x: 1})]
OTHERS = [ReadsIt, InArray, lambda x: CopiesOnTheGpu(tensor=x)]


@pytest.mark.parametrize("hold", FOUND_BY_WAIT + OTHERS)
def test_a_tensor_in_any_object_is_copied(hold):
    values, zeros = torch.rand(9999), torch.zeros(9999).pin_memory()
    holder = hold(on_gpu := zeros.cuda())
    take(holder)  # which leaves other bytes in the pool
    on_gpu.copy_(values)
    keep_busy(0, 0.1)
    snapshot = to_host({"holder": holder}, **SNAPSHOT)
    on_gpu.copy_(zeros, non_blocking=True)
    wait(snapshot)
    copied = snapshot["holder"].tensor
    assert copied.is_pinned() and copied.equal(values) and holder.tensor.is_cuda
    assert facts(copied) == facts(holder.tensor)


@pytest.mark.shim
@pytest.mark.parametrize("hold", FOUND_BY_WAIT)
def test_a_tensor_in_an_object_does_not_make_it_wait(hold):
    holder = hold(torch.ones(9999).cuda())
    take(holder)
    eventually(lambda: not pinpool.default_pool().stats().pending_bytes)
    with stopped(torch.cuda.current_stream()):
        snapshot = to_host(holder, **SNAPSHOT)
        assert not torch.cuda.current_stream().query()
    wait(snapshot)
    assert snapshot.tensor.eq(1).all()


def test_nothing_that_training_does_shows_in_it():
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "loss": model(torch.ones(3)).sum(),
        "others": [np.zeros(2), {1}, bytearray(1), random.Random(1)],
    }
    state["loss"].backward()
    optimizer.step()
    before, snapshot = model.weight.clone(), take(state)
    optimizer.step()
    state["schedule"].step()
    array, seen, raw, draw = state["others"]
    array += 1
    seen.add(2), raw.append(1)
    assert snapshot["model"].weight.equal(before) and not model.weight.equal(before)
    assert snapshot["optimizer"].state[snapshot["model"].weight]["step"] == 1
    assert snapshot["schedule"].optimizer is snapshot["optimizer"]
    assert snapshot["schedule"].last_epoch == 0 and snapshot["loss"].grad_fn is None
    array, seen, raw, copied_draw = snapshot["others"]
    assert (array[0], seen, raw, draw.random()) == (0, {1}, b"\0", copied_draw.random())


def test_a_tensor_keeps_its_gradient_and_attributes():
    tensor = torch.ones(3).cuda().requires_grad_()
    tensor.grad, tensor.notes = torch.full((3,), 2.0).cuda(), [torch.full((3,), 3.0).cuda(), tensor]
    keep_busy(0, 0.1)
    copied, meta = take([tensor, torch.empty(2, device="meta")])
    assert copied.requires_grad and copied.notes[1] is copied and meta.is_meta
    assert copied.grad.tolist() == [2] * 3 and copied.notes[0].tolist() == [3] * 3


@pytest.mark.parametrize("bad", [threading.Lock(), memoryview(b"x"), (n for n in "a")])
def test_what_cannot_be_copied_is_named(bad):
    with pytest.raises(pinpool.InvalidError, match=re.escape("tree['ema'][1].tensor, of type")):
        take({"weights": torch.ones(2).cuda(), "ema": [0, Slotted(bad)]})


def test_what_cannot_be_copied_in_a_module_is_named():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model[0].lock = threading.Lock()
    with pytest.raises(pinpool.InvalidError, match=re.escape("['0'].lock, of type lock")):
        take(model)


@pytest.mark.filterwarnings("ignore:.*Masked", "ignore:.*implemented in __torch_dispatch__")
def test_rare_kinds_of_tensor_are_copied():
    class Tagged(torch.nn.Parameter):
        def __init__(self, *_):
            self.tag = 7

    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    tagged, copied = take([Tagged(torch.ones(2)), masked])
    assert tagged.tag == 7 and tagged.is_pinned()
    masked.get_data().zero_()
    assert copied.get_data()[0] == 1


@pytest.mark.slow
def test_a_tensordicts_snapshot_can_be_moved_back():
    on_gpu = pytest.importorskip("tensordict").TensorDict({"obs": torch.ones(4)}, [4]).to("cuda")
    snapshot = take(on_gpu)
    assert snapshot["obs"].is_pinned() and to_device(snapshot)["obs"].is_cuda
    assert on_gpu.device.type == "cuda"


def test_no_tree_is_too_deep_to_copy():
    tree = torch.ones(1).cuda()
    for _ in range(2000):
        tree = [Plain(tree)]
    tree = take(tree)
    for _ in range(2000):
        tree = tree[0].tensor
    assert tree.is_pinned() and tree == 1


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


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_what_cannot_be_pinned_is_still_copied():
    quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    snapshot = to_host([quantized, torch.nn.LazyLinear(3).state_dict()], **SNAPSHOT)
    wait(snapshot)
    assert snapshot[0] is not quantized and snapshot[0].equal(quantized)
