"""Becoming "pinpool run", which is a program in the package."""

import os
import signal
from pathlib import Path
from typing import NoReturn

from pinpool._runtime import LIBRARY_FOLDER


def become_run(arguments: list[str]) -> NoReturn:
    """First it undoes what Python did at its start, which the command would inherit."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        os.environ.pop("LC_CTYPE", None)
    os.execv(LIBRARY_FOLDER / "run", ["run", *arguments])
