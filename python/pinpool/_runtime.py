"""Tells libpinpool where CUDA's runtime may be. The library looks at its first use of CUDA."""

import ctypes
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

LIBRARY_FOLDER = Path(__file__).parent / "lib"
SONAME = "libpinpool.so.0"
_MAJORS = ("12", "13")  # 12 runs on the drivers of both


def _folder_of(package: str) -> Path | None:
    """Without importing it."""
    with suppress(ValueError):  # a test has put a stand-in there
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            return Path(spec.origin).parent
    return None


def _frameworks_major(torch: Path | None) -> str | None:
    with suppress(OSError):
        text = (torch / "version.py").read_text() if torch else ""
        if found := re.search(r"^cuda\b.*= *['\"](\d+)", text, re.MULTILINE):
            return found[1]
    if cupy := _folder_of("cupy"):
        for record in cupy.parent.glob("cupy_cuda*x-*"):
            return record.name.removeprefix("cupy_cuda")[:2]
    return None


def _environments_places(major: str, torch: Path | None) -> Iterator[Path]:
    """PyTorch's own comes first: it would get whichever is loaded, and fail on an older one."""
    soname, prefix = f"libcudart.so.{major}", Path(sys.prefix, "lib")
    if torch:
        yield from torch.glob(f"lib/libcudart*.so.{major}")
    if (prefix / "libtorch_cuda.so").exists():  # conda's PyTorch
        yield prefix / soname
    for folder in [str(torch.parent), *sys.path] if torch else sys.path:
        for package in (f"cu{major}", "cuda_runtime"):
            yield Path(folder, "nvidia", package, "lib", soname)
    yield prefix / soname


def _systems_places(major: str) -> Iterator[str | Path]:
    yield (soname := f"libcudart.so.{major}")
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parent.parent]
    for root in filter(None, [*toolkits, f"/usr/local/cuda-{major}", "/usr/local/cuda"]):
        yield from (Path(root, folder, soname) for folder in ("lib64", "lib"))


def candidates() -> list[str]:
    """Only those of PyTorch's or CuPy's major version, so that the process never gets two."""
    if named := os.environ.get("PINPOOL_CUDART"):
        return [named]
    torch = _folder_of("torch")
    wanted = _frameworks_major(torch)
    majors = [major for major in _MAJORS if wanted in (None, major)]
    places = [
        *(place for major in majors for place in _environments_places(major, torch)),
        *(place for major in majors for place in _systems_places(major)),
    ]
    return [
        *dict.fromkeys(str(each) for each in places if type(each) is str or os.path.exists(each))
    ]


def _load_library() -> ctypes.CDLL:
    """C code in the process may have loaded one already, which is then shared."""
    with suppress(OSError):
        return ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    if not (LIBRARY_FOLDER / SONAME).exists():
        raise ImportError("this is pinpool's source: pip install it, and import that")
    return ctypes.CDLL(str(LIBRARY_FOLDER / SONAME))


if _tell := getattr(_load_library(), "pinpool_private_set_runtimes", None):
    _tell(b"".join(os.fsencode(path) + b"\0" for path in candidates()))
