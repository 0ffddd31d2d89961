"""A forked child shares the channel, so the batches that it inherits stay until it has gone."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary


class _Child:
    """It holds a pipe's writing end until it exits or execs, and so do its own children."""

    def __init__(self, reading_end: int | None) -> None:
        self._reading_end = reading_end  # None: there was no pipe, so it counts for good

    def is_alive(self) -> bool:
        if self._reading_end is None:
            return True
        poll = select.poll()
        poll.register(self._reading_end, select.POLLHUP)
        return not poll.poll(0)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._reading_end is not None:
            close(self._reading_end)


class Loans:
    """One channel's blocks that the user has been given, with the children that inherited each."""

    def __init__(self, returned: set[int]) -> None:
        self._returned = returned
        self._heirs: dict[int, list[_Child]] = {}
        _all_loans[id(self)] = self

    def begin(self, addresses: list[int]) -> None:
        self._heirs.update((address, []) for address in addresses)

    def end(self, address: int) -> None:
        self._heirs.pop(address, None)

    def is_inherited(self, address: int) -> bool:
        return any(child.is_alive() for child in list(self._heirs.get(address, ())))

    def heirs_of_live_blocks(self) -> list[list[_Child]]:
        return [heirs for block, heirs in self._heirs.copy().items() if block not in self._returned]


_all_loans: WeakValueDictionary[int, Loans] = WeakValueDictionary()
_fork = threading.local()


def _before_fork() -> None:
    _fork.writing_end = None
    # Unlike iterating, valuerefs is safe while another thread opens a channel.
    everyones = filter(None, (reference() for reference in _all_loans.valuerefs()))
    lists = [heirs for loans in everyones for heirs in loans.heirs_of_live_blocks()]
    if not lists:
        return
    try:
        reading_end, _fork.writing_end = os.pipe()
    except OSError:
        reading_end = None
    newborn = _Child(reading_end)
    for heirs in lists:
        heirs.append(newborn)
        for child in [child for child in heirs.copy() if not child.is_alive()]:
            with suppress(ValueError):  # another thread is forking too
                heirs.remove(child)


def _after_fork() -> None:
    if _fork.writing_end is not None:
        os.close(_fork.writing_end)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_all_loans.clear
)
