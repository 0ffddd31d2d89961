"""The released names and signatures, and the manual's code. A release may only add to them."""

import inspect
import operator
import re
from pathlib import Path

import pytest
import torch

import pinpool
from runtime import SIMULATED, run_python

TOP = Path(__file__).parents[2]

RELEASED = {
    "Pool": "options=None, /, **more",
    "default_pool": "options=None, /, **more",
    "record": "memory, stream",
    "wait": "memory, timeout=None",
    "Buffer.record": "self, stream",
    "Buffer.wait": "self, timeout=None",
    "Pool.alloc": "self, size, *, alignment=0, timeout=None",
    "Pool.empty": "self, shape, dtype=<class 'float'>, *, timeout=None",
    "Pool.upload": "self, device, host, stream=None",
    "Pool.download": "self, host, device, stream=None",
    "Pool.upload_file": "self, device, file, stream=None, *, offset=0, size=None, direct=False",
    "Pool.stats": "self",
    "Pool.report": "self, *, json=False",
    "Pool.reserve": "self, size, *, progress=None",
    "Pool.register": "self, buffer, *, read_only=None",
    "torch.pin_in_place": "tensor, *, read_only=False, pool=None",
    "Pool.trim": "self, keep_bytes=0",
    "Pool.reset_peak": "self",
    "Pool.cancel_waits": "self",
    "Pool.close": "self",
    "torch.install": "options=None, /, **more",
    "torch.to_device": "tree, device='cuda'",
    "torch.to_host": "tree, *, pin_memory=False, non_blocking=False",
    "torch.wait": "tree",
    "torch.load_safetensors": "path, device='cuda', *, keys=None",
    "torch.empty": "shape, dtype=None, *, pool=None",
    "torch.patch_dataloader": "",
    "torch.Patch.undo": "self",
    "torch.Patch.report": "self",
    "cupy.install": "options=None, /, **more",
}


def bare_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters]


@pytest.mark.parametrize(("name", "released"), RELEASED.items())
def test_a_released_signature_stands(name, released):
    function = pinpool
    for part in name.split("."):
        function = getattr(function, part)
    assert str(inspect.Signature(bare_parameters(function))) == f"({released})"


@pytest.mark.parametrize(
    "name", [name for name in RELEASED if "." not in name.removeprefix("torch.")]
)
def test_a_public_functions_docstring_has_an_example(name):
    assert ">>> " in operator.attrgetter(name)(pinpool).__doc__


def test_the_loader_takes_the_stock_ones_arguments_in_their_places():
    ours, stock = map(bare_parameters, (pinpool.torch.DataLoader, torch.utils.data.DataLoader))
    positional = [each for each in stock if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert ours[: len(positional)] == positional
    assert {"device", "channel_size"} <= {each.name for each in ours}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (TOP / page).read_text(), re.DOTALL)


def test_the_code_for_models_runs(tmp_path):
    setup = """
import pinpool, torch, safetensors.torch
path, weights = "model.safetensors", torch.nn.Linear(64, 64).state_dict()
safetensors.torch.save_file(weights, path)
"""
    checks = "assert torch.load('checkpoint.pt')['weight'].equal(weights['weight'])"
    blocks = [block for block in blocks_of("docs/models.md")[:-2] if "transformers" not in block]
    run_python(setup + "".join(blocks) + checks, cwd=tmp_path)


SETUP = """
import pinpool, torch
dataset, device = torch.rand(100, 8), "cuda"
"""
CUPY_SETUP = "import cupy; stream, gpu = cupy.cuda.Stream(), cupy.empty((256, 1024), 'float32')\n"
SIMULATED_CUPY = """
import runtime, types
stream, memory = runtime.Stream(), runtime.DeviceArray(1 << 20)
gpu = types.SimpleNamespace(set=lambda array, on: on.copy(memory, array.ctypes.data))
"""


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a shim")
def test_the_code_for_large_pools_runs():
    checks = "assert weights.is_pinned() and pool.stats().pinned_bytes == 256 << 20"
    assert "100%" in run_python(SETUP + "".join(blocks_of("docs/models.md")[-2:]) + checks)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="install() needs a later PyTorch")
def test_the_manuals_code_runs():
    blocks = [
        *blocks_of("README.md"),
        *blocks_of("docs/dataloader.md"),
        *blocks_of("docs/python.md"),
    ]
    checks = "assert sum(map(len, loader)) == 100 and pool.stats().total_blocks == 1"
    run_python(SETUP + (SIMULATED_CUPY if SIMULATED else CUPY_SETUP) + "".join(blocks) + checks)
