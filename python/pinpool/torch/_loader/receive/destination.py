"""Where an epoch's batches go: to ordinary memory, to pinned memory or to a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from pinpool.torch._allocator import shim
from pinpool.torch._compat import cuda
from pinpool.torch._loader.receive.pacing import Pacer
from pinpool.torch._loader.receive.pin_thread import Job, PinThread
from pinpool.torch._loader.receive.upload import Uploader
from pinpool.torch._memory.forks import freeze_gc_in_forked_children


class Destination:
    """pins is true with a device too."""

    def __init__(self, device: torch.device | None, *, pins: bool) -> None:
        self.pins = pins
        self.uploader = Uploader(device) if device else None
        self.pin_thread = PinThread()
        self._pacer = Pacer(device.index if device else None) if pins else None
        if pins:
            freeze_gc_in_forked_children()

    def _gpu(self) -> int:
        """The one to pin under. A new context would take up its GPU's memory."""
        if self.uploader:
            return self.uploader.device.index
        current, in_use = torch.cuda.current_device(), cuda.gpus_in_use()
        return in_use[0] if in_use and current not in in_use else current

    def gpu_for_channel(self) -> int | None:
        """None if the channel must not pin."""
        return self._gpu() if self.uploader or (self.pins and shim.listen()) else None

    def pace(self, last_bytes: int = 0) -> float:
        """Gives the time that it waited."""
        return self._pacer.step(last_bytes) if self._pacer else 0.0

    def new_job(self, work: Callable[[], Any]) -> Job:
        return Job(work, self._gpu())

    def on_pin_thread(self, work: Callable[[], Any]) -> Job:
        return self.pin_thread.submit(self.new_job(work))
