"""The programs of workloads.py under plain Python, and under the launcher with no option."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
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


def answer_of(process: "subprocess.Popen[str]") -> list[float]:
    assert process.stdout
    answer = json.loads(process.stdout.readline())
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return list(answer)


def host_memory() -> int:
    """In KiB. A process's own figure would miss the batches that wait in shared memory."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0] in ("AnonPages:", "Shmem:"))


class Contender:
    """Only one works at a time, so the host's changes of memory in its turn are its own."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        self.resident = 0  # KiB

    def take_turn(self, name: str) -> list[float]:
        """Gives the seconds, the result's sum, the peak of its memory, and its main process's."""
        assert self.process.stdout
        before = peak = host_memory()
        print(name, file=self.process.stdin, flush=True)
        while not select.select([self.process.stdout], [], [], 0.01)[0]:
            peak = max(peak, host_memory())
        seconds, result, own = answer_of(self.process)
        after = host_memory()
        most = self.resident + max(peak, after) - before
        self.resident += after - before
        return [seconds, result, most, own]


def race(name: str, contenders: Mapping[str, Contender], must: float, goal: float) -> None:
    if goal:  # their imports and models, at once
        for each in contenders.values():
            print(name, file=each.process.stdin, flush=True)
        with ThreadPoolExecutor() as threads:
            list(threads.map(answer_of, [each.process for each in contenders.values()]))
    figures = medians({who: partial(each.take_turn, name) for who, each in contenders.items()})
    print(f"{name}: " + ", ".join(f"{who} {row[0]:.4f} s" for who, row in figures.items()))
    ours, stock = figures[OURS], figures[STOCK]
    judge("difference of the results, 0", ours[1] - stock[1], ours[1] == stock[1])
    speed = stock[0] / ours[0]
    judge(f"times plain Python, {must}", speed, speed >= must)
    if goal:
        judge(f"times plain Python, {goal}", speed, speed >= goal, is_goal=True)
        headline(name, "s", ours[0], stock[0])
    else:
        memory = ours[2] / stock[2]
        judge("times the resident memory, 1.05", memory, memory <= 1.05)
        print(f"    the main process's own peak: {ours[3] / stock[3]:.3f} times")


def compare(targets: Mapping[str, tuple[float, float]]) -> None:
    with ExitStack() as stack:
        names = (STOCK, OURS, HUGE) if targets.keys() & DOWNLOADS else (STOCK, OURS)
        contenders = {who: Contender(stack.enter_context(start(who))) for who in names}
        for each in contenders.values():
            print("start", file=each.process.stdin, flush=True)
        for each in contenders.values():
            each.resident = int(answer_of(each.process)[2])
        plain = {who: contenders[who] for who in (STOCK, OURS)}
        for name, (must, goal) in targets.items():
            try:
                race(name, contenders if name in DOWNLOADS else plain, must, goal)
            except RuntimeError as error:
                judge(f"{name} runs: {error}", 0, holds=False)


if __name__ == "__main__":
    run_named(
        {
            "real-work": lambda: compare(GAINS),
            "no-harm": lambda: compare(dict.fromkeys(NO_HARM, (0.97, 0))),
        }
    )
