"""The programs of workloads.py under plain Python, and under the launcher with no option."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from judging import headline, judge, medians, run_named

STOCK, OURS, HUGE = "plain Python", "pinpool", "THP_MEM_ALLOC_ENABLE=1"
# Each with its must and its goal.
GAINS = {
    "unpinned loader": (1.8, 4),
    "CuPy": (3, 6),
    "numba": (3, 6),
    "to-cuda": (3.5, 6),
    "to-cpu": (6, 15),
    "outputs": (6, 15),
    "save": (1.8, 4),
    "load": (2.2, 5),
    "offload": (2.2, 5),
    "accumulate": (3, 6),
}
NO_HARM = (
    "tiny tensors",
    "JPEG decoding on every core",
    "ResNet-50",
    "torch.save",
    "torch.load",
    "JAX",
)
DOWNLOADS = ("to-cpu", "outputs")


def start(contender: str) -> "subprocess.Popen[str]":
    launcher = ["-m", "pinpool.torch"] if contender == OURS else []
    return subprocess.Popen(
        [sys.executable, *launcher, Path(__file__).with_name("workloads.py")],
        env=os.environ | ({"THP_MEM_ALLOC_ENABLE": "1"} if contender == HUGE else {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(name: str, *processes: "subprocess.Popen[str]") -> list[float]:
    """They work at once. Gives the last one's figures."""
    for process in processes:
        print(name, file=process.stdin, flush=True)
    answers = [json.loads(each.stdout.readline()) for each in processes if each.stdout]
    if failures := [answer for answer in answers if isinstance(answer, str)]:
        raise RuntimeError(failures[0])
    return list(answers[-1])


def race(
    name: str, processes: Mapping[str, "subprocess.Popen[str]"], must: float, goal: float
) -> None:
    ask(name, *processes.values())  # imports, and making the model
    figures = medians({who: partial(ask, name, process) for who, process in processes.items()})
    print(f"{name}: " + ", ".join(f"{who} {row[0]:.4f} s" for who, row in figures.items()))
    (ours, result, resident), (stock, stock_result, stock_resident) = figures[OURS], figures[STOCK]
    judge("difference of the results, 0", result - stock_result, result == stock_result)
    judge(f"times plain Python, {must}", stock / ours, stock / ours >= must)
    if goal:
        judge(f"times plain Python, {goal}", stock / ours, stock / ours >= goal, is_goal=True)
        headline(name, "s", ours, stock)
    else:
        resident /= stock_resident
        judge("times the resident memory, 1.05", resident, resident <= 1.05)


def compare(targets: Mapping[str, tuple[float, float]]) -> None:
    with ExitStack() as stack:
        processes = {who: stack.enter_context(start(who)) for who in (STOCK, OURS, HUGE)}
        plain = {who: processes[who] for who in (STOCK, OURS)}
        for name, (must, goal) in targets.items():
            try:
                race(name, processes if name in DOWNLOADS else plain, must, goal)
            except RuntimeError as error:
                judge(f"{name} runs: {error}", 0, holds=False)


if __name__ == "__main__":
    run_named(
        {
            "real-work": lambda: compare(GAINS),
            "no-harm": lambda: compare(dict.fromkeys(NO_HARM, (0.97, 0))),
        }
    )
