"""The launcher. It becomes a plain Python that runs the script, so nothing is imitated."""

import os
import sys
from pathlib import Path
from typing import NoReturn

_USAGE = """\
Usage: python -m pinpool.torch [--report] SCRIPT [ARGUMENT]...
       python -m pinpool.torch [--report] -m MODULE [ARGUMENT]...
Runs a program as Python does, with its DataLoaders on pinpool's fast path.
  --report  at the end, say what each loader did, and what was pinned"""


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
    arguments, environment = sys.argv[1:], dict(os.environ)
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
        elif option == "--report":
            environment["PINPOOL_TORCH_REPORT"] = str(os.getpid())
        else:
            _refuse(f"there is no option {option}; Python's own go before -m")
    if not arguments:
        _refuse("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        _refuse("it cannot work under Python's -E, -I or -S; call patch_dataloader() instead")
    startup = str(Path(__file__).absolute().parent / "_launcher/startup")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    named = 2 if arguments[0] in ("-m", "-c") else 1
    command = [sys.executable, *_pythons_options(), *arguments[:named], *ranks, *arguments[named:]]
    os.execve(sys.executable, command, environment)


_main()
