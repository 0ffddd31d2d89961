"""What the Python benchmarks share."""

import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

REPEATS = 5
STOCK, OURS = "stock", "pinpool"

Parts = Mapping[str, Callable[[], None]]

_missed: list[str] = []


def random_bytes(*shape: int) -> Any:
    """Drawn eight at a time, because a draw for each byte of a data set takes ten seconds."""
    import torch

    words = torch.empty(math.prod(shape) // 8, dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8).view(shape)


def medians(
    contenders: Mapping[str, Callable[[], Sequence[float]]], *, are_warm: bool = False
) -> dict[str, list[float]]:
    """They take turns, so that the host's noise hits them alike."""
    for run in () if are_warm else contenders.values():
        run()
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(REPEATS)]
    return {
        name: [statistics.median(row) for row in zip(*(r[name] for r in rounds), strict=True)]
        for name in contenders
    }


def judge(what: str, value: float, holds: bool, *, is_goal: bool = False) -> None:
    verdict = "met" if holds else "missed" if is_goal else "MISSED"
    print(f"    {'goal' if is_goal else 'must'}, {what}: {value:.3f}, {verdict}")
    if not holds and not is_goal:
        _missed.append(what)


def figure(work: str, unit: str, values: Mapping[str, float]) -> None:
    """Prints a line that publish.py reads. Any contender but STOCK and OURS is a rival."""
    print(f"figure: {work} [{unit}]: " + "; ".join(f"{who} {v:.5g}" for who, v in values.items()))


def run_named(parts: Parts, optional: Parts | None = None) -> None:
    """Runs those that the command line names, or else the parts. One that fails stops no other."""
    known = {**parts, **(optional or {})}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There is no part {', '.join(unknown)}. The parts are: {', '.join(known)}")
    for name in sys.argv[1:] or parts:
        begun = time.monotonic()
        try:
            known[name]()
        except Exception:
            traceback.print_exc()
            judge(f"{name} runs", 0, holds=False)
        print(f"  ({name} took {time.monotonic() - begun:.0f} s)")
    sys.exit(bool(_missed))
