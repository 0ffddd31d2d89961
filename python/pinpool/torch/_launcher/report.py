"""What this process's loaders did, in words."""

import ctypes
import os
import sys
import time
from collections import Counter
from multiprocessing.util import Finalize
from typing import Any

import torch

from pinpool import _native
from pinpool._pool import pool_for
from pinpool.torch._allocator.shim import has_pinned
from pinpool.torch._loader import state
from pinpool.torch._loader.stats import Counters

_MAX_LOADERS = 1000  # some programs make one for each request
_LIMITING_SHARE = 0.5

_loaders: list[tuple[str, Counters]] = []
_first_made = 0.0  # when the first of them was
os.register_at_fork(after_in_child=_loaders.clear)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"


def _add(loader: Any, counters: Counters) -> None:
    global _first_made
    if not _loaders:
        _first_made = time.monotonic()
    is_launchers_child = os.getenv("PINPOOL_RUN_REPORT") not in (None, str(os.getpid()))
    if is_launchers_child and not _loaders:
        Finalize(None, print_text, exitpriority=0)  # multiprocessing's children skip atexit
    if len(_loaders) < _MAX_LOADERS:
        fields = vars(loader)  # a subclass may not have set them
        workers = _counted(fields.get("num_workers", 0), "worker", "workers")
        dataset = type(fields.get("dataset")).__name__
        _loaders.append((f"{type(loader).__name__} of {dataset}, {workers}", counters))


state.on_new_loader.append(_add)


def _outcome(counters: Counters) -> str:
    stats = counters.stats()
    why_alone = counters.why_stock or (None if stats.slow_batches else counters.why_unseen)
    if why_alone and not stats.fast_batches:
        return f"left alone: {why_alone}"
    fast = _counted(stats.fast_batches, "batch", "batches")
    parts = [f"{fast} ({_mebibytes(stats.fast_bytes)}) on the fast path"]
    parts += [f"{count:,} not, because {why}" for why, count in stats.slow_reasons.items()]
    parts += [
        f"waited {stats.worker_wait_seconds:.2f} s for data and {stats.gpu_wait_seconds:.2f} s for "
        "the GPU"
    ]
    return "; ".join(parts)


def _limits() -> list[str]:
    waits = {
        "data: loading is the limit, so more workers may help": sum(
            counters.worker_wait_seconds for _, counters in _loaders
        ),
        "the GPU, which is the limit": sum(counters.gpu_wait_seconds for _, counters in _loaders),
    }
    elapsed = time.monotonic() - _first_made
    return [
        f"Since the first loader was made, {min(seconds / elapsed, 1):.0%} of the time went to "
        f"waiting for {what}"
        for what, seconds in waits.items()
        if seconds > _LIMITING_SHARE * elapsed
    ]


def _pinned() -> list[str]:
    """Of the default pool. The interposer's staged copies have a pool of their own."""
    has_pool = torch.cuda.is_initialized() or has_pinned()  # asking for it would make it
    if not has_pool or not (stats := pool_for(pinned=True).stats()).pin_calls:
        return ["For loaders and tensors, pinpool pinned nothing"]
    peak, now = map(_mebibytes, (stats.peak_pinned_bytes, stats.pinned_bytes))
    lines = [f"For loaders and tensors, pinpool pinned {peak} at the peak, and has {now} now"]
    source, reason, device, *_ = _native.describe(pool_for(pinned=True))
    if device >= 0:  # a loader's channel does not use the source
        lines.append(f"The source is {source}{f', since {reason}' if reason else ''}")
    return lines


def text() -> str:
    outcomes = Counter((name, _outcome(counters)) for name, counters in _loaders)
    lines = [
        f"{name}{f' ({count} such)' if count > 1 else ''}: {outcome}"
        for (name, outcome), count in outcomes.items()
    ]
    if len(_loaders) == _MAX_LOADERS:
        lines.append(f"Loaders after the first {_MAX_LOADERS:,} are not listed")
    lines = (lines or ["This process used no DataLoader"]) + _limits() + _pinned()
    return "".join(f"{line}\n" for line in lines)


def _copies() -> str:
    """What "pinpool run" would print at the exit, and then does not."""
    if not (take := getattr(ctypes.CDLL(None), "pinpool_take_report", None)):
        return ""
    take.restype = ctypes.c_char_p
    return os.fsdecode(take() or b"")


def print_text() -> None:
    """One write keeps the ranks' lines apart."""
    whose = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
    parts = (_copies() + text()).splitlines()
    lines = [f"pinpool's report of {whose}:", *(f"  {line}" for line in parts)]
    if sys.__stderr__:
        sys.__stderr__.write("\n".join(lines) + "\n")
