"""A thread like the stock loader's pin thread, for the batches that PyTorch's own code must see.

So that code runs beside the training step, on one processor, and outside the loop's modes.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from pinpool.torch._compat.tensors import wrap_error

_PATIENCE_SECONDS = 5  # for a job at the end, as PyTorch gives a worker


class Job:
    def __init__(self, work: Callable[[], Any], gpu: int) -> None:
        self._work, self._gpu = [work], gpu
        self._outcome: list[tuple[Any, Any]] = []
        self._ended: SimpleQueue[None] = SimpleQueue()

    def run(self) -> None:
        """It lets go of the work first, since that may be all that holds a block."""
        if not self._work:  # it was submitted twice
            return
        try:
            torch.cuda.set_device(self._gpu)
            self._outcome.append((self._work.pop()(), None))
        except BaseException as error:
            wrapper = wrap_error(f"in pin memory thread for device {self._gpu}")
            if not isinstance(error, Exception):  # such as SystemExit
                wrapper.exc_type = RuntimeError
            self._outcome.append((None, wrapper))
        self._ended.put(None)

    def cancel(self) -> None:
        self._work.clear()

    def wait(self, seconds: float | None = None) -> bool:
        """Gives whether it has ended. It can be called again after an exception."""
        if not self._outcome:
            with suppress(Empty):
                self._ended.get(timeout=seconds)
        return bool(self._outcome)

    def result(self) -> Any:
        self.wait()
        result, error = self._outcome.pop()
        if error:
            error.reraise()
        return result


def _run_all(jobs: "SimpleQueue[Job | None]") -> None:
    torch.set_num_threads(1)  # for this thread
    for job in iter(jobs.get, None):
        job.run()
        del job


def _stop(jobs: "SimpleQueue[Job | None]", thread: threading.Thread) -> None:
    jobs.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_PATIENCE_SECONDS)  # an exit would abort the process while it is inside PyTorch


class PinThread:
    """It starts with the first job, and again after a stop."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._stop: weakref.finalize[..., PinThread] | None = None

    def submit(self, job: Job) -> Job:
        """It can be called again after an exception, and the job still runs once."""
        if not (self._stop and self._stop.alive):
            self._jobs = SimpleQueue()
            jobs = self._jobs
            thread = threading.Thread(target=_run_all, args=[jobs], name="pinpool-pin", daemon=True)
            thread.start()
            self._stop = weakref.finalize(self, _stop, jobs, thread)
        self._jobs.put(job)
        return job

    def stop(self) -> None:
        """Nobody will ask for the jobs that have not begun."""
        if self._stop and self._stop.alive:
            with suppress(Empty):
                while job := self._jobs.get_nowait():
                    job.cancel()
            self._stop()
