"""The workers' way to the trainer, in place of the stock iterator's result queue and done event.

Those have locks, and messages that can be half written, so a kill can block the other processes.
This is one socket that keeps message boundaries, and whose closing is the event.
"""

import io
import os
import pickle
import queue
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from pinpool.torch._compat.tensors import reduce_if_workers_error, wrap_error
from pinpool.torch._loader.ipc.format import Ticket, ticket_in
from pinpool.torch._memory.layout import is_plain

# A packet is this header, and a part of a message's pickle. A bare ticket needs no pickle.
_HEADER = struct.Struct("=?iqqQQ?")  # is it the last; the sender's pid; its number; task, ticket
_NO_TICKET = (-1, 0, 0, False)
_PART_BYTES = 16 << 10
_GRACE_SECONDS = 5  # for a worker to finish its batch and clean up, as PyTorch gives


class Unfinished(NamedTuple):
    """Stands for a batch until the worker sends it. Only then have its samples been dropped."""

    finish: Callable[[], Ticket]


def _finished(thing: Any) -> Any:
    if type(thing) is not Unfinished:
        return tuple(map(_finished, thing)) if type(thing) is tuple else thing
    try:
        return thing.finish()
    except Exception:
        return wrap_error("while a DataLoader worker sent its batch")


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if is_plain(thing) and thing.untyped_storage().nbytes() > thing.nbytes:
            return thing.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # without the rest
        return reduce_if_workers_error(thing)


def _packets(message: Any) -> Iterator[bytes]:
    ticket, whole = ticket_in(message), io.BytesIO()
    if not ticket or message[1] is not ticket:
        _Pickler(whole).dump(message)
    label = (message[0], *ticket.token, ticket.has_handles) if ticket else _NO_TICKET
    view = whole.getbuffer()
    for number, start in enumerate(range(0, len(view) or 1, _PART_BYTES)):
        end = start + _PART_BYTES
        yield _HEADER.pack(end >= len(view), os.getpid(), number, *label) + view[start:end]


def _is_running(pid: int) -> bool:
    with suppress(OSError):
        return not Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return False


class Results:
    def __init__(self) -> None:
        reading, writing = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._reading: socket.socket | None = reading
        self._writing = writing
        self._trainer = os.getpid()
        self._arrived: deque[bytes] = deque()
        self._parts: dict[int, dict[int, bytes]] = {}  # by sender, and by number
        self._last: Any = None
        self.repeats_last = False  # once, in the next get
        _open.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"_reading": None, "_writing": self._writing, "_trainer": self._trainer}

    # A worker's calls.

    def put(self, message: Any) -> None:
        self._writing.setblocking(True)  # whatever default timeout the program has set
        with suppress(ConnectionError):  # nobody wants it any more
            for packet in _packets(_finished(message)):
                self._writing.send(packet, socket.MSG_NOSIGNAL)

    def fileno(self) -> int:
        return self._writing.fileno()

    def is_set(self) -> bool:
        return self.fileno() < 0 or self.hangs_up_within(0)

    def hangs_up_within(self, milliseconds: float | None) -> bool:
        poll = select.poll()
        poll.register(self._writing, select.POLLRDHUP)
        return bool(poll.poll(milliseconds))

    def leave_with_the_trainer(self) -> None:
        def watch() -> None:
            self.hangs_up_within(None)
            time.sleep(_GRACE_SECONDS)
            while _is_running(self._trainer):  # which then ends its workers itself
                time.sleep(0.1)
            os._exit(0)

        threading.Thread(target=watch, name="pinpool-watch", daemon=True).start()

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        """The watching thread needs the socket until the worker exits."""

    # The trainer's calls.

    def _take_in(self, seconds: float) -> bool:
        """No signal handler can run between the read and the append, and lose a message."""
        assert self._reading
        poll = select.poll()
        poll.register(self._reading, select.POLLIN)
        if not poll.poll(max(seconds, 0) * 1000):
            return False
        self._arrived.extend(map(self._reading.recv, [_HEADER.size + _PART_BYTES]))
        return True

    def get(self, timeout: float) -> Any:
        """A message is noted before its packet goes, so an exception can only repeat it."""
        if self.repeats_last and self._last and type(self._last[0]) is int:  # a task's
            self.repeats_last = False
            return self._last
        self.repeats_last = False
        deadline = time.monotonic() + timeout
        while self._arrived or self._take_in(deadline - time.monotonic()):
            packet = self._arrived[0]
            is_last, sender, number, task, one, two, has_handles = _HEADER.unpack_from(packet)
            parts = self._parts.setdefault(sender, {})
            parts[number] = packet[_HEADER.size :]
            if not is_last:
                self._arrived.popleft()
                continue
            whole = b"".join([parts[each] for each in range(number + 1)])
            self._last = pickle.loads(whole) if whole else (task, Ticket((one, two), has_handles))
            self._arrived.popleft()
            return self._last
        raise queue.Empty

    def peek(self) -> dict[int, Ticket]:
        """The tickets that have come, by their tasks. They stay for get."""
        while self._take_in(0):
            pass
        headers = map(_HEADER.unpack_from, self._arrived)
        return {task: Ticket((one, two), has) for *_, task, one, two, has in headers if task >= 0}

    def qsize(self) -> int:
        """The batches that are ready. Programs ask, to see whether they have enough workers."""
        return len(self.peek()) if self._reading else 0

    def empty(self) -> bool:
        return not self.qsize()

    def set(self) -> None:
        if self._reading:
            self._reading.shutdown(socket.SHUT_RDWR)
        self.stop_reading()
        self._writing.close()

    def stop_reading(self) -> None:
        reading, self._reading = self._reading, None
        if reading:
            reading.close()


_open: WeakSet[Results] = WeakSet()


def _enter_child() -> None:
    """A child's copy of the reading end would hide the trainer's death."""
    for results in list(_open):
        results.stop_reading()


os.register_at_fork(after_in_child=_enter_child)
