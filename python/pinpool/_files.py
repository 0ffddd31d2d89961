"""File objects. Only some read the very bytes that their descriptor holds."""

import io
import os
import tempfile
from collections.abc import Generator
from typing import Any

from pinpool import _errors

_CHUNK_BYTES = 32 << 20


def as_typed(path: str | bytes | os.PathLike[Any]) -> str:
    """A leading ~ is a home folder, unless a file has that very name."""
    name = os.fsdecode(path)
    return name if os.path.lexists(name) else os.path.expanduser(name)


def unwrapped(file: Any) -> Any:
    """Takes off the standard layers that leave the bytes as they are."""
    while True:
        if type(file) is tempfile._TemporaryFileWrapper:
            file = file.file
        elif isinstance(file, io.TextIOWrapper):
            file.flush()
            file = file.buffer
        else:
            return file


def descriptor_of(file: Any) -> int | None:
    """None for a wrapper, such as gzip's, whose fileno() names a file with other bytes."""
    if isinstance(file, int):
        return file
    is_buffered = type(file) in (io.BufferedReader, io.BufferedRandom, io.BufferedWriter)
    if type(file.raw if is_buffered else file) is io.FileIO:
        file.flush()
        return int(file.fileno())
    if hasattr(file, "read"):
        return None
    if not hasattr(file, "fileno"):
        raise TypeError(
            f"a file is a path, a descriptor or a file object, not {type(file).__name__}"
        )
    return int(file.fileno())


def chunks_of(file: Any, offset: int, size: int) -> Generator[tuple[int, bytes], None, None]:
    """Gives size bytes from offset on, each chunk with its place. The file's position stays."""
    if offset < 0 or size < 0:
        raise _errors.InvalidError(f"there cannot be {size} bytes at offset {offset}")
    try:
        position = file.tell()
        file.seek(offset)
    except (AttributeError, io.UnsupportedOperation):
        raise _errors.InvalidError(
            f"this {type(file).__name__} cannot seek; read it yourself, and call upload"
        ) from None
    try:
        done = 0
        while done < size:
            if not (chunk := file.read(min(size - done, _CHUNK_BYTES))):
                raise _errors.IOError(f"the file ends early; {done} of {size} bytes arrived")
            yield done, chunk
            done += len(chunk)
    finally:
        file.seek(position)
