"""Where an epoch's batches go: to ordinary memory, to pinned memory or to a GPU."""

from typing import Any

import torch

from pinpool.torch._allocator import shim
from pinpool.torch._compat import cuda, tensors
from pinpool.torch._loader.receive import pinning
from pinpool.torch._loader.receive.pacing import Pacer
from pinpool.torch._loader.receive.upload import Uploader
from pinpool.torch._memory.forks import freeze_gc_in_forked_children
from pinpool.torch._transfer.pinning import from_the_pool


class Destination:
    """pins is true with a device too. is_stock: the program asked for a stock loader."""

    def __init__(self, device: torch.device | None, *, pins: bool, is_stock: bool = False) -> None:
        self.pins = pins
        self.uploader = Uploader(device) if device else None
        self._is_stock = is_stock
        self._pacer = Pacer(device.index if device else None) if pins else None
        self._makes_lists = pins and not device and tensors.pins_tuples_as_lists()
        if pins:
            freeze_gc_in_forked_children()

    def gpu_for_channel(self) -> int | None:
        """The one to pin under, or None. A new context would take up its GPU's memory."""
        if self.uploader:
            return self.uploader.device.index
        if not (self.pins and shim.listen()):
            return None
        current, in_use = torch.cuda.current_device(), cuda.gpus_in_use()
        return in_use[0] if in_use and current not in in_use else current

    def pace(self) -> float:
        """Gives the time that it waited."""
        return self._pacer.step() if self._pacer else 0.0

    def pin(self, batch: Any, *, is_ours: bool) -> Any:
        if self._is_stock:
            return tensors.pin_as_stock(batch)
        return from_the_pool(lambda: pinning.pin(batch, is_ours=is_ours))

    def with_stock_containers(self, batch: Any) -> Any:
        return pinning.with_lists_for_tuples(batch) if self._makes_lists else batch
