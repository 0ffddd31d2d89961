"""The programs of workloads.py under plain Python, and under the launcher with no option."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from judging import OURS, STOCK, figure, judge, medians, run_named
from workloads import PHOTO_BATCHES

TUNED, HUGE = "tuned", "with huge pages"


class Work(NamedTuple):
    label: str
    must: float
    goal: float
    rival: str | None = HUGE  # what the tuned process does differently


GAINS = {
    "unpinned loader": Work("96 unpinned batches of 16 MB", 1.8, 4, "with pin_memory=True"),
    "CuPy": Work("256 MiB by CuPy's get", 3, 6, None),
    "numba": Work("256 MiB both ways by numba", 3, 6, None),
    # Those that leave holes in malloc's heap come last: a later download would find warm memory.
    "accumulate": Work("An accumulating step of FSDP2 with CPUOffloadPolicy", 3, 6, None),
    "outputs": Work(".cpu().numpy() of 360 MB of logits", 6, 15),
    "save": Work("save_pretrained", 1.8, 4),
    "load": Work("from_pretrained, cached", 2.2, 5),
    "to-cuda": Work('model.to("cuda")', 3.5, 6, "through warm pinned memory"),
    "offload": Work("A forward pass under accelerate.cpu_offload", 2.2, 5, None),
    "to-cpu": Work("Each parameter's .cpu()", 6, 15),
}
NO_HARM = ("tiny tensors", "JPEG decoding", "ResNet-50", "torch.save", "torch.load", "JAX")


def start(contender: str) -> "subprocess.Popen[str]":
    launcher = ["-m", "pinpool.torch"] if contender == OURS else []
    return subprocess.Popen(
        [sys.executable, *launcher, Path(__file__).with_name("workloads.py"), contender],
        env=os.environ | ({"THP_MEM_ALLOC_ENABLE": "1"} if contender == TUNED else {}),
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


@contextmanager
def started(*names: str) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        contenders = {who: Contender(stack.enter_context(start(who))) for who in names}
        for each, answer in zip(contenders.values(), at_once("start", contenders), strict=True):
            each.resident = int(answer[2])
        yield contenders


def at_once(name: str, contenders: Mapping[str, Contender]) -> list[list[float]]:
    """For imports, models and warming up, which are not timed."""
    for each in contenders.values():
        print(name, file=each.process.stdin, flush=True)
    with ThreadPoolExecutor() as threads:
        answers = [threads.submit(answer_of, each.process) for each in contenders.values()]
    return [answer.result() for answer in answers]


def race(
    name: str, contenders: Mapping[str, Contender], must: float, *, are_warm: bool = False
) -> dict[str, list[float]]:
    print(name)
    turns = {who: partial(each.take_turn, name) for who, each in contenders.items()}
    figures = medians(turns, are_warm=are_warm)
    ours, stock = figures[OURS], figures[STOCK]
    judge("difference of the results, 0", ours[1] - stock[1], ours[1] == stock[1])
    judge(f"times plain Python, {must}", stock[0] / ours[0], stock[0] / ours[0] >= must)
    return figures


def bench_gains() -> None:
    with started(STOCK, TUNED, OURS) as everyone:
        for name, work in GAINS.items():
            contenders = {who: each for who, each in everyone.items() if who != TUNED or work.rival}
            try:
                at_once(name, contenders)
                figures = race(name, contenders, work.must, are_warm=True)
            except RuntimeError as error:
                judge(f"{name} runs: {error}", 0, holds=False)
                continue
            seconds = {who: row[0] for who, row in figures.items()}
            gain = seconds[STOCK] / seconds[OURS]
            judge(f"times plain Python, {work.goal}", gain, gain >= work.goal, is_goal=True)
            if work.rival:
                seconds[work.rival] = seconds.pop(TUNED)
            figure(work.label, "s", seconds)


def bench_no_harm() -> None:
    times, memories = [], []
    with started(STOCK, OURS) as contenders:
        for name in NO_HARM:
            figures = race(name, contenders, 0.97)
            ours, stock = figures[OURS], figures[STOCK]
            times.append(ours[0] / stock[0])
            memories.append(ours[2] / stock[2])
            judge("times the resident memory, 1.05", memories[-1], memories[-1] <= 1.05)
            if name == "JPEG decoding":
                step = {who: row[0] / PHOTO_BATCHES * 1e3 for who, row in figures.items()}
                figure("A step that waits for JPEG decoding", "ms", step)
            print(f"    the main process's own peak: {ours[3] / stock[3]:.3f} times")
    figure("Little to gain: the worst time", "times", {STOCK: 1, OURS: max(times)})
    figure("Little to gain: the worst memory", "times", {STOCK: 1, OURS: max(memories)})


if __name__ == "__main__":
    run_named({"gains": bench_gains, "no-harm": bench_no_harm})
