"""Loads CUDA's runtime, which libpinpool names by its soname alone."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY_FOLDER = Path(__file__).parent / "lib"


def _candidates(major: str, soname: str) -> Iterator[str | Path]:
    # pip's comes first: PyTorch would get whichever is loaded, and fail on an older one.
    for folder in sys.path:
        for package in (f"cu{major}", "cuda_runtime"):
            yield Path(folder, "nvidia", package, "lib", soname)
    yield Path(sys.prefix, "lib", soname)
    yield soname
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parent.parent]
    for root in filter(None, [*toolkits, f"/usr/local/cuda-{major}", "/usr/local/cuda"]):
        yield from (Path(root, folder, soname) for folder in ("lib64", "lib"))


def _loads(path: str | Path, mode: int = 0) -> bool:
    try:
        ctypes.CDLL(str(path), mode)
    except OSError:
        return False
    return True


def load() -> None:
    try:
        major = (LIBRARY_FOLDER / "cuda-major").read_text().strip()
    except FileNotFoundError:
        raise ImportError("this is pinpool's source: pip install it, and import that") from None
    soname = f"libcudart.so.{major}"
    if _loads(soname, os.RTLD_NOLOAD):
        return
    if named := os.environ.get("PINPOOL_CUDART"):
        if not (_loads(named) and _loads(soname, os.RTLD_NOLOAD)):
            raise ImportError(f"PINPOOL_CUDART={named} is not a {soname} that can be loaded")
    elif not any(_loads(path) for path in _candidates(major, soname)):
        raise ImportError(
            f"this pinpool is for CUDA {major}, and found no {soname}. Install the pinpool for "
            "your PyTorch's or CuPy's CUDA, or name the file in PINPOOL_CUDART"
        )


load()
