"""Real frameworks give the same samples and losses through the launcher, on the fast path."""

import importlib.util
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import pinpool.torch
from runtime import LOOPBACK, TORCHRUN, run_python

long = partial(pytest.param, marks=pytest.mark.long)
SCRIPT = Path(__file__).with_name("frameworks.py")
FAST = r"(\d+) batch.* on the fast path; waited"
RECIPES = Path(__file__).parents[3] / "docs/frameworks.md"


def require(*libraries):
    for library in libraries:
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")


def seen_by_ranks(command, folder):
    result = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stderr
    seen = re.findall(r"saw (\w+) (\w+)", result.stdout)
    return sorted(seen, key=lambda line: line[0]), result.stderr


@pytest.mark.installed
@pytest.mark.parametrize(
    ("name", "runner", "libraries"),
    [
        ("accelerate", [], ["accelerate", "torchdata"]),
        long("accelerate", TORCHRUN, ["accelerate", "torchdata"]),
        long("trainer", [], ["accelerate", "transformers"]),
        *(long(name, [], [name]) for name in ("timm", "lightning", "torch_geometric", "torchdata")),
    ],
    ids=["accelerate", "ranks", "trainer", "timm", "lightning", "torch_geometric", "torchdata"],
)
def test_a_framework_sees_the_same_on_the_fast_path(name, runner, libraries, tmp_path):
    require(*libraries)
    stock, _ = seen_by_ranks([*runner, SCRIPT, name], tmp_path)
    ours, said = seen_by_ranks([*runner, "-m", "pinpool.torch", "--report", SCRIPT, name], tmp_path)
    assert ours == stock and len(set(stock)) >= 6
    assert len({rank for rank, _ in stock}) == (2 if runner else 1)
    counted = FAST if name != "torch_geometric" else r".*; (\d+) not, because .* type DataBatch"
    found = re.findall(rf"(?:\((\d+) such\))?: {counted}", said)
    assert sum(int(loaders or 1) * int(batches) for loaders, batches in found) >= len(stock), said
    assert all("never iterated" in why for why in re.findall("left alone: (.*)", said)), said


@pytest.mark.installed
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("monai", ["MetaTensor that has more", "left alone: its multiprocessing context"]),
        ("speechbrain", ["0 workers: 16 batches", "type PaddedBatch"]),
        ("webdataset", ["18 batches"]),
    ],
    ids=["monai", "speechbrain", "webdataset"],
)
def test_a_librarys_own_loader_gives_the_same(name, told, tmp_path):
    require(name)
    stock, _ = seen_by_ranks([SCRIPT, name], tmp_path)
    ours, said = seen_by_ranks(["-m", "pinpool.torch", "--report", SCRIPT, name], tmp_path)
    assert ours == stock and len(set(stock)) >= 6
    assert all(text in said for text in told), said


def test_accelerate_makes_a_stock_loader_that_pins():
    require("accelerate")
    from accelerate import Accelerator

    loader = pinpool.torch.DataLoader(range(4), num_workers=1, device="cuda")
    rebuilt = Accelerator(device_placement=False).prepare(loader)
    assert [batch.is_pinned() for batch in rebuilt] == [True] * 4


@pytest.mark.installed
@pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")
def test_under_the_patch_accelerate_keeps_it():
    require("accelerate")
    from accelerate import Accelerator

    class Marked(list):
        pass

    loader = pinpool.torch.DataLoader(Marked(torch.arange(4)), num_workers=1, device="cuda")
    with pinpool.torch.patch_dataloader() as patch:
        assert [batch.is_cuda for batch in Accelerator().prepare(loader)] == [True] * 4
    assert "of Marked, 1 worker: 4 batches" in patch.report()


SETUP = """
import torch, frameworks, pinpool.torch
dataset, pictures, model = frameworks.Noisy(), frameworks.Pictures(), frameworks.Model()
module, graphs = frameworks.lightning_module(), frameworks.graphs()
device = torch.device("cpu" if frameworks.SIMULATED else "cuda")
"""


@pytest.mark.installed
@pytest.mark.long
def test_the_recipes_run_on_the_fast_path(tmp_path):
    require("accelerate", "lightning", "timm", "torch_geometric", "torchdata", "transformers")
    require("jax")
    blocks = re.findall(r"```python\n(.*?)```", RECIPES.read_text(), re.DOTALL)
    checks = "assert len(rest) == 5 and on_device.sum() == 1 << 18; print(patch.report())"
    path = os.pathsep.join([str(SCRIPT.parent), os.environ["PYTHONPATH"]])
    program = SETUP + "".join(blocks) + checks
    output = run_python(program, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path})
    counts = re.findall(r"(?:\((\d) such\))?: [1-9]\d* batches .* on the fast path; waited", output)
    assert sum(int(count or 1) for count in counts) == 5 and "left alone" not in output, output
    assert "type DataBatch is pinned by PyTorch" in output
