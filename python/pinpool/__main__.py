"""Prints what a bug report needs, or becomes "pinpool run"."""

import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import pinpool
from pinpool import _native
from pinpool._pool import Pool
from pinpool._run import become_run

_USAGE = """\
Usage: python -m pinpool               says what works here
       python -m pinpool run --help    runs any CUDA program with faster copies
       python -m pinpool.torch --help  runs a PyTorch script with faster copies and loaders"""
_PACKAGES = re.compile(r"torch|torchdata|numpy|cupy.*|accelerate|transformers|lightning|timm")
_VARIABLES = ("PINPOOL_", "CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _size(count: int) -> str:
    return f"{count / (1 << 30):.2f} GiB"


def _attempt(name: str, work: Callable[[], str | None]) -> None:
    """Our errors' messages hold the remedy."""
    try:
        outcome = work() or "works"
    except Exception as error:  # a broken framework can fail in any way
        outcome = f"no: {error}"
    print(f"  {name:23}  {outcome}".replace("\n", "\n" + " " * 27), flush=True)


def _packages() -> str:
    """Of two with one name, the first is the one that is imported."""
    found = {each.name: each.version for each in reversed([*importlib.metadata.distributions()])}
    names = sorted(name for name in found if _PACKAGES.fullmatch(name or ""))
    return ", ".join(f"{name} {found[name]}" for name in names) or "none that it works with"


def _gpus() -> str:
    with suppress(OSError):
        if hasattr(ctypes.CDLL("libcuda.so.1"), "pinpool_sim"):
            return "SIMULATED: copies work, but kernels do not run, and timings mean nothing"
    command = [
        "nvidia-smi",
        "--query-gpu=name,memory.total,driver_version",
        "--format=csv,noheader",
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        return "unknown, since there is no nvidia-smi"
    return (result.stdout + result.stderr).strip()


def _runtime_in_use() -> str:
    """The library chooses one at its first use of CUDA. A program has imported PyTorch by then."""
    with suppress(Exception):  # the features below say why
        import torch  # noqa: F401
    Pool(source="auto").close()
    files = re.findall(r"/.*libcudart.*", Path("/proc/self/maps").read_text())
    return ", ".join(dict.fromkeys(files)) or "none was found"


def _budget() -> str:
    pool = pinpool.default_pool()
    ram, limit, ranks, ranks_from = _native.describe(pool)[3:]
    budget = pool.stats().max_pinned_bytes
    memory = f"the cgroup's {_size(limit)}" if 0 < limit < ram else f"{_size(ram)} of RAM"
    default = f"80% of {memory}" + (f", over {ranks} ranks ({ranks_from})" if ranks > 1 else "")
    with closing(Pool(source="pageable")) as plain:
        is_default = plain.stats().max_pinned_bytes == budget
    how = default if is_default else f"from PINPOOL_CONF, in place of {default}"
    return f"{_size(budget)}: {how}"


def _default_source() -> str:
    pinpool.default_pool().alloc(1)
    source, reason, *_ = _native.describe(pinpool.default_pool())
    return f"{source}, since {reason or 'PINPOOL_CONF asks for it'}"


def _source(name: str) -> Callable[[], None]:
    def pin() -> None:
        with closing(Pool(source=name)) as pool:
            pool.alloc(1 << 20)

    return pin


def _in_place() -> None:
    with closing(Pool()) as pool:
        pool.register(bytearray(1 << 20)).close()


def _require_pytorchs_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")


def _loader() -> str | None:
    _require_pytorchs_gpu()
    with warnings.catch_warnings():
        warnings.simplefilter("error", pinpool.torch.FallbackWarning)
        list(pinpool.torch.DataLoader([1], num_workers=1, multiprocessing_context="fork", device=0))
    return None


def _shim() -> None:
    from pinpool.torch._allocator import shim

    if why := shim.why_not_listening():
        raise RuntimeError(f"{why}\n{shim.COSTS_OF_NONE}")


def _install() -> None:
    pinpool.torch.install()
    _require_pytorchs_gpu()


def _main() -> None:
    if sys.argv[1:2] == ["run"]:
        become_run(sys.argv[2:])
    if sys.argv[1:]:
        print(_USAGE)
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    print(f"pinpool {pinpool.__version__}, in {Path(__file__).parent}")
    _attempt("Python", lambda: f"{platform.python_version()} on {platform.platform()}")
    _attempt("Packages", _packages)
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith(_VARIABLES)]
    _attempt("Environment", lambda: "\n".join(sorted(settings)) or "nothing is set")
    _attempt("CUDA's runtime", _runtime_in_use)
    _attempt("GPUs", lambda: _gpus() or "none")
    _attempt("Budget", _budget)
    _attempt("Source", _default_source)
    print("Features")
    for source in ("hostalloc", "shared", "register", "vmm", "pageable"):
        _attempt(f"source={source}", _source(source))
    _attempt("Pinning in place", _in_place)
    _attempt("The shim", _shim)
    _attempt("Loading to a GPU", _loader)
    _attempt("install(), the launcher", _install)
    _attempt("StatefulDataLoader", lambda: pinpool.torch.StatefulDataLoader and None)


_main()
