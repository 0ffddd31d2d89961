"""What the Python benchmarks share."""

import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

REPEATS = 5

_missed: list[str] = []


def random_bytes(*shape: int) -> Any:
    """Drawn eight at a time, because a draw for each byte of a data set takes ten seconds."""
    import torch

    words = torch.empty(math.prod(shape) // 8, dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8).view(shape)


def medians(contenders: Mapping[str, Callable[[], Sequence[float]]]) -> dict[str, list[float]]:
    """They take turns, so that the host's noise hits them alike. The first round is the warm-up."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(REPEATS + 1)]
    return {
        name: [statistics.median(row) for row in zip(*(r[name] for r in rounds[1:]), strict=True)]
        for name in contenders
    }


def judge(what: str, figure: float, holds: bool, *, is_goal: bool = False) -> None:
    verdict = "met" if holds else "missed" if is_goal else "MISSED"
    print(f"    {'goal' if is_goal else 'must'}, {what}: {figure:.3f}, {verdict}")
    if not holds and not is_goal:
        _missed.append(what)


def headline(what: str, unit: str, ours: float, stock: float) -> None:
    """A line for chart.py. Less is better."""
    print(f"    headline, {what}: {ours:.4f} against {stock:.4f} {unit}")


def finish() -> None:
    sys.exit(bool(_missed))


def run_named(benchmarks: Mapping[str, Callable[[], None]]) -> None:
    for name in sys.argv[1:]:
        benchmarks[name]()
    finish()
