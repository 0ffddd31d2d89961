"""Unchanged scripts under plain Python, and through pinpool's launcher."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from judging import OURS, STOCK, figure, judge, run_named

# Each with its must. Even the shortest step takes longer than an eighth of the stock loader's time
# for a batch, so accelerate gets no model.
_SCRIPTS = {
    "accelerate": ("A step with no model, under accelerate", 8),
    "Trainer": ("A step of one layer, under Trainer", 3),
    "timm": ("A step of one layer, with timm's loader", 4),
    "ResNet-50": ("A step of ResNet-50, which waits for the GPU", 0),
}


def start(*launcher: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, *launcher, str(Path(__file__).with_name("unchanged.py")), *_SCRIPTS]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run(process: "subprocess.Popen[bytes]") -> list[tuple[float, list[float]]]:
    """Gives each script's seconds for a step, and its losses. The first epoch is the warm-up."""
    output, _ = process.communicate(b"\n")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    results = json.loads(output.splitlines()[-1])
    return [(statistics.median(seconds[1:]), losses) for seconds, losses in results]


def compare() -> None:
    # They import side by side, and then take turns.
    with start() as plain, start("-m", "pinpool.torch", "--report") as launched:
        assert launched.stdout
        launched.stdout.readline()
        rows = zip(_SCRIPTS.values(), run(plain), run(launched), strict=True)
    for (work, must), (stock, stock_losses), (ours, losses) in rows:
        figure(work, "ms", {STOCK: stock * 1e3, OURS: ours * 1e3})
        different = sum(one != other for one, other in zip(losses, stock_losses, strict=True))
        judge("losses that differ, 0", different, different == 0)
        if must:
            judge(f"times the stock loader, {must}", stock / ours, stock / ours >= must)


if __name__ == "__main__":
    run_named({"steps": compare})
