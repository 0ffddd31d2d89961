"""PyTorch on pinpool."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

# The launcher is about to replace this process, and importing PyTorch takes seconds.
if _sys.argv[:1] != ["-m"] or _sys.orig_argv[-len(_sys.argv)] != __name__:
    import torch as _torch  # noqa: F401 (first, since the launcher's patch then imports the rest)

    from pinpool.torch._allocator.shim import install
    from pinpool.torch._launcher.patch import Patch, patch_dataloader
    from pinpool.torch._loader.dataloader import DataLoader
    from pinpool.torch._loader.stats import LoaderStats
    from pinpool.torch._memory.blocks import empty
    from pinpool.torch._memory.in_place import pin_in_place
    from pinpool.torch._transfer.checkpoints import load_safetensors
    from pinpool.torch._transfer.trees import to_device, to_host, wait
    from pinpool.torch._warnings import FallbackWarning

if _TYPE_CHECKING:
    from pinpool.torch._loader.stateful import StatefulDataLoader as StatefulDataLoader

__all__ = [
    "DataLoader",
    "FallbackWarning",
    "LoaderStats",
    "Patch",
    "empty",
    "install",
    "load_safetensors",
    "patch_dataloader",
    "pin_in_place",
    "to_device",
    "to_host",
    "wait",
]


def __getattr__(name: str) -> _Any:
    if name != "StatefulDataLoader":  # which needs torchdata
        raise AttributeError(f"module 'pinpool.torch' has no attribute {name!r}")
    from pinpool.torch._loader.stateful import StatefulDataLoader

    return StatefulDataLoader
