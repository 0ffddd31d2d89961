"""Finding the shim, compiling it, and trusting a cached one."""

import gzip
import os
import pwd
import re
import shutil

import pytest
import torch

import pinpool
from pinpool.torch._allocator import build, fingerprint
from runtime import run_python

pytestmark = pytest.mark.shim


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """Empty, and with no ready shim beside it."""
    folder = tmp_path / "a cache; $(of) 'mine'"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr(build, "_PREBUILT", tmp_path)
    return folder / "pinpool/shims"


@pytest.mark.parametrize("version", ["2.7.1+cu128", "2.17.0a0+git1", "3.0.0"])
def test_another_pytorch_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(pinpool.UnsupportedError, match=r"supports PyTorch 2\.8 to 2\.16"):
        pinpool.torch.install()


@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-c++", r"found no C\+\+"), ("false", "could not compile"), ('"g++', "not a command")],
)
def test_a_missing_or_failing_compiler_is_a_clear_error(monkeypatch, cache, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(pinpool.UnsupportedError, match=message):
        build.load()
    assert not list(cache.glob("*.gz"))


def test_a_user_with_no_home_gets_as_far_as_the_compiler(monkeypatch):
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(pinpool.UnsupportedError, match="could not compile"):
        build.load()


@pytest.mark.parametrize(
    ("version", "minors"),
    [
        ("2.14.0+cu130", ["14"]),
        ("2.14.0a0+1a.nv26", ["14", "13"]),
        ("2.14.0.dev2026", ["14", "13"]),
    ],
)
def test_a_nightly_may_have_the_last_releases_interface(monkeypatch, tmp_path, version, minors):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv("CXX", f"""sh -c 'echo "$@" >>{tmp_path}/tried' sh""")
    with pytest.raises(pinpool.UnsupportedError, match="could not compile"):
        build.load()
    assert re.findall(r"MINOR=(\d+)", (tmp_path / "tried").read_text()) == minors


def test_a_pytorch_without_its_headers_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "_TORCH", tmp_path)
    with pytest.raises(pinpool.UnsupportedError, match="needs PyTorch's headers"):
        build.load()


@pytest.mark.long
def test_it_says_that_it_compiles_and_does_so_once_and_a_ready_one_needs_no_folder(tmp_path, cache):
    program = f"""
        import pathlib, pinpool, runtime, torch
        pinpool.torch._allocator.build._PREBUILT = pathlib.Path({str(tmp_path)!r})
        pinpool.torch.install()
        pinpool.torch.install()
        assert not torch.cuda.is_initialized()
        assert "/dev/nvidia" not in open("/proc/self/maps").read()
        assert pinpool.default_pool(max_pinned="2M").stats().pinned_bytes == 0
    """
    assert run_python(program) == f"pinpool: compiling a shim for PyTorch {torch.__version__}\n"
    no_compiler = {**os.environ, "CXX": "no-such-c++"}
    assert run_python(program, env=no_compiler) == ""
    shutil.copy(*cache.glob("*.gz"), tmp_path)
    assert run_python(program, env={**no_compiler, "XDG_CACHE_HOME": os.devnull}) == ""


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    os.chown(path, 12345, -1)


FAULTS = {
    "cut short": rewritten(lambda data: data[: len(data) // 2]),
    "empty": rewritten(lambda data: b""),
    "a flipped bit": rewritten(lambda data: data[:20] + bytes([data[20] ^ 4]) + data[21:]),
    "zeroed": rewritten(lambda data: data[:20] + bytes(len(data) - 20)),
    "another build's": rewritten(lambda data: gzip.compress(b"x" + gzip.decompress(data)[1:])),
    "open to the group": lambda path: path.chmod(0o664),
    "open to all": lambda path: path.chmod(0o646),
    "another user's": give_away,
    "in an open folder": lambda path: path.parent.chmod(0o777),
    "in another user's folder": lambda path: give_away(path.parent),
}


@pytest.mark.parametrize("spoil", FAULTS.values(), ids=FAULTS)
def test_a_cached_shim_that_is_damaged_or_open_to_others_is_made_again(monkeypatch, cache, spoil):
    monkeypatch.setattr(build, "_compile", iter([b"first" * 99, b"second"]).__next__)
    monkeypatch.setattr(build, "_load_code", bytes)
    assert build.load() == build.load() == b"first" * 99
    spoil(*cache.glob("*.gz"))
    assert build.load() == b"second"


def test_a_prebuilt_shim_is_for_the_headers_that_it_was_made_with(tmp_path):
    def name(has_cxx11_abi=True):
        return fingerprint.fingerprint(tmp_path, 11, has_cxx11_abi=has_cxx11_abi)

    header = tmp_path / "ATen/core/CachingHostAllocator.h"
    header.parent.mkdir(parents=True)
    header.write_text("struct HostAllocator {};")
    first = name()
    assert name() == first != name(has_cxx11_abi=False)
    header.write_text("struct HostAllocator { int more; };")
    assert name() != first
