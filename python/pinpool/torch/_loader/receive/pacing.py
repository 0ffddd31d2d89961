"""How far the CPU may run ahead of the GPU."""

import time
from collections import deque
from functools import partial

from pinpool import _native
from pinpool._pool import pool_for
from pinpool.torch._compat.cuda import current_handle, gpus_in_use, on_gpu

BATCHES_AHEAD = 2
SMALL_BATCH_BYTES = 1 << 20
_PATIENCE_SECONDS = 1.0
_CALM_STEPS = 8


class Pacer:
    """Each batch that the CPU is ahead takes room in the channel or on the GPU, for no gain.

    It follows the current stream of one GPU; or, for None, of each that the program uses.
    """

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._pool = pool_for(pinned=True)
        self._is_over = partial(_native.fence_is_over, self._pool)
        self._steps: deque[list[tuple[int, int]]] = deque()  # each one's fences
        self._waited = 0.0  # for the oldest of them
        self._longest_wait = 0.0
        self._calm = 0  # the batches since the last wait

    def _record(self, gpu: int) -> tuple[int, int]:
        return on_gpu(gpu, _native.record_fence, self._pool, current_handle(gpu))

    def step(self, last_bytes: int = 0) -> float:
        """Gives the time that it waited. last_bytes is the last batch's size, if that is known.

        It gives up, because a stream may be waiting for something that the program does later.
        """
        # A step slows a small batch by a tenth, so most are skipped while the GPU keeps up.
        self._calm += 1
        is_small = 0 < last_bytes < SMALL_BATCH_BYTES
        if is_small and self._calm > _CALM_STEPS and self._calm % _CALM_STEPS:
            return 0.0
        gpus = gpus_in_use() if self._gpu is None else [self._gpu]
        self._steps.append([*map(self._record, gpus)])
        waited, patience = 0.0, max(_PATIENCE_SECONDS, 2 * self._longest_wait)
        while len(self._steps) > BATCHES_AHEAD:
            if all(map(self._is_over, self._steps[0])):
                self._steps.popleft()
                self._longest_wait = max(self._longest_wait, self._waited)
                self._waited = 0.0
            elif waited >= patience:
                break
            else:
                start, self._calm = time.monotonic(), 0
                time.sleep(min(0.00005 + waited / 8, 0.001))  # the GPU has other batches meanwhile
                waited += (slept := time.monotonic() - start)
                self._waited += slept
        return waited
