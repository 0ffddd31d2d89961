"""A checkpoint's file, which stays the same from its header to its last byte."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pinpool import _errors
from pinpool._errors import InvalidError


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidError, _errors.IOError) as error:
        raise type(error)(f"{path}: {error}") from None


def _open(path: Path) -> io.FileIO:
    """Opening a pipe would otherwise block."""
    return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def _version(status: os.stat_result) -> tuple[int, ...]:
    """Renaming or deleting a file does not change it."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class OpenFile:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, _open(path)
        status = os.fstat(self._file.fileno())
        self.size, self._version = status.st_size, _version(status)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise InvalidError("it is not a regular file")

    def close(self) -> None:
        self._file.close()

    def descriptor(self) -> int:
        """After close it opens the path again. Call check_unchanged when all has been read."""
        if self._file.closed:
            self._file = _open(self.path)
            self.check_unchanged()
        return self._file.fileno()

    def check_unchanged(self) -> None:
        if _version(os.fstat(self._file.fileno())) != self._version:
            raise _errors.IOError("it was changed while it was being loaded")

    def read_into(self, memory: memoryview, offset: int) -> None:
        while memory:
            if not (count := os.preadv(self.descriptor(), [memory], offset)):
                raise _errors.IOError("it was cut short while it was being loaded")
            memory, offset = memory[count:], offset + count

    def read_start(self, size: int) -> bytes:
        """Up to size bytes. It refuses what stands in for the file."""
        self.read_into(memoryview(start := bytearray(min(size, self.size))), 0)
        if start.startswith(b"version https://git-lfs"):
            raise InvalidError("it is a Git LFS pointer, not the data; run `git lfs pull`")
        return bytes(start)
