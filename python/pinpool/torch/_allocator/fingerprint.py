"""Which shim fits a PyTorch, and how one is compiled. scripts/build-wheel uses this file alone."""

import gzip
import hashlib
import os
from pathlib import Path

OLDEST, NEWEST = (2, 8), (2, 16)
SOURCES = [Path(__file__).with_name(name) for name in ("allocator.cpp", "storages.cpp")]
_OWN_HEADERS = sorted(Path(__file__).parent.glob("*.hpp"))
LIBRARIES = ("torch_cpu", "c10", "c10_cuda", "shm")

# They lay out the classes that the shim derives from, or calls through.
_HEADERS = """
    ATen/core/CachingHostAllocator.h ATen/detail/AcceleratorHooksInterface.h
    ATen/detail/CUDAHooksInterface.h c10/core/Allocator.h c10/core/CachingDeviceAllocator.h
    c10/core/Device.h c10/core/Stream.h c10/core/impl/DeviceGuardImplInterface.h
    c10/cuda/CUDAStream.h c10/util/Exception.h c10/util/UniqueVoidPtr.h ATen/MapAllocator.h
    c10/core/StorageImpl.h c10/core/SymInt.h c10/core/impl/PyObjectSlot.h c10/util/intrusive_ptr.h
    libshm.h
"""


def fingerprint(include: Path, minor: int, *, has_cxx11_abi: bool) -> str:
    """Nightly and vendor builds can share a version, but not a layout."""
    digest = hashlib.sha256(f"{os.uname().machine} {has_cxx11_abi}".encode())
    for file in [*SOURCES, *_OWN_HEADERS, *map(include.joinpath, _HEADERS.split())]:
        digest.update(file.read_bytes() if file.exists() else b"none")
    return f"torch-2.{minor}-{digest.hexdigest()[:16]}"


def arguments(includes: list[Path], minor: int, *, has_cxx11_abi: bool) -> list[str]:
    """It needs no run path: PyTorch's libraries and ours are in the process already."""
    flags = ["-std=c++20", "-O2", "-w", "-shared", "-fPIC", "-fno-plt", f"-DPYTORCH_MINOR={minor}"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(has_cxx11_abi)}"]
    flags += [f"-I{folder}" for folder in includes]
    flags += [*map(str, SOURCES), "-Wl,--no-as-needed"]
    return flags + [f"-l{name}" for name in LIBRARIES]


def packed(name: str, code: bytes) -> bytes:
    """As a shim is stored. gzip's checksum shows damage, and the name a file that was moved."""
    return gzip.compress(name.encode() + code, mtime=0)
