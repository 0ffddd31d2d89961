"""memory.c's workloads on PyTorch with its thresholds at 1 MiB. The simulator can count this."""

import os
import random
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator

import torch
from judging import figure

KIB, MIB = 1 << 10, 1 << 20
SETTINGS = "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:1"
RIVAL = "pinning each block anew"

# Each request's size, and how many of the newest blocks stay live for it.
Requests = Iterator[tuple[int, int]]


def weights(seed: int) -> Requests:
    layer = [32 * MIB] * 4 + [86 * MIB] * 3 + [8 * KIB] * 2
    return ((size, 1000) for size in [250 * MIB, *layer * 12])


def batches(seed: int) -> Requests:
    draw = random.Random(seed).random
    return ((int(2 ** (6 * draw()) * MIB), 7) for _ in range(2000))


def phases(seed: int) -> Requests:
    return ((3 * MIB << phase, kept) for phase in range(9) for kept in range(256 >> phase))


def growing(seed: int) -> Requests:
    return ((size * MIB, 0) for size in range(1, 257))


def footprint(workload: Callable[[int], Requests], seed: int) -> tuple[float, float]:
    """The peak of pinned bytes, and those ever pinned, over the peak of live bytes."""
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    live: deque[torch.Tensor] = deque()
    peak_live = 0
    for size, kept in workload(seed):
        while len(live) > kept:
            live.popleft()
        live.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))
        peak_live = max(peak_live, sum(tensor.nbytes for tensor in live))
    stats = torch.cuda.host_memory_stats()
    return stats["allocated_bytes.peak"] / peak_live, stats["allocated_bytes.allocated"] / peak_live


if __name__ == "__main__":
    if torch.__version__ < "2.16":
        print("PyTorch's thresholds are skipped: they need 2.16")
        sys.exit()
    os.environ["PYTORCH_ALLOC_CONF"] = SETTINGS
    torch.zeros(1).cuda()
    for workload, seeds in ((weights, 1), (batches, 9), (phases, 1), (growing, 1)):
        peaks, totals = zip(*(footprint(workload, seed) for seed in range(seeds)), strict=True)
        figure(f"Peak pinned: {workload.__name__}", "times live", {RIVAL: statistics.median(peaks)})
        figure(f"Ever pinned: {workload.__name__}", "times live", {RIVAL: max(totals)})
