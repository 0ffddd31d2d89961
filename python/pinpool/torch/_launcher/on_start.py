"""What the launcher does in each Python, before its script. The package is not imported yet.

It patches the DataLoader when the script imports PyTorch, and no sooner, because scripts first set
variables that PyTorch reads at its import.
"""

import atexit
import importlib.util
import os
import sys

_PACKAGE = os.path.realpath(os.path.join(os.path.dirname(__file__), "../.."))
_REPORTER = os.environ.get("PINPOOL_RUN_REPORT")  # the launched process's id, with --report


def _patch_if_ours() -> None:
    """Another Python may have no pinpool, or another."""
    found = importlib.util.find_spec("pinpool")
    if found and found.origin and os.path.realpath(os.path.dirname(found.origin)) == _PACKAGE:
        from pinpool.torch._launcher.patch import Patch

        Patch(sees_creation=bool(_REPORTER))


def _await_torch() -> None:
    """Importing the package would load its library into every Python that the script starts."""
    spec = importlib.util.spec_from_file_location("hook", os.path.join(_PACKAGE, "_import_hook.py"))
    assert spec and spec.loader
    hook = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hook)
    sys.meta_path.insert(0, hook.AfterTorch(_patch_if_ours))


def _print_report() -> None:
    """In other processes with no loader, and with no PyTorch, "pinpool run" reports by itself."""
    report = sys.modules.get("pinpool.torch._launcher.report")
    if report and str(os.getpid()) == _REPORTER:
        report.print_text()


if __name__ == "pinpool_on_start":  # and not when a tool imports every module
    _await_torch()
    if _REPORTER:
        atexit.register(_print_report)
