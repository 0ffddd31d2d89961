"""What the installed package is, and how it loads."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import pinpool
from pinpool import _runtime
from runtime import PACKAGE, SIMULATED, cudart, run_python


def test_it_is_typed_for_every_python_and_holds_no_runtime():
    distribution = importlib.metadata.distribution("pinpool")
    assert "Tag: cp310-abi3-" in distribution.read_text("WHEEL")
    assert distribution.version == pinpool.__version__
    assert (PACKAGE / "py.typed").exists()
    assert not list(PACKAGE.rglob("*cudart*"))


def test_it_names_no_folder_of_the_machine_that_built_it():
    libraries = [*PACKAGE.glob("*.so"), *PACKAGE.glob("lib/*.so.*")]
    dynamic = subprocess.check_output(["readelf", "-d", *libraries], text=True)
    assert [line.split()[-1] for line in dynamic.splitlines() if "PATH)" in line] == [
        "[$ORIGIN/lib]"
    ]
    assert "libnuma" not in dynamic and "libcudart" not in dynamic


@pytest.mark.parametrize("c_comes_first", [False, True])
def test_c_code_shares_the_default_pool(tmp_path, c_comes_first):
    [library] = PACKAGE.glob("lib/libpinpool.so.*")
    program = f"""
        import ctypes
        if {c_comes_first}:
            ctypes.CDLL({str(shutil.copy(library, tmp_path))!r})
        import pinpool
        c, pool, block = ctypes.CDLL({library.name!r}), ctypes.c_void_p(), ctypes.c_void_p()
        ours = pinpool.default_pool(max_pinned="4M")
        assert c.pinpool_default(None, ctypes.byref(pool)) == 0
        assert c.pinpool_alloc(pool, ctypes.c_size_t(3 << 20), ctypes.byref(block)) == 0
        assert (ours.stats().live_bytes, ours.stats().max_pinned_bytes) == (3 << 20, 4 << 20)
        assert c.pinpool_free(block) == c.pinpool_shutdown() == 0
        assert len(ours.alloc(5 << 20)) == 5 << 20
        mapped = {{line.split()[-1] for line in open("/proc/self/maps") if "libpinpool" in line}}
        assert len(mapped) == 1
    """
    run_python(program)


def test_importing_it_imports_no_framework():
    program = "import sys, pinpool; print({'numpy', 'torch', 'cupy'} & set(sys.modules))"
    assert run_python(program) == "set()\n"


RUNTIMES = """
def runtimes():
    return {line.split()[-1] for line in open("/proc/self/maps") if "libcudart" in line}
"""


def bare(*folders):
    """An environment with only those packages, and no hint where CUDA is."""
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, PACKAGE.parent])), "PATH": ""}


@pytest.mark.simulator("it copies the runtime")
@pytest.mark.parametrize("place", ["nvidia/cuda_runtime/lib", "nvidia/cu13/lib", "torch/lib"])
def test_it_takes_the_runtime_that_pytorch_would_and_only_when_it_needs_one(tmp_path, place):
    major = "13" if "cu13" in place else "12"
    for folder in ("torch/lib", "nvidia/cuda_runtime/lib", "nvidia/cu13/lib"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError")
    (tmp_path / "torch/version.py").write_text(f"cuda: Optional[str] = '{major}.8'")
    other = (
        "nvidia/cuda_runtime/lib/libcudart.so.12"
        if major == "13"
        else "nvidia/cu13/lib/libcudart.so.13"
    )
    shutil.copy(cudart._name, tmp_path / other)
    wanted = shutil.copy(cudart._name, tmp_path / place / f"libcudart.so.{major}")
    program = f"""
import pinpool
assert not runtimes()
pinpool.Pool().alloc(100)
assert runtimes() == {{{str(wanted)!r}}}, runtimes()
"""
    run_python(RUNTIMES + program, env=bare(tmp_path))


@pytest.mark.simulator("it copies the runtime")
@pytest.mark.parametrize("named", ["", cudart._name])
def test_it_takes_a_runtime_that_the_process_loads_after_the_import(tmp_path, named):
    copy = shutil.copy(cudart._name, tmp_path / "libcudart.so")
    program = f"""
