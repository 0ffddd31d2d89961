"""Batches of random sizes, dropped under a slow GPU. "soak.py COUNT" fails if any is wrong."""

import random
import sys

import numpy as np
import torch

from pinpool.torch import DataLoader
from runtime import KIB, MIB, has_shim, keep_busy

_WINDOW = 50  # batches that are read back at once
_LARGEST = 2 * MIB
_NOISE = np.random.default_rng(0).integers(256, size=2 * _LARGEST, dtype=np.uint8)


def bytes_of(index):
    """Sizes are on both sides of that from which a tensor has a block of its own."""
    numbers = random.Random(index)
    start, size = numbers.randrange(_LARGEST), int(16 * KIB * 128 ** numbers.random())
    return _NOISE[start : start + size]


def sample(index):
    return torch.from_numpy(bytes_of(index[0]))


def wrong_batches(count, way, workers=2):
    """Pinned batches are copied on a stream that the loader does not pace on."""
    how = {"pin_memory": True} if way == "pin_memory" else {"device": "cuda"}
    loader = DataLoader(range(count), num_workers=workers, collate_fn=sample, **how)
    stream, wrong = torch.cuda.Stream(), 0
    copies = torch.empty((_WINDOW, _LARGEST), dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(stream if way == "device" else None):
        for index, batch in enumerate(loader):
            if index % 5 == 0:
                keep_busy(stream, 0.005)
            with torch.cuda.stream(stream):
                copies[index % _WINDOW, : len(batch)].copy_(batch, non_blocking=True)
            del batch
            if (index + 1) % _WINDOW == 0 or index + 1 == count:
                stream.synchronize()
                for earlier in range(index - index % _WINDOW, index + 1):
                    expected = bytes_of(earlier)
                    arrived = copies[earlier % _WINDOW, : len(expected)].cpu().numpy()
                    wrong += not np.array_equal(arrived, expected)
    assert loader.stats().fast_batches == count or (way == "pin_memory" and not has_shim())
    return wrong


if __name__ == "__main__":
    counts = {way: wrong_batches(int(sys.argv[1]), way, 4) for way in ("pin_memory", "device")}
    print(f"Wrong batches among {sys.argv[1]}: {counts}")
    sys.exit(any(counts.values()))
