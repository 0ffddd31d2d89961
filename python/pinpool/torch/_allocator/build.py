"""Finds or compiles the shim for the installed PyTorch, and loads it."""

import ctypes
import fcntl
import gzip
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import torch

from pinpool._errors import UnsupportedError
from pinpool._runtime import LIBRARY_FOLDER, SONAME
from pinpool.torch._allocator import fingerprint
from pinpool.torch._allocator.fingerprint import NEWEST, OLDEST

_PREBUILT = LIBRARY_FOLDER / "shims"
_TORCH = Path(torch.__file__).parent
_MFD_CLOEXEC = 1
_UNUSABLE = (OSError, EOFError, zlib.error)


def _version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def check_pytorch() -> None:
    if not OLDEST <= _version() <= NEWEST:
        supported = " to ".join(".".join(map(str, limit)) for limit in (OLDEST, NEWEST))
        raise UnsupportedError(
            f"pinpool's shim supports PyTorch {supported}, and this is {torch.__version__}"
        )
    if torch.version.cuda is None:
        raise UnsupportedError(
            f"PyTorch {torch.__version__} was built without CUDA, so it has no pinned memory"
        )


def _compile() -> bytes:
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise UnsupportedError(f"CXX is not a command: {error}") from None
    if not (_TORCH / "include/ATen").exists():
        raise UnsupportedError(
            f"the shim needs PyTorch's headers, which {_TORCH}/include lacks. Install PyTorch again"
        )
    if not shutil.which(compiler[0]):
        raise UnsupportedError(
            f"this pinpool has no ready shim for this build of PyTorch {torch.__version__}, and "
            f"found no C++ compiler ({compiler[0]}) to make one. Install g++, or name one in CXX"
        )
    with suppress(AttributeError, OSError, ValueError):  # it is closed, or there is none
        sys.stderr.write(f"pinpool: compiling a shim for PyTorch {torch.__version__}\n")
    includes = [LIBRARY_FOLDER.parent / "include", _TORCH / "include"]
    abi, failures = torch.compiled_with_cxx11_abi(), []
    # A nightly or vendor build may still have the last release's interface.
    is_nightly = bool(re.match(r"[\d.]+(a|dev)", torch.__version__))
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, "shim.so")
        for minor in [_version()[1], _version()[1] - 1][: 1 + is_nightly]:
            command = [*compiler, *fingerprint.arguments(includes, minor, has_cxx11_abi=abi)]
            command += [f"-L{_TORCH}/lib", str(LIBRARY_FOLDER / SONAME), "-o", str(made)]
            result = subprocess.run(command, capture_output=True, errors="replace", check=False)
            if result.returncode == 0 and made.exists():
                return made.read_bytes()
            failures.append(f"{shlex.join(command)}\n{result.stderr[-4000:]}")
    raise UnsupportedError(
        "pinpool could not compile its shim: the compiler lacks C++20, or this PyTorch's "
        f"interface is not a release's\n{failures[0]}"
    )


def _load_code(code: bytes) -> ctypes.CDLL:
    """From memory: a file could change once it is checked, or lie where code may not run."""
    # Some builds of Python lack os.memfd_create.
    if (first := ctypes.CDLL(None).memfd_create(b"pinpool-shim", _MFD_CLOEXEC)) < 0:
        raise OSError("memfd_create failed")
    # It stays open, so that its path names no other; but not as a standard file that was closed.
    file = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(first)
    path = Path(f"/proc/self/fd/{file}")
    path.write_bytes(code)  # all of it or an error, since loading a part would kill the process
    return ctypes.CDLL(str(path))


def _load_packed(name: str, packed: bytes) -> ctypes.CDLL:
    if not (content := gzip.decompress(packed)).startswith(name.encode()):
        raise OSError(f"it is not the shim {name}")
    return _load_code(content[len(name) :])


def _check_private(status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & 0o022:
        raise PermissionError("another user could write it")


def _load_cached(path: Path) -> ctypes.CDLL:
    with path.open("rb") as file:
        _check_private(os.fstat(file.fileno()))
        return _load_packed(path.stem, file.read())


def _load_through_cache(name: str) -> ctypes.CDLL:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if cache == "~/.cache":
        raise FileNotFoundError("this user has no home")
    path = Path(cache, "pinpool/shims", f"{name}.gz")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _check_private(path.parent.stat())
    with suppress(*_UNUSABLE):
        return _load_cached(path)
    with open(path.with_suffix(".lock"), "a") as lock:
        # One rank makes it for all. Where there are no locks each does, and renames are atomic.
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        with suppress(*_UNUSABLE):
            return _load_cached(path)
        code = _compile()
        with suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (made := Path(folder, path.name)).write_bytes(fingerprint.packed(name, code))
            made.chmod(0o644)
            made.replace(path)
    return _load_code(code)


def load() -> ctypes.CDLL:
    """Raises UnsupportedError, with the remedy, if there is no shim to be had."""
    check_pytorch()
    abi = torch.compiled_with_cxx11_abi()
    name = fingerprint.fingerprint(_TORCH / "include", _version()[1], has_cxx11_abi=abi)
    with suppress(*_UNUSABLE):  # there is none for this build, or it does not load
        return _load_packed(name, (_PREBUILT / f"{name}.gz").read_bytes())
    with suppress(OSError):  # the cache is read-only, or open to other users, or there is none
        return _load_through_cache(name)
    try:
        return _load_code(_compile())
    except OSError as error:
        raise UnsupportedError(f"pinpool cannot make or load its shim: {error}") from None
