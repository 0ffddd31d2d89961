"""Loading a safetensors checkpoint, or a part of one, to a device."""

import ctypes
import os
import resource
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import torch

from pinpool import _native
from pinpool._errors import InvalidError, UnsupportedError
from pinpool._files import as_typed
from pinpool._interop import packed_words
from pinpool._pool import pool_for
from pinpool.torch._memory.storages import tensor_on
from pinpool.torch._transfer.folders import find_checkpoint
from pinpool.torch._transfer.open_file import OpenFile, naming
from pinpool.torch._transfer.safetensors import Entry, read_header

IsWanted = Callable[[str], object]


def _unused_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))


def _open_all(path: Path, is_wanted: IsWanted, stack: ExitStack) -> dict[OpenFile, list[Entry]]:
    """Checks every header, so that nothing is allocated for a checkpoint that cannot be loaded."""
    path, homes = find_checkpoint(path)
    missing = {name: shard for name, shard in (homes or {}).items() if is_wanted(name)}
    shards = [path] if homes is None else sorted(set(missing.values()))
    homes, files = homes or {}, {}
    spare_descriptors = _unused_descriptors() // 2
    for shard in shards:
        with naming(shard):
            entries = read_header(file := stack.enter_context(closing(OpenFile(shard))))
        # The index decides between two copies. A tensor that it leaves out is loaded too.
        entries = [each for each in entries if homes.setdefault(each.name, shard) == shard]
        files[file] = [each for each in entries if is_wanted(each.name)]
        for entry in entries:
            missing.pop(entry.name, None)
        if len(files) > spare_descriptors:
            file.close()
    for name, shard in missing.items():
        raise InvalidError(f"{shard}: it lacks the tensor {name[:200]!r}, which {path.name} lists")
    return files


def _unfilled(entry: Entry, device: torch.device) -> torch.Tensor:
    """In deterministic mode torch.empty would fill it, and cannot for some types."""
    return tensor_on(torch.UntypedStorage(entry.size, device=device), entry.dtype, (*entry.shape,))


def _read_to_gpu(file: OpenFile, entries: list[Entry], tensors: list[torch.Tensor]) -> None:
    reads = []
    for entry, tensor in zip(entries, tensors, strict=True):
        reads += [tensor.data_ptr(), entry.start, entry.size]
    with torch.cuda.device(tensors[0].device):
        pool, stream = pool_for(pinned=True), torch.cuda.current_stream().cuda_stream
        _native.upload_file_batch(pool, file.descriptor(), packed_words(reads), stream)


def _read_to_host(file: OpenFile, entries: list[Entry], tensors: list[torch.Tensor]) -> None:
    for entry, tensor in zip(entries, tensors, strict=True):
        memory = (ctypes.c_char * entry.size).from_address(tensor.data_ptr())
        file.read_into(memoryview(memory), entry.start)


def _read(file: OpenFile, entries: list[Entry], device: torch.device) -> list[torch.Tensor]:
    if type(torch.empty(0, device="cpu")) is not torch.Tensor:
        raise UnsupportedError("a dispatch mode is making tensors that have no memory to fill")
    is_gpu = device.type == "cuda"
    tensors = [_unfilled(entry, device if is_gpu else torch.device("cpu")) for entry in entries]
    if any(entry.size for entry in entries):
        with naming(file.path):
            (_read_to_gpu if is_gpu else _read_to_host)(file, entries, tensors)
            file.check_unchanged()
    file.close()
    return tensors if is_gpu else [tensor.to(device) for tensor in tensors]


def _names_in(keys: object) -> dict[str, None]:
    names = [*keys] if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"keys takes names or a function, not {type(name).__name__}")
    return dict.fromkeys(map(str, names))


def load_safetensors(
    path: str | os.PathLike[str],
    device: torch.device | str | int = "cuda",
    *,
    keys: Iterable[str] | IsWanted | None = None,
) -> dict[str, torch.Tensor]:
    """Returns the tensors of a safetensors file, or of a sharded checkpoint's index or folder.

    keys has the names of those to load, or is a function that accepts them. The tensors are for the
    current stream of device, and each has a storage of its own. Raises OSError, or InvalidError
    with the file's name and what is wrong with it, or with a key that is missing.

    >>> state = pinpool.torch.load_safetensors("model.safetensors", "cuda")
    >>> head = pinpool.torch.load_safetensors(folder, keys=lambda name: name.startswith("head."))
    """
    target, source = torch.device(device), Path(as_typed(path))
    names: dict[str, None] = {}
    is_wanted: IsWanted = lambda name: keys is None or name in names  # noqa: E731
    if callable(keys):
        is_wanted = cache(keys)
    elif keys is not None:
        names = _names_in(keys)
    with ExitStack() as stack:
        files = _open_all(source, is_wanted, stack)
        found = [entry.name for entries in files.values() for entry in entries]
        if missing := sorted(names.keys() - found):
            listed = ", ".join(map(repr, missing[:5])) + ", ..." * (len(missing) > 5)
            raise InvalidError(f"{source}: it has no tensor named {listed}")
        tensors = [tensor for each in files.items() for tensor in _read(*each, target)]
    return dict(zip(found, tensors, strict=True))
