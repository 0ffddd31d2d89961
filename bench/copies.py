"""Copies of every size: CUDA's own, the staged calls, and an unchanged program under pinpool run.

PINPOOL_BUILD_DIR has pinpool, and bench/copies, which is built from copies.c.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from judging import OURS, STOCK, figure, judge, run_named

BUILD = os.environ["PINPOOL_BUILD_DIR"]
PROGRAM, LIBRARY = f"{BUILD}/bench/copies", f"{BUILD}/.libs/libpinpool.so"
PINPOOL = f"{BUILD}/pinpool"
UNCHANGED = "pinpool run"
MOVERS = {
    STOCK: [PROGRAM, "cuda"],
    "staged calls": [PROGRAM, LIBRARY],
    UNCHANGED: [PINPOOL, "run", PROGRAM, "cuda"],
}
# By direction and KiB.
MUSTS = {
    "up": {1024: 2, 4096: 3, 16384: 3.5, 65536: 3.5},
    "down": {1024: 1.8, 4096: 2.4, 16384: 2.8, 65536: 2.8},
}
SHARES_OF_PINNED = {1024: 0.6, 4096: 0.8, 16384: 0.95, 65536: 0.95}

Rows = dict[tuple[str, str, int], tuple[float, float]]


def measure(mover: str, *groups: str, cpus: int = 0, **variables: str) -> Rows:
    """Gives a rate and a CPU time for each row."""
    some = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cpus]))
    command = [*(["taskset", "-c", some] if cpus else []), *MOVERS[mover], *groups]
    lines = subprocess.check_output(command, text=True, env=os.environ | variables).splitlines()
    return {
        (name, way, int(size)): (float(rate), float(cost))
        for name, way, size, rate, cost in map(str.split, lines)
    }


def compare(
    mover: str, how: str, ours: Rows, stock: Rows, name: str
) -> Iterator[tuple[str, int, float]]:
    for (row, way, size), (rate, _) in ours.items():
        if row == name:
            theirs = stock[row, way, size][0]
            work = f"{size / 1024:g} MiB {way}{how}{'' if mover == UNCHANGED else f', {mover}'}"
            figure(work, "GB/s", {STOCK: theirs, OURS: rate})
            yield way, size, rate / theirs


def judge_both(ratio: float, must: float, goal: float) -> None:
    judge(f"times CUDA, {must}", ratio, ratio >= must)
    judge(f"times CUDA, {goal}", ratio, ratio >= goal, is_goal=True)


def on_an_idle_host(mover: str, ours: Rows, stock: Rows) -> None:
    costs = []
    for way, size, ratio in compare(mover, "", ours, stock, "sizes"):
        judge(f"times CUDA, {MUSTS[way][size]}", ratio, ratio >= MUSTS[way][size])
        rate, cost = ours["sizes", way, size]
        share, goal = rate / stock["pinned", way, size][0], SHARES_OF_PINNED[size]
        judge(f"of a pinned copy, {goal}", share, share >= goal, is_goal=True)
        cost /= stock["sizes", way, size][1]
        judge("times CUDA's CPU time, 2", cost, cost <= 2)
        costs.append(cost)
    figure(f"CPU time at worst, {mover}", "times", {STOCK: 1, OURS: max(costs)})
    idle = ours["idle", "up", 0][1] - stock["idle", "up", 0][1]
    judge("processors that an idle engine takes, 0.005", idle, idle <= 0.005)
    for _, size, ratio in compare(mover, ", into fresh memory", ours, stock, "fresh"):
        if size == 32 * 1024:
            judge_both(ratio, 6, 20)
    for way, size, ratio in compare(mover, ", from 4 threads", ours, stock, "callers"):
        judge("times CUDA, 2", ratio, ratio >= 2)
        share = ours["callers", way, size][0] / stock["pinned", way, 65536][0]
        judge("of the pinned rate, 0.9", share, share >= 0.9, is_goal=True)


def when_crowded(title: str, cpus: int = 0) -> None:
    figures = {mover: measure(mover, "sizes", cpus=cpus) for mover in MOVERS}
    stock = figures.pop(STOCK)
    for mover, ours in figures.items():
        ratios = [ratio for *_, ratio in compare(mover, f", {title}", ours, stock, "sizes")]
        judge_both(min(ratios), 0.9, 1.5)


@contextmanager
def every_core_busy() -> Iterator[None]:
    """Each loop is tied to its core. Otherwise a contender has a core to itself now and then."""
    loop = ["sh", "-c", "while :; do :; done"]
    busy = [subprocess.Popen(["taskset", "-c", str(cpu), *loop]) for cpu in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def bench_idle() -> None:
    groups = ("sizes", "fresh", "callers")
    stock = measure(STOCK, *groups, "pinned")
    on_an_idle_host("staged calls", measure("staged calls", *groups), stock)
    unchanged = measure(UNCHANGED, *groups, "calls")
    on_an_idle_host(UNCHANGED, unchanged, stock)
    for row, must in ((("small", "up", 0), 50), (("large-pinned", "up", 1024), 200)):
        more = unchanged[row][0]
        figure(f"Added to a {row[0].replace('-', ', ')} copy that is passed on", "ns", {OURS: more})
        judge(f"ns more, {must}", more, more <= must)


def bench_break_even() -> None:
    stock = measure(STOCK, "break-even")
    everything = measure("staged calls", "break-even", PINPOOL_CONF="min_staged=0")
    for name in ("cold", "cached"):
        list(compare("min_staged=0", f", {name}", everything, stock, name))


def bench_allocations() -> None:
    pins = [
        float(subprocess.check_output([*command, PROGRAM, "cuda", "pin"]).split()[3])
        for command in ([], [PINPOOL, "run", "--allocations"])
    ]
    figure("Pinning 8 GiB with --allocations", "GB/s", {STOCK: pins[0], OURS: pins[1]})
    judge("times CUDA, 6", pins[1] / pins[0], pins[1] / pins[0] >= 6)


def bench_crowded() -> None:
    when_crowded("on 2 cores", cpus=2)
    with every_core_busy():
        when_crowded("with every core busy")


if __name__ == "__main__":
    run_named(
        {"idle": bench_idle, "allocations": bench_allocations, "crowded": bench_crowded},
        {"break-even": bench_break_even},
    )
