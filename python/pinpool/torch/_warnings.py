"""Telling the program that it has taken a slower way."""

import inspect
import warnings

_given: set[str] = set()


class FallbackWarning(UserWarning):
    """pinpool could not take its fast path, and took PyTorch's slower way."""


def warn(message: str) -> None:
    """At the program's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("pinpool.", "torch")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)


def warn_once_in_process(what: str, why: str) -> None:
    if what not in _given:
        _given.add(what)
        warn(f"{what}: {why}")
