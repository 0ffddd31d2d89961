"""Unchanged scripts under plain Python, and through pinpool's launcher."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from judging import headline, judge, run_named

# Even the shortest step takes longer than an eighth of the stock loader's time for a batch.
_MUSTS = {"accelerate, with no model": 8, "Trainer": 3, "timm": 4}


def run(script: str, *launcher: str) -> tuple[float, list[float]]:
    """Gives the seconds for a step, and the losses. The first epoch is the warm-up."""
    command = [sys.executable, *launcher, str(Path(__file__).with_name("unchanged.py")), script]
    seconds, losses = json.loads(subprocess.check_output(command).splitlines()[-1])
    return statistics.median(seconds[1:]), losses


def compare(*scripts: str) -> None:
    for script in scripts:
        stock, stock_losses = run(script)
        ours, losses = run(script, "-m", "pinpool.torch", "--report")
        print(f"trainer: {script}: {stock * 1e3:.2f} ms a step, and {ours * 1e3:.2f} with pinpool")
        headline(f"A step of {script}", "ms", ours * 1e3, stock * 1e3)
        different = sum(one != other for one, other in zip(losses, stock_losses, strict=True))
        judge("losses that differ, 0", different, different == 0)
        if must := _MUSTS.get(script):
            judge(f"times the stock loader, {must}", stock / ours, stock / ours >= must)


if __name__ == "__main__":
    run_named(
        {
            "trainer": lambda: compare(*_MUSTS),
            "trainer-bound": lambda: compare(
                "timm, bound by decoding", "timm, bound by the GPU", "accelerate"
            ),
        }
    )
