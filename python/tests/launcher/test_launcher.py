"""python -m pinpool.torch beside plain Python."""

import ast
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from pinpool.torch._launcher import report
from pinpool.torch._loader.stats import Counters
from runtime import LOOPBACK, PACKAGE, TORCHRUN

LAUNCHER = ["-m", "pinpool.torch"]
INTROSPECTION = """
    import atexit, sys
    print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through, input())
    print(__name__, __file__, __spec__ and __spec__.name, type(__loader__), sorted(globals()))
    atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""


@pytest.fixture
def run(tmp_path):
    def run_with(script, *arguments, **variables):
        for name in ("my script.py", "package/__main__.py"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(script))
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, **variables},
            input="typed",
            capture_output=True,
            text=True,
            timeout=280,
        )
        return result.returncode, result.stdout, result.stderr

    return run_with


@pytest.mark.parametrize(
    "program", [["my script.py"], ["-m", "package"], ["-mpackage"], ["package"]]
)
def test_a_program_sees_what_it_does_under_python(run, program):
    program = [*program, "--report", "-m", "", "a b", "--help"]
    plain = run(INTROSPECTION, "-u", "-Wonce", *program)
    assert plain[0] == 0 and run(INTROSPECTION, "-u", "-Wonce", *LAUNCHER, *program) == plain


@pytest.mark.parametrize("launcher", [["-uOm", "pinpool.torch"], ["-u", "-Ompinpool.torch"]])
def test_pythons_options_may_share_a_word(run, launcher):
    assert run(INTROSPECTION, *launcher, "package") == run(INTROSPECTION, "-uO", "package")


@pytest.mark.parametrize(
    "script",
    ["exit(7)", "exit('why')", "(lambda: 1 / 0)()", "raise KeyboardInterrupt", "a b", "import no"],
)
def test_an_ending_is_as_under_python(run, script):
    plain = run(script, "my script.py")
    assert plain[0] != 0 and run(script, *LAUNCHER, "my script.py") == plain


def test_a_missing_program_is_as_under_python(run):
    for program in (["absent.py"], ["-m", "absent"]):
        assert run("", *LAUNCHER, *program) == run("", *program)


def test_the_sites_own_customizing_still_runs(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 5")
    path = f"{tmp_path}/site:{os.environ['PYTHONPATH']}"
    script = "import sys; print(sys.modules['sitecustomize'].mark)"
    assert run(script, *LAUNCHER, "package", PYTHONPATH=path) == (0, "5\n", "")


def test_an_error_in_the_sites_own_customizing_is_reported(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import absent")
    path = f"{tmp_path}/site:{os.environ['PYTHONPATH']}"
    plain = run("", "package", PYTHONPATH=path)
    assert (
        "absent" in plain[2] and run("", *LAUNCHER, "package", PYTHONPATH=path)[2] == 2 * plain[2]
    )


def test_the_start_up_file_has_no_newer_syntax():
    source = (PACKAGE / "torch/_launcher/startup/sitecustomize.py").read_text()
    tree = ast.parse(source, feature_version=(3, 4))
    assert not any(isinstance(node, ast.JoinedStr | ast.FunctionDef) for node in ast.walk(tree))


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.9"])
def test_an_older_python_that_the_script_starts_is_as_it_was(run, tmp_path, version):
    pyenvs = Path.home().glob(f".pyenv/versions/{version}.*/bin/python")
    if not (python := next(pyenvs, None) or shutil.which(f"python{version}", path=os.defpath)):
        pytest.skip(f"needs Python {version}")
    (tmp_path / "site").mkdir()
    script = f"import subprocess; subprocess.run([{str(python)!r}, '-Bc', 'print(2)'])"
    path = f"{tmp_path}/site:{os.environ['PYTHONPATH']}"
    assert run(script, *LAUNCHER, "package", PYTHONPATH=path) == (0, "2\n", "")
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.write(1, b'1')")
    assert run(script, *LAUNCHER, "package", PYTHONPATH=path) == (0, "1112\n", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "name a script"), (["--report"], "name a script"), (["--reprot", "x"], "--reprot")],
)
def test_a_wrong_command_names_the_cause(run, arguments, cause):
    status, _, said = run("", *LAUNCHER, *arguments)
    assert status == 2 and cause in said and "Usage" in said


def test_the_report_comes_after_a_failure_too(run):
    status, _, said = run("1 / 0", *LAUNCHER, "--report", "package")
    assert status == 1 and said.index("ZeroDivisionError") < said.index("copied nothing")


@pytest.mark.installed
def test_the_report_counts_what_was_pinned_before_pytorch_began_with_cuda(run):
    script = "import torch; torch.empty(100 << 20, dtype=torch.uint8, pin_memory=True)"
    said = run(script, *LAUNCHER, "--report", "package")[2]
    assert "pinned 100.0 MiB at the peak" in said and "The source is" in said


@pytest.mark.parametrize(
    ("for_data", "for_gpu", "verdict"),
    [
        (8000, 100, "80% of the time went to waiting for data: loading is the limit"),
        (100, 9000, "90% of the time went to waiting for the GPU"),
        (2000, 2000, None),
    ],
)
def test_the_report_names_what_the_loaders_mostly_waited_for(
    monkeypatch, for_data, for_gpu, verdict
):
    counters = Counters()
    counters.worker_wait_seconds, counters.gpu_wait_seconds = for_data / 2, for_gpu / 2
    monkeypatch.setattr(report, "_loaders", [("one", counters), ("another", counters)])
    monkeypatch.setattr(report, "_first_made", time.monotonic() - 10000)
    verdicts = [line for line in report.text().splitlines() if "the limit" in line]
    assert [verdict in line for line in verdicts] == ([True] if verdict else [])


TRAINING = """
    import os, sys
    assert "torch" not in sys.modules or __name__ != "__main__"
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    from torch.utils.data import DataLoader

    class Rows:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.full((1 << 17,), float(index))

    class Own(DataLoader):
        def __iter__(self):
            return iter([])

    def train(rank, methods):
        for method in methods:
            loader = DataLoader(Rows(), 2, num_workers=1, pin_memory=True, multiprocessing_context=method)
            assert [batch[0, 0].item() for batch in loader] == [0, 2, 4, 6]

    if __name__ == "__main__":
        assert torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
        assert len([*DataLoader(Rows()), *Own(Rows())]) == 8
        if sys.argv[1] == "ranks":
            torch.multiprocessing.start_processes(train, (["fork"],), start_method=sys.argv[2])
        else:
            train(0, sys.argv[1:])
