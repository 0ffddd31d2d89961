"""The launcher. It becomes a plain Python that runs the script, so nothing is imitated."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from pinpool._run import become_run

_USAGE = """\
Usage: python -m pinpool.torch [--report] [--no-copies] SCRIPT [ARGUMENT]...
       python -m pinpool.torch [--report] [--no-copies] -m MODULE [ARGUMENT]...
Runs a program as Python does, with its large copies and its DataLoaders on pinpool's fast path.
  --report     at the end, say where the time in CUDA went, and what each loader did
  --no-copies  leave .to() and .cpu() of ordinary memory to CUDA"""


def _refuse(why: str) -> NoReturn:
    print(f"pinpool.torch: {why}\n{_USAGE}", file=sys.stderr)
    sys.exit(2)


def _pythons_options() -> list[str]:
    """Those before our own -m, which may share a word with them, or with our name."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not words or not words[-1].endswith(__package__):
        return []
    last = words.pop().removesuffix(__package__) or words.pop()
    return words if last == "-m" else [*words, last.removesuffix("m")]


def _main() -> NoReturn:
    arguments, options = sys.argv[1:], []
    # torch.distributed.launch puts the script's --local-rank first.
    ranks = []
    while arguments and arguments[0].startswith("-") and arguments[0][:2] not in ("-", "-m", "-c"):
        option = arguments.pop(0)
        if option in ("-h", "--help"):
            print(_USAGE)
            sys.exit()
        if option == "--":
            break
        if option.startswith(("--local-rank=", "--local_rank=")):
            ranks.append(option)
        elif option in ("--report", "--no-copies"):
            options.append(option)
        else:
            _refuse(f"there is no option {option}; Python's own go before -m")
    if not arguments:
        _refuse("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        _refuse("it cannot work under Python's -E, -I or -S; call patch_dataloader() instead")
    startup = str(Path(__file__).absolute().parent / "_launcher/startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    named = 2 if arguments[0] in ("-m", "-c") else 1
    command = [sys.executable, *_pythons_options(), *arguments[:named], *ranks, *arguments[named:]]
    become_run([*options, "--", *command])


_main()