import ctypes, pinpool
ctypes.CDLL({str(copy)!r})
pinpool.Pool().alloc(100)
assert runtimes() == {{{str(copy)!r}}}
"""
    run_python(RUNTIMES + program, env={**bare(), "PINPOOL_CUDART": named})


@pytest.mark.parametrize(
    ("cuda", "files"),
    [
        (None, ["nvidia/cuda_runtime/lib/libcudart.so.12", "toolkit/lib/libcudart.so.13"]),
        (None, ["lib/libcudart.so.13", "toolkit/lib/libcudart.so.12"]),
        (None, ["lib/libcudart.so.12", "nvidia/cu13/lib/libcudart.so.13"]),
        (
            "13.0",
            ["lib/libcudart.so.13", "lib/libtorch_cuda.so", "nvidia/cu13/lib/libcudart.so.13"],
        ),
    ],
)
def test_the_environments_own_runtime_comes_first(tmp_path, monkeypatch, cuda, files):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    monkeypatch.setattr(_runtime, "_folder_of", lambda package: None)
    monkeypatch.setattr(_runtime, "_frameworks_major", lambda torch: cuda and cuda[:2])
    monkeypatch.setattr(_runtime, "sys", SimpleNamespace(prefix=tmp_path, path=[tmp_path]))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.delenv("PINPOOL_CUDART", raising=False)
    assert _runtime.candidates()[0] == str(tmp_path / files[0])


@pytest.fixture
def no_runtime(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("cuda = '11.8'")
    return bare(tmp_path)


@pytest.mark.simulator("a GPU's host has a driver")
def test_with_no_cuda_at_all_pageable_memory_works(no_runtime):
    program = """
import pinpool, pytest
pinpool.Pool(source="auto").alloc(100).record(0)
with pytest.raises(pinpool.NoDeviceError, match="source=pageable"):
    pinpool.Pool().alloc(100)
assert not runtimes()
"""
    run_python(RUNTIMES + program, env=no_runtime)


@pytest.mark.simulator("it needs a driver that is no runtime")
@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("", "use a build for one of those. Otherwise pip install nvidia-cuda-runtime"),
        ("libm.so.6", "PINPOOL_CUDART names no libcudart"),
        ("/absent/libcudart.so.13", "PINPOOL_CUDART names no libcudart"),
    ],
)
def test_a_driver_with_no_runtime_is_an_error_with_a_remedy(no_runtime, tmp_path, named, message):
    subprocess.run(
        ["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libcuda.so.1"], check=True
    )
    program = f"""
        import pinpool, pytest
        with pytest.raises(pinpool.CudaError, match={message!r}):
            pinpool.Pool(source="auto")
    """
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "PINPOOL_CUDART": named}
    run_python(program, env={**no_runtime, **variables})


@pytest.mark.installed
def test_the_command_says_what_a_bug_report_needs():
    variables = {**os.environ, "LOCAL_WORLD_SIZE": "4", "PINPOOL_SIM_LACKS": "vmm"}
    said = subprocess.check_output([sys.executable, "-m", "pinpool"], text=True, env=variables)
    for part in (f"pinpool {pinpool.__version__}", "torch 2.", "libcudart", "over 4 ranks"):
        assert part in said
    assert ("SIMULATED" in said) == SIMULATED
    outcomes = dict(line[2:].split("  ", 1) for line in said.split("Features\n")[1].splitlines())
    refused = {name for name, outcome in outcomes.items() if outcome.strip() != "works"}
    assert refused == ({"source=vmm"} if SIMULATED else set()), said


def test_the_command_names_the_imported_version_and_nvidia_smis_failure(tmp_path):
    (tmp_path / "timm-0.1.dist-info").mkdir()
    (tmp_path / "timm-0.1.dist-info/METADATA").write_text("Name: timm\nVersion: 0.1\n")
    (tmp_path / "torch.py").write_text("raise OSError('a broken PyTorch')")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho version mismatch >&2; exit 18")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {**os.environ, **bare(tmp_path), "PATH": str(tmp_path)}
    variables["LD_LIBRARY_PATH"] = ""  # hides the simulator's driver
    said = subprocess.check_output([sys.executable, "-m", "pinpool"], text=True, env=variables)
    assert all(part in said for part in ("timm 0.1", "version mismatch", "a broken PyTorch")), said
