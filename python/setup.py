"""Builds libpinpool and the module on it. It needs a C compiler, but no Autotools."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

HERE = Path(__file__).parent.resolve()
# An sdist carries what it needs of the folder above.
CORE = HERE / "core" if (HERE / "core").is_dir() else HERE.parent
CLIENTS = ("cli", "interpose", "jemalloc")
TEXTS = ("LICENSE", "README.md")
SONAME = "libpinpool.so.0"
REPORTER = "libpinpool-report.so"
FLAGS = ["-std=c11", "-pthread", "-fvisibility=hidden", "-fno-plt"]
# For the module too: the compiler that Python itself was built with may be missing.
os.environ["CC"] = os.environ.get("CC") or "cc"

# For a machine with no toolkit. Any version's headers make the same library.
NVIDIAS_HEADERS = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*", "nvidia-nvtx==13.0.*"]


def toolkits_headers() -> str | None:
    command = ["/bin/sh", str(CORE / "scripts/find-cuda")]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return lines[0] if lines and int(lines[2]) // 1000 in (12, 13) else None


def cuda_headers() -> str:
    folders = (Path(folder, "nvidia/cu13/include") for folder in sys.path)
    ours = next((str(each) for each in folders if (each / "crt/host_defines.h").exists()), None)
    return (
        toolkits_headers()
        or ours
        or sys.exit(f"error: found no CUDA headers. Run: pip install {shlex.join(NVIDIAS_HEADERS)}")
    )


def c_compiler() -> list[str]:
    compiler = shlex.split(os.environ["CC"])
    if not shutil.which(compiler[0]):
        sys.exit(
            f"error: building pinpool needs a C compiler, and there is no {compiler[0]}. Install "
            "one (on Debian or Ubuntu: apt-get install gcc), or install pinpool's wheel"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("error: building pinpool needs Python's headers: apt-get install python3-dev")
    return compiler


def version() -> str:
    header = (CORE / "include/pinpool.h").read_text()
    return ".".join(re.findall(r"#define PINPOOL_VERSION_[A-Z]+ (\d+)", header))


def description() -> str:
    """The README, naming each file that it links to: a package index cannot follow such links."""
    text = re.sub(r"!\[.*?\]\(.*?\)\n", "", (CORE / "README.md").read_text(encoding="utf-8"))
    return re.sub(r"\[([^]]*)\]\(([^):#]*)[^):]*\)", r"\1 (`\2` in the source)", text)


def build_libraries(folder: Path, scratch: Path) -> None:
    """libpinpool, which finds the process's own runtime; "pinpool run", and what that loads."""
    src, beneath = CORE / "src", folder / "pinpool-run"
    compiler = [*c_compiler(), *FLAGS, "-O2", *shlex.split(os.environ.get("CFLAGS", "")), "-fPIC"]
    compiler += ["-D_GNU_SOURCE", "-DPINPOOL_NUMA_SYSCALLS", f"-I{CORE}/include", f"-I{src}"]
    compiler += ["-isystem", cuda_headers()]

    def build(output: Path, *arguments: str | Path) -> Path:
        subprocess.run([*compiler, "-o", output, *arguments], check=True)
        return output

    def link(output: Path, soname: str, scripts: list[Path], *arguments: str | Path) -> Path:
        versions = [word for each in scripts for word in ("-Xlinker", f"--version-script={each}")]
        shared = ["-shared", f"-Wl,-soname,{soname},-z,nodelete,--enable-new-dtags", *versions]
        return build(output, *shared, *arguments, "-ldl")

    core = sorted(file for file in src.glob("*/*.c") if file.parent.name not in CLIENTS)
    reporter = src / "interpose/report.c"
    # The interposer has its own copy of the library, which needs no runtime.
    hooks = sorted({*core, *src.glob("interpose/*.c")} - {reporter, src / "gpu/found_runtime.c"})

    def objects(files: list[Path], macro: str) -> list[Path]:
        def compile_one(file: Path) -> Path:
            output = scratch / f"{macro}-{file.parent.name}-{file.stem}.o"
            return build(output, f"-D{macro}", "-c", file)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            return [*threads.map(compile_one, files)]

    beneath.mkdir(parents=True, exist_ok=True)
    scripts = [src / "pinpool.map", HERE / "native/private.map"]
    library = link(folder / SONAME, SONAME, scripts, *objects(core, "PINPOOL_FIND_RUNTIME"))
    command = [HERE / "run_main.c", src / "cli/run.c", src / "cli/run_folder.c"]
    build(folder / "run", *command, library, "-Wl,-rpath,$ORIGIN", "-ldl")

    link(beneath / REPORTER, REPORTER, [], "-fno-sanitize=all", reporter)
    empty = link(scratch / "empty", "libpinpool-driver.so", [], "-w", "-x", "c", os.devnull)
    link(
        beneath / "libpinpool-interposer.so",
        "libcuda.so.1",
        [src / "interpose/interposer.map"],
        *objects(hooks, "PINPOOL_INTERPOSER"),
        "-Wl,-Bsymbolic,-rpath," + ":".join(f"$ORIGIN/driver-{number}" for number in range(4)),
        "-Wl,--no-as-needed",
        empty,
    )


class BuildWithLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Python 3.15 would add the platform to the name, and no older Python would find it."""
        return os.path.join(*fullname.split(".")) + ".abi3.so"

    def build_extension(self, ext: Extension) -> None:
        package = Path(self.get_ext_fullpath(ext.name)).parent
        library = package / "lib" / SONAME
        with tempfile.TemporaryDirectory() as scratch:
            build_libraries(library.parent, Path(scratch))
        shutil.rmtree(library.parent / "shims", ignore_errors=True)
        if shims := os.environ.get("PINPOOL_SHIMS"):
            shutil.copytree(shims, library.parent / "shims")
        # For the shim, which is compiled where PyTorch is.
        shutil.copytree(CORE / "include", package / "include", dirs_exist_ok=True)
        shutil.copy(CORE / "LICENSE", package)
        ext.extra_objects = [str(library)]
        # Python's own flags may hold a run path of the machine that builds the wheel.
        linker = [word for word in self.compiler.linker_so if "-rpath" not in word]
        self.compiler.set_executables(linker_so=linker)
        self.force = True
        super().build_extension(ext)


class SdistWithCore(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        for pattern in ("include/**/*.h*", "src/*/*.[ch]", "src/**/*.map", "*/find-cuda", *TEXTS):
            for file in CORE.glob(pattern):
                copy = Path(base_dir, "core", file.relative_to(CORE))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)


native = Extension(
    "pinpool._native",
    sources=sorted(f"native/{file.name}" for file in HERE.glob("native/*.c")),
    depends=["native/native.h", "native/private.map", "run_main.c"],
    include_dirs=[str(CORE / "include")],
    extra_compile_args=FLAGS,
    extra_link_args=["-Wl,--enable-new-dtags,-rpath,$ORIGIN/lib"],
    py_limited_api=True,
)

setup(
    version=version(),
    long_description=description(),
    long_description_content_type="text/markdown",
    setup_requires=[] if toolkits_headers() else NVIDIAS_HEADERS,
    ext_modules=[native],
    cmdclass={"build_ext": BuildWithLibrary, "sdist": SdistWithCore},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
