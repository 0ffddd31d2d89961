"""Compiles the shim for every release of PyTorch that install() supports.

Usage: prebuild_shims.py COMPILER HEADERS OUTPUT. The releases' headers are kept in HEADERS.
UV names the program uv, which finds their wheels.
"""

import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import fsspec

HERE = Path(__file__).parent.resolve()
SHIM = runpy.run_path(str(HERE / "pinpool/torch/_allocator/fingerprint.py"))
WANTED = re.compile(r"torch/include/(c10/|libshm|torch/headeronly/|ATen/(core/|detail/|[^/]*$))")
# What manylinux_2_28 promises.
NEWEST_SYMBOLS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def wheel_of(release: str) -> str | None:
    command = [os.environ["UV"], "pip", "compile", "-q", "--no-deps", "-"]
    command += ["--format=pylock.toml", "--python-version=3.12"]
    command += [f"--python-platform={os.uname().machine}-manylinux_2_28"]
    result = subprocess.run(command, input=f"torch=={release}", capture_output=True, text=True)
    if found := re.search(r'url = "([^"]*\.whl)"', result.stdout):
        return found[1]
    if release.endswith(".0") or "no version of" not in " ".join(result.stderr.split()):
        sys.exit(f"Cannot find PyTorch {release}:\n{result.stderr}")
    return None


def headers_of(release: str, cache: Path) -> Path | None:
    """Only those parts of the wheel are downloaded."""
    folder = cache / release
    if not (folder / "torch/include/libshm.h").exists():
        if not (url := wheel_of(release)):
            return None
        partial = cache / f"{release}.partial"
        with fsspec.open(url, block_size=4 << 20) as file, zipfile.ZipFile(file) as wheel:
            wheel.extractall(partial, [name for name in wheel.namelist() if WANTED.match(name)])
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    return folder / "torch/include"


def check_symbols(library: Path) -> None:
    needs = subprocess.check_output(["readelf", "--version-info", library], text=True)
    for name, version in re.findall(r"Name: ([A-Z]+)_([\d.]+)", needs):
        if tuple(map(int, version.split("."))) > NEWEST_SYMBOLS[name]:
            sys.exit(f"The shim needs {name}_{version}, which manylinux_2_28 lacks")


def compiled(compiler: str, include: Path, minor: int) -> bytes:
    """Empty libraries stand in for those that it links to."""
    with tempfile.TemporaryDirectory() as folder:
        files = {f"lib{name}.so": f"lib{name}.so" for name in SHIM["LIBRARIES"]}
        for file, soname in {**files, "libpinpool.so": "libpinpool.so.0"}.items():
            empty = [compiler, "-shared", "-xc", os.devnull, f"-Wl,-soname,{soname}"]
            subprocess.run([*empty, "-o", f"{folder}/{file}"], check=True)
        made = Path(folder, "shim.so")
        flags = SHIM["arguments"]([HERE.parent / "include", include], minor, has_cxx11_abi=True)
        flags += ["-s", f"-L{folder}", "-lpinpool", str(HERE / "newer_libstdcxx.cpp")]
        flags += [f"-ffile-prefix-map={root}/=" for root in (HERE, include)]
        subprocess.run([compiler, *flags, "-o", made], check=True)
        check_symbols(made)
        return made.read_bytes()


def main(compiler: str, cache: Path, output: Path) -> None:
    """They are compressed, because they link to libraries that the wheel rightly lacks."""
    output.mkdir(parents=True, exist_ok=True)
    for minor in range(SHIM["OLDEST"][1], SHIM["NEWEST"][1] + 1):
        for patch in itertools.count():
            if not (include := headers_of(f"2.{minor}.{patch}", cache)):
                break
            name = SHIM["fingerprint"](include, minor, has_cxx11_abi=True)
            if not (file := output / f"{name}.gz").exists():
                file.write_bytes(SHIM["packed"](name, compiled(compiler, include, minor)))
            print(f"PyTorch 2.{minor}.{patch}: {file.name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
