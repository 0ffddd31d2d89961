"""One exception for each of the library's statuses. Each is also the built-in one that fits."""

import builtins


class Error(Exception):
    """Every failure that the library reports."""


class InvalidError(Error, ValueError):
    """A bad argument or option."""


class UnknownPointerError(Error, ValueError):
    """Memory that is not a live block of any pool."""


class BudgetError(Error, MemoryError):
    """No room under max_pinned, and waiting would not help."""


class TimeoutError(Error, builtins.TimeoutError):
    """The timeout has passed."""


class CancelledError(Error, RuntimeError):
    """Pool.cancel_waits ended the wait."""


class NoMemoryError(Error, MemoryError):
    """The host or the driver refused memory."""


class NoDeviceError(Error, RuntimeError):
    """There is no driver, or no such GPU."""


class CudaError(Error, RuntimeError):
    """A CUDA call failed."""


class BusyError(Error, RuntimeError):
    """Something is still in use, or exists already with other settings."""


class ForkedError(Error, RuntimeError):
    """The pool belongs to the parent process."""


class UnsupportedError(Error, RuntimeError):
    """This host, this PyTorch, or a stream under capture cannot do that."""


class IOError(Error, OSError):
    """A file could not be read, or another process is gone."""


# The first stands for a status of a newer library.
BY_STATUS = (
    Error,
    InvalidError,
    UnknownPointerError,
    BudgetError,
    TimeoutError,
    CancelledError,
    NoMemoryError,
    NoDeviceError,
    CudaError,
    BusyError,
    ForkedError,
    UnsupportedError,
    IOError,
)

for _error in BY_STATUS:
    _error.__module__ = "pinpool"
