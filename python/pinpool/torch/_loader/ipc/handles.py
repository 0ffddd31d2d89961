"""What PyTorch's own code passes between processes, because a copy would not be the same."""

import os
import pickle
import resource
import shutil
import socket
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import get_worker_info

from pinpool.torch._compat.tensors import shared_descriptor


def is_shared(storage: torch.UntypedStorage) -> bool:
    """PyTorch calls a mapped file shared too, but cannot pass it on."""
    if not storage.is_shared():
        return False
    by_name = torch.multiprocessing.get_sharing_strategy() == "file_system"
    return by_name or shared_descriptor(storage) is not None


def can_share(storage: torch.UntypedStorage) -> bool:
    """Whether /dev/shm has ample room for it in every worker."""
    worker = get_worker_info()
    needed = 2 * storage.nbytes() * (worker.num_workers if worker else 1)
    return os.access("/dev/shm", os.W_OK) and needed < shutil.disk_usage("/dev/shm").free


def is_handle(thing: Any) -> bool:
    if type(thing) in (torch.Tensor, torch.nn.Parameter):
        return bool(thing.is_cuda)
    return type(thing) in (Connection, socket.socket)


def dumps(handles: dict[int, Any]) -> bytes:
    return bytes(ForkingPickler.dumps(handles)) if handles else b""


def _sparing_descriptors(thing: Any) -> Any:
    """PyTorch keeps one for each storage, so a program that keeps its batches would run out."""
    file = shared_descriptor(thing) if isinstance(thing, torch.UntypedStorage) else None
    if file and file > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
        return torch.UntypedStorage.from_file(f"/proc/self/fd/{file}", True, thing.nbytes())
    return thing


def loads(pickled: bytes) -> dict[int, Any]:
    """It works only once, and only while the worker runs."""
    return {key: _sparing_descriptors(thing) for key, thing in pickle.loads(pickled).items()}