"""  # noqa: E501
FAST = "DataLoader of Rows, 1 worker: 4 batches (4.0 MiB) on the fast path"


@pytest.mark.installed
def test_an_unchanged_script_takes_the_fast_path_however_workers_start(run):
    status, _, said = run(TRAINING, *LAUNCHER, "--report", "my script.py", "spawn", "forkserver")
    assert (status, said.count(FAST), said.count("pinpool's report")) == (0, 2, 1), said
    assert "DataLoader of Rows, 0 workers: left alone: no workers, and nothing to pin" in said
    assert "Own of Rows, 0 workers: left alone: it has an iterator of its own" in said
    assert "MiB at the peak" in said and said.count("left alone") == 2
    assert "nothing is pinned yet" not in said


@pytest.mark.installed
@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.long
def test_ranks_that_the_script_starts_take_it_too(run, method):
    status, _, said = run(TRAINING, *LAUNCHER, "--report", "my script.py", "ranks", method)
    assert (status, said.count(FAST)) == (0, 1), said


@pytest.mark.installed
@pytest.mark.long
def test_each_of_torchruns_ranks_reports(run):
    command = [*TORCHRUN, *LAUNCHER, "--report", "my script.py", "fork"]
    status, _, said = run(TRAINING, *command, **LOOPBACK)
    assert (status, said.count(FAST)) == (0, 2) and "report of rank 1" in said, said


COPYING = """
    import torch
    made = torch.arange(2 << 20, dtype=torch.int32)
    on_gpu = made.to("cuda")
    assert torch.equal(on_gpu.cpu(), made) and on_gpu[7].item() == 7
"""
STAGED = ("Staged to the GPU: 1 call, 8.0 MiB", "Staged to the host: 1 call, 8.0 MiB")


@pytest.mark.installed
@pytest.mark.parametrize(
    "command", [[*LAUNCHER, "--report"], ["-m", "pinpool", "run", "--report", sys.executable]]
)
def test_plain_copies_are_staged_and_reported_once(run, command):
    status, _, said = run(COPYING, *command, "my script.py")
    assert (status, *map(said.count, ("pinpool's report", *STAGED))) == (0, 1, 1, 1), said
    assert "Waited for the GPU" in said


def test_no_copies_leaves_the_driver_alone(run):
    script = "import os; print('$PLATFORM' in os.environ['LD_LIBRARY_PATH'])"
    assert run(script, *LAUNCHER, "my script.py")[:2] == (0, "True\n")
    assert run(script, *LAUNCHER, "--no-copies", "my script.py")[:2] == (0, "False\n")


def test_a_bad_option_stops_the_script_with_its_cause(run):
    status, printed, said = run("print(1)", *LAUNCHER, "my script.py", PINPOOL_CONF="max_pined=1G")
    assert (status, printed) == (125, "") and '"max_pined" is not a key' in said


def test_pinpool_run_hands_on_nothing_of_its_pythons(run):
    command = ["sh", "-c", "grep SigIgn /proc/self/status; echo ${LC_CTYPE-unset}; exit 3"]
    plain = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.defpath})
    assert run("", "-m", "pinpool", "run", *command, LANG="C") == (3, plain.stdout, "")
