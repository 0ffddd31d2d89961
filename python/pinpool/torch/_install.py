"""Finds or compiles the shim for the installed PyTorch, and puts it in."""

import ctypes
import fcntl
import gzip
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import torch

from pinpool._errors import UnsupportedError
from pinpool._pool import Option, default_pool, option_text
from pinpool._runtime import LIBRARY_FOLDER, SONAME
from pinpool.torch import _shims
from pinpool.torch._shims import NEWEST, OLDEST

_PREBUILT = LIBRARY_FOLDER / "shims"
_TORCH = Path(torch.__file__).parent
_MFD_CLOEXEC = 1
_lock = threading.Lock()


def pytorchs_version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def _check_pytorch() -> None:
    if not OLDEST <= pytorchs_version() <= NEWEST:
        supported = " to ".join(".".join(map(str, limit)) for limit in (OLDEST, NEWEST))
        raise UnsupportedError(
            f"install() supports PyTorch {supported}, and this is {torch.__version__}. "
            "PyTorch is unchanged; pinpool.torch.DataLoader works without install()"
        )
    if torch.version.cuda is None:
        raise UnsupportedError(
            f"PyTorch {torch.__version__} was built without CUDA, so it has no pinned memory"
        )


def _fingerprint() -> str:
    abi = torch.compiled_with_cxx11_abi()
    return _shims.fingerprint(_TORCH / "include", pytorchs_version()[1], has_cxx11_abi=abi)


def _cached_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if cache == "~/.cache":
        raise FileNotFoundError("this user has no home")
    return Path(cache, "pinpool", f"{_fingerprint()}.so")


def _load_prebuilt() -> ctypes.CDLL:
    """From memory, since a cluster's folders may be full or forbid running code."""
    code = gzip.decompress((_PREBUILT / f"{_fingerprint()}.gz").read_bytes())
    # Some builds of Python lack os.memfd_create. It stays open, so that its path names no other.
    file = ctypes.CDLL(None).memfd_create(b"pinpool-shim", _MFD_CLOEXEC)
    path = Path(f"/proc/self/fd/{file}")
    path.write_bytes(code)  # all of it or an error, since loading a part would kill the process
    return ctypes.CDLL(str(path))


def _interfaces_to_try() -> list[int]:
    """A nightly or vendor build may still have the last release's."""
    minor = pytorchs_version()[1]
    return [minor, minor - 1] if re.match(r"[\d.]+(a|dev)", torch.__version__) else [minor]


def _compile(made: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not (_TORCH / "include/ATen").exists():
        raise UnsupportedError(
            f"install() needs PyTorch's headers, which are missing from {_TORCH}/include. "
            "Install PyTorch again. PyTorch is unchanged"
        )
    if not shutil.which(compiler[0]):
        raise UnsupportedError(
            f"this pinpool has no ready shim for this build of PyTorch {torch.__version__}, and "
            f"found no C++ compiler ({compiler[0]}) to make one. Install g++, or name one in CXX. "
            "PyTorch is unchanged"
        )
    includes = [LIBRARY_FOLDER.parent / "include", _TORCH / "include"]
    abi, failures = torch.compiled_with_cxx11_abi(), []
    for minor in _interfaces_to_try():
        command = [*compiler, *_shims.arguments(includes, minor, has_cxx11_abi=abi)]
        command += [f"-L{_TORCH}/lib", str(LIBRARY_FOLDER / SONAME), "-o", str(made)]
        result = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if result.returncode == 0 and made.exists():
            return
        failures.append(f"{shlex.join(command)}\n{result.stderr[-4000:]}")
    raise UnsupportedError(
        "install() could not compile its shim: the compiler lacks C++20, or this PyTorch's "
        f"interface is not a release's. PyTorch is unchanged\n{failures[0]}"
    )


def _load_or_build(path: Path) -> ctypes.CDLL:
    with suppress(OSError):  # missing, or damaged
        return ctypes.CDLL(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        # One rank makes it for all. Where there are no locks each does, and renames are atomic.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(OSError):
            return ctypes.CDLL(str(path))
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _compile(made := Path(folder, path.name))
            with made.open("rb") as file:
                os.fsync(file)  # loading one that a crash has cut short would kill the process
            made.replace(path)
        return ctypes.CDLL(str(path))


def _load_shim() -> ctypes.CDLL:
    with suppress(OSError):  # there is none for this build, or it does not load
        return _load_prebuilt()
    try:
        return _load_or_build(_cached_path())
    except OSError:  # the cache is read-only, or forbids running code, or there is none
        pass
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _load_or_build(Path(folder, "shim.so"))
    except OSError as error:
        raise UnsupportedError(
            f"install() cannot load its shim: {error}. PyTorch is unchanged"
        ) from None


_shim: ctypes.CDLL | None = None


def is_installed() -> bool:
    return _shim is not None


def has_pinned() -> bool:
    """Whether PyTorch has asked the pool for memory, which it may before it initializes CUDA."""
    return bool(_shim and _shim.pinpool_torch_has_pinned())


def install(options: str | None = None, /, **more: Option) -> None:
    """Makes PyTorch take its pinned memory from the default pool, which options may set up.

    It does not initialize CUDA. Call it before other threads use PyTorch. If it raises, PyTorch is
    as it was; a second call changes nothing.
    """
    global _shim
    text = option_text(options, more)
    _check_pytorch()
    with _lock:
        shim = _shim or _load_shim()
        if text is not None:
            default_pool(text)
        if not _shim and not shim.pinpool_torch_install((text or "").encode()):
            raise UnsupportedError(
                "another library has replaced PyTorch's host allocator, and stays in its place"
            )
        _shim = shim
