import os
import subprocess
import sys
from pathlib import Path

import pytest

from runtime import LOOPBACK, SIMULATED, TORCHRUN

SCRIPT = Path(__file__).parents[1] / "training.py"
pytestmark = pytest.mark.listening  # the scripts know nothing of a pass


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        ([SCRIPT, "plain"], 1),
        pytest.param([*TORCHRUN, SCRIPT, "plain"], 2, marks=pytest.mark.long),
        pytest.param([SCRIPT, "under_lightning"], 1, marks=pytest.mark.long),
    ],
    ids=["alone", "torchrun", "lightning"],
)
def test_a_model_trains_to_the_same_losses(tmp_path, arguments, ranks):
    if "under_lightning" in arguments:
        pytest.importorskip("lightning")
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=tmp_path,
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert (result.returncode, result.stdout.count("same losses")) == (0, ranks), result.stderr


def test_the_example_runs():
    example = Path(__file__).parents[3] / "examples/train.py"
    no_gpu = {**os.environ, "PINPOOL_SIM_DEVICES": "0"} if SIMULATED else None  # it runs no kernels
    said = subprocess.check_output([sys.executable, example], text=True, env=no_gpu)
    assert said.startswith("loss 0.")
