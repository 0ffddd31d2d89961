"""The trainer's way to one worker, in place of the stock iterator's index queue.

That one's put can be interrupted with its lock held, and its get does not notice the trainer's end.
"""

import queue
import select
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any

from pinpool.torch._loader.ipc.results import Results


def _send_all(messages: "queue.SimpleQueue[Any]", writing: "Connection[Any, Any]") -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # which a program may let kill it
    with suppress(ConnectionError), writing:
        while (message := messages.get()) is not None:
            writing.send_bytes(message)


class Tasks:
    def __init__(self, results: Results) -> None:
        self._reading, self._writing = Pipe()
        self._results = results
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __getstate__(self) -> dict[str, Any]:
        return {"_reading": self._reading, "_results": self._results}

    def get(self, timeout: float) -> Any:
        """A worker's call. None makes it leave."""
        poll = select.poll()
        poll.register(self._reading, select.POLLIN)
        poll.register(self._results, select.POLLRDHUP)
        if not poll.poll(timeout * 1000):
            raise queue.Empty
        try:
            return None if self._results.is_set() else self._reading.recv()
        except (EOFError, OSError):
            if not self._results.hangs_up_within(timeout * 1000):
                raise
            return None

    def start(self) -> None:
        """Call it once the worker runs. A thread sends, since a list of indices can be long."""
        self._reading.close()
        arguments = self._messages, self._writing
        threading.Thread(
            target=_send_all, args=arguments, name="pinpool-tasks", daemon=True
        ).start()

    def put(self, message: Any) -> None:
        self._messages.put(ForkingPickler.dumps(message))

    def cancel_join_thread(self) -> None:
        """Nothing waits for the thread."""

    def close(self) -> None:
        self._messages.put(None)
