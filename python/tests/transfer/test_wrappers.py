"""DTensor, ShardedTensor and other wrappers, whose inner tensors are copied with the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.testing._internal.two_tensor import TwoTensor

import pinpool
from pinpool.torch import to_device, to_host, wait
from pinpool.torch._compat.tensors import tensors_with_data
from random_trees import SNAPSHOT, TO_HOST, facts
from runtime import LOOPBACK, SIMULATED, TORCHRUN, eventually, keep_busy, stopped

pytestmark = pytest.mark.filterwarnings("ignore:Please use DTensor")


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(0)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


def distributed(data, mesh):
    return DTensor.from_local(data, mesh, [Replicate()])


def sharded(data, _):
    return init_from_local_shards([Shard.from_tensor_and_offsets(data, [0], 0)], len(data))


def nested(data, mesh):
    return distributed(TwoTensor(data, data.cpu().cuda()), mesh)


WRAPPERS = [distributed, sharded, nested]


def check(moved, source, values, *, is_pinned):
    assert facts(moved) == facts(source) and (parts := tensors_with_data(moved))
    assert all(part.equal(values) and part.is_pinned() == is_pinned for part in parts)
    assert getattr(moved, "placements", None) == getattr(source, "placements", None)


@pytest.mark.parametrize("flags", [*TO_HOST, SNAPSHOT])
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_moves_both_ways(mesh, wrap, flags):
    source = wrap((values := torch.rand(999)).cuda(), mesh)
    keep_busy(0, 0.05)
    wait(moved := to_host([source], **flags))
    check(moved[0], source, values, is_pinned="pin_memory" in flags)
    for again in (to_device(moved[0]), moved[0].to("cuda:0")):
        assert not tensors_with_data(again)
        check(again.to("cpu"), source, values, is_pinned=False)


@pytest.mark.shim
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_snapshot_of_a_wrapper_does_not_wait(mesh, wrap):
    source = wrap(data := (values := torch.rand(999)).cuda(), mesh)
    zeros = torch.zeros(999).pin_memory()
    wait(to_host(source, **SNAPSHOT))
    eventually(lambda: not pinpool.default_pool().stats().pending_bytes)
    with stopped(torch.cuda.current_stream()):
        snapshot = to_host(source, **SNAPSHOT)
        data.copy_(zeros, non_blocking=True)
        assert not torch.cuda.current_stream().query()
    wait(snapshot)
    check(snapshot, source, values, is_pinned=True)
    again = to_host(snapshot, **SNAPSHOT)
    tensors_with_data(snapshot)[0].zero_()
    check(again, source, values, is_pinned=True)


def test_wrapped_parameters_keep_their_kind_and_their_ties(mesh):
    weight = torch.nn.Parameter(distributed(torch.ones(9).cuda(), mesh))
    wait(snapshot := to_host([weight, weight.detach(), weight.detach()], **SNAPSHOT))
    assert isinstance(snapshot[0], torch.nn.Parameter) and facts(snapshot[0]) == facts(weight)
    assert snapshot[1].to_local().is_set_to(snapshot[2].to_local())
    assert to_host(weight).grad_fn is not None


def test_a_modules_wrapped_parameters_are_pinned(mesh):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(distributed(torch.ones(9).cuda(), mesh))
    weight = to_host(module, pin_memory=True).weight
    assert weight.requires_grad and weight.to_local().is_pinned() and weight.to_local().eq(1).all()


def test_a_collective_is_awaited_before_its_result_is_copied(monkeypatch):
    monkeypatch.setattr(collectives, "wait_tensor", lambda tensor: tensor.copy_(torch.ones(3)))
    pending = collectives.AsyncCollectiveTensor(torch.zeros(3).cuda())
    wait(snapshot := to_host(pending, **SNAPSHOT))
    assert snapshot.tolist() == [1, 1, 1]


@pytest.mark.long
def test_torchaos_weights_take_the_fast_path():
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Linear(64, 64)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(version=2))
    state = model.state_dict()
    on_gpu = to_device(state)
    assert type(on_gpu["weight"]) is type(state["weight"]) and on_gpu["weight"].is_cuda
    wait(snapshot := to_host(on_gpu, **SNAPSHOT))
    assert all(part.is_pinned() for part in tensors_with_data(snapshot["weight"]))
    assert snapshot["weight"].dequantize().equal(state["weight"].dequantize())


@pytest.mark.long
@pytest.mark.listening
def test_the_example_saves_sharded_state_while_training_goes_on(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    if SIMULATED and torch.__version__ < "2.11":
        pytest.skip("FSDP2 of older releases does not train on the CPU")
    example = Path(__file__).parents[3] / "examples/sharded_checkpoint.py"
    # The simulator runs no kernels, and NCCL wants a GPU for each rank.
    device, ranks = ("cpu", 2) if SIMULATED else ("cuda", 1)
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", example, tmp_path, device]
    subprocess.run(command, check=True, env=os.environ | LOOPBACK)
    saved = {}
    for step in (2, 4):
        dcp_to_torch_save(tmp_path / f"step-{step}", tmp_path / "whole")
        saved[step] = torch.load(tmp_path / "whole")
        assert saved[step]["optimizer"]["state"]["0.weight"]["step"] == step
        assert saved[step]["model"]["0.weight"].shape == (256, 256)
    assert not saved[2]["model"]["0.weight"].equal(saved[4]["model"]["0.weight"])
