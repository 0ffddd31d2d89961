"""Loading a safetensors checkpoint: finding its files, and reading them to a device."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from pinpool import _errors, _native
from pinpool._errors import InvalidError, UnsupportedError
from pinpool._interop import packed_words
from pinpool._pool import pool_for
from pinpool.torch._transfer.safetensors import (
    MAX_HEADER_BYTES,
    Entry,
    parse_object,
    read_header,
    read_start,
)

_INDEX = re.compile(r"\.safetensors\.index(\.[^.]+)?\.json$")  # perhaps of a variant, such as fp16
_ONE_OF_MANY = re.compile(r"-\d+-of-(?!0*1\D)\d+(\.[^.]+)?\.safetensors$")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidError, _errors.IOError) as error:
        raise type(error)(f"{path}: {error}") from None


def _checkpoint_in(folder: Path) -> Path:
    """Beside an index, other files are its shards, or the same weights in another form."""
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    files = [path for path in visible if path.name.endswith(".safetensors")]
    indexes = [path for path in visible if _INDEX.search(path.name)]
    rivals = [path for path in files if path.with_name(path.name + ".index.json") in indexes]
    found = indexes + rivals or files
    if not found:
        raise InvalidError("the folder has no .safetensors file")
    if len(found) > 1 and not _ONE_OF_MANY.search(found[0].name):
        names = ", ".join(path.name for path in found[:5]) + ", ..." * (len(found) > 5)
        raise InvalidError(f"the folder has no single checkpoint or index; name one of {names}")
    if _ONE_OF_MANY.search(found[0].name):
        raise InvalidError(f"the folder has the shard {found[0].name}, but no index")
    return found[0]


def _read_index(index: Path) -> dict[str, str]:
    if index.stat().st_size > MAX_HEADER_BYTES:
        raise InvalidError(f"an index may have at most {MAX_HEADER_BYTES} bytes")
    shards = parse_object(read_start(index, index.stat().st_size), "it").get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise InvalidError("it has no weight_map from tensors' names to files' names")
    for name in set(shards.values()):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise InvalidError(f"the shard {name!r} is outside the index's folder")
    return shards


def _entries_by_file(path: Path) -> dict[Path, list[Entry]]:
    """Checks every header, so that nothing is allocated for a checkpoint that cannot be loaded."""
    if path.is_dir():
        with _naming(path):
            path = _checkpoint_in(path)
    with _naming(path):
        if path.suffix != ".json":
            return {path: read_header(path)}
        homes = {name: path.parent / shard for name, shard in _read_index(path).items()}
    files, missing = {}, dict(homes)
    for shard in sorted(set(homes.values())):
        with _naming(shard):
            # The index decides between two copies. A tensor that it leaves out is loaded too.
            entries = read_header(shard)
            files[shard] = [each for each in entries if homes.setdefault(each.name, shard) == shard]
        for entry in files[shard]:
            missing.pop(entry.name, None)
    for name, shard in missing.items():
        raise InvalidError(f"{shard}: it lacks the tensor {name[:200]!r}, which {path.name} lists")
    return files


def _read_to_gpu(path: Path, entries: list[Entry], tensors: list[torch.Tensor]) -> None:
    reads = []
    for entry, tensor in zip(entries, tensors, strict=True):
        reads += [tensor.data_ptr(), entry.start, entry.size]
    with path.open("rb", buffering=0) as file, torch.cuda.device(tensors[0].device):
        stream = torch.cuda.current_stream().cuda_stream
        _native.upload_file_batch(pool_for(pinned=True), file.fileno(), packed_words(reads), stream)


def _read_to_host(path: Path, entries: list[Entry], tensors: list[torch.Tensor]) -> None:
    with path.open("rb") as file:
        for entry, tensor in zip(entries, tensors, strict=True):
            file.seek(entry.start)
            memory = (ctypes.c_char * entry.size).from_address(tensor.data_ptr())
            if entry.size and file.readinto(memory) != entry.size:
                raise _errors.IOError("it was cut short while it was being read")


def load_safetensors(
    path: str | os.PathLike[str], device: torch.device | str | int = "cuda"
) -> dict[str, torch.Tensor]:
    """Returns the tensors of a safetensors file, or of a sharded checkpoint's index or folder.

    They are for the current stream of device, and each has a storage of its own. Raises OSError,
    or InvalidError with the file's name and what is wrong with it.

    >>> state = pinpool.torch.load_safetensors("model.safetensors", "cuda")
    """
    target = torch.device(device)
    is_gpu = target.type == "cuda"
    loaded = {}
    for file, entries in _entries_by_file(Path(os.fsdecode(path)).expanduser()).items():
        place = target if is_gpu else "cpu"
        tensors = [torch.empty(entry.shape, dtype=entry.dtype, device=place) for entry in entries]
        if any(type(tensor) is not torch.Tensor for tensor in tensors):
            raise UnsupportedError("a dispatch mode is making tensors that have no memory to fill")
        if tensors:
            with _naming(file):
                (_read_to_gpu if is_gpu else _read_to_host)(file, entries, tensors)
        for entry, tensor in zip(entries, tensors, strict=True):
            loaded[entry.name] = tensor if is_gpu else tensor.to(target)
    return loaded
