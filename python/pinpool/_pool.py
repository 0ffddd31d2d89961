"""Pools and their buffers."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import cache, partial
from numbers import Integral, Real
from typing import IO, TYPE_CHECKING, Any, NoReturn, SupportsIndex

from pinpool import _files, _interop, _native, _pytorch
from pinpool._errors import ForkedError, InvalidError, UnknownPointerError
from pinpool._registration import Registration
from pinpool._stats import Stats, unpack_stats

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

# Text, a number, a switch, a path, a timedelta, or a device of PyTorch's or CuPy's.
Option = object

_WAIT_FOREVER = -1
WAIT_DEFAULT = -2


def _milliseconds(timeout: float | None) -> int:
    if timeout is None:
        return WAIT_DEFAULT
    if not timeout >= 0:
        raise InvalidError(f"timeout is {timeout!r}; it accepts None, or 0 or more seconds")
    return _WAIT_FOREVER if timeout > 1e12 else math.ceil(timeout * 1000)


def _value_text(value: Option) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Real) and not isinstance(value, Integral):
        return repr(float(value))  # NumPy would print a float32 rounded
    cupy = sys.modules.get("cupy")
    return str(value.id if cupy and isinstance(value, cupy.cuda.Device) else value)


def option_text(options: str | None, more: Mapping[str, Option]) -> str | None:
    items = [] if options is None else [options]
    for key, value in more.items():
        if value is None:
            continue
        text = _value_text(value)
        if set(key + text) & set(",;\n\r"):
            raise InvalidError(f"{key}={value!r} is more than one option")
        items.append(f"{key}={text}")
    return ",".join(items) if items else None


def record(memory: object, stream: object) -> None:
    """Says that the work enqueued on a stream so far uses some memory of a pool.

    memory is a Buffer, an array, a tensor, any view of one, or an address. stream is PyTorch's,
    CuPy's, an object with __cuda_stream__, or a handle. PyTorch's own copies need no record.
    Raises UnknownPointerError for memory of no pool.

    >>> on_gpu.set(array, stream); pinpool.record(array, stream)
    """
    with _interop.entered(stream) as handle:
        try:
            _native.record(_interop.address_in(memory), handle)
        except UnknownPointerError:
            if not _pytorch.stands_in_for_a_block(memory):
                raise
            _pytorch.keep_while_used(memory, handle, pool_for(pinned=False))


def wait(memory: object, timeout: float | None = None) -> None:
    """Waits for the recorded uses of memory, which is as for record, and for PyTorch's copies.

    Raises TimeoutError after timeout seconds, BusyError while a graph holds the memory, and
    ForkedError in a child that was forked during a use.

    >>> pinpool.wait(array); array[:] = 0
    """
    try:
        _native.wait_for_uses(_interop.address_in(memory), _milliseconds(timeout))
    except UnknownPointerError:
        if not _pytorch.stands_in_for_a_block(memory):
            raise
        _pytorch.wait_for_recorded(_milliseconds(timeout))
    if _milliseconds(timeout) < 0:  # a wait for the whole GPU cannot keep to a limit
        _pytorch.wait_for_unheard_copies()


class Buffer(_pytorch.ProgramsBlock):
    """A block of a pool, with the buffer protocol. It is freed when it and its views are gone."""

    __slots__ = ()

    def record(self, stream: object) -> None:
        """The same as pinpool.record(self, stream)."""
        record(self.address, stream)

    def wait(self, timeout: float | None = None) -> None:
        """The same as pinpool.wait(self, timeout)."""
        wait(self.address, timeout)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be copied or pickled; bytes(buffer) can")

    def __repr__(self) -> str:
        return f"<pinpool.Buffer of {len(self)} bytes at {self.address:#x}>"


class Pool(_native.Handle):
    """A pool with its own budget. It takes options as a string, as keywords, or both.

    Raises InvalidError for a bad option, and UnsupportedError for a source that the driver lacks.

    >>> pool = pinpool.Pool("max_pinned=4G", debug=True)
    """

    def __init__(self, options: str | None = None, /, **more: Option) -> None:
        _native.open_pool(self, option_text(options, more), False)

    def alloc(self, size: int, *, alignment: int = 0, timeout: float | None = None) -> Buffer:
        """Returns a Buffer of size bytes, on a multiple of alignment, that is safe to write.

        At the budget it waits for pending blocks, or raises BudgetError. With a timeout, in seconds
        or math.inf, it also waits for other threads' frees, and then raises TimeoutError.

        >>> buffer = pool.alloc(1 << 20)
        """
        attempt = partial(_native.alloc, self, Buffer, size, alignment)
        buffer = _pytorch.allocate(attempt, _milliseconds(timeout))
        if is_pinning(self):
            _pytorch.listen()
        return buffer

    def empty(
        self,
        shape: SupportsIndex | Iterable[SupportsIndex],
        dtype: DTypeLike = float,
        *,
        timeout: float | None = None,
    ) -> NDArray[Any]:
        """Returns an array as numpy.empty(shape, dtype) does. It waits and raises as alloc does.

        >>> batch = pool.empty((256, 1024), "float32")
        """
        import numpy

        kind = numpy.dtype(dtype)
        if kind.hasobject or not kind.itemsize:
            raise InvalidError(f"{kind} is not a type of plain bytes with a size")
        try:
            lengths = [operator.index(shape)]  # type: ignore[arg-type]
        except TypeError:
            lengths = [operator.index(length) for length in shape]  # type: ignore[union-attr]
        if any(length < 0 for length in lengths):
            raise InvalidError(f"the shape {shape} has a negative length")
        buffer = self.alloc(math.prod(lengths) * kind.itemsize, timeout=timeout)
        return numpy.ndarray(lengths, kind, memoryview(buffer))

    def upload(self, device: object, host: object, stream: object = None) -> None:
        """Copies host's bytes to device, after stream's earlier work. Then host may be changed.

        The default stream is the current one of device's library, or else that of device's GPU.
        Raises InvalidError unless both are contiguous and of one size.

        >>> pool.upload(torch.empty(8, dtype=torch.uint8, device="cuda"), b"12345678")
        """
        source = _interop.host_span(host, writable=False)
        target = _interop.device_span(device, writable=True)
        size = _common_size(source, target)
        with _interop.entered_for(device, target, stream) as handle:
            _native.upload(self, target.address, source.address, size, handle)

    def download(self, host: object, device: object, stream: object = None) -> None:
        """Copies device's bytes to host, and returns when they are there. The rest is as upload.

        >>> pool.download(array, on_gpu)
        """
        target = _interop.host_span(host, writable=True)
        source = _interop.device_span(device, writable=False)
        size = _common_size(target, source)
        with _interop.entered_for(device, source, stream) as handle:
            _native.download(self, target.address, source.address, size, handle)

    def upload_file(
        self,
        device: object,
        file: str | os.PathLike[str] | int | IO[bytes],
        stream: object = None,
        *,
        offset: int = 0,
        size: int | None = None,
        direct: bool = False,
    ) -> None:
        """Fills device, or size bytes of it, from a path, a descriptor or a file object.

        offset counts from the file's start, and direct bypasses the page cache. A wrapper such as
        gzip.open's gives the bytes that it reads. Raises IOError if the file is too short.

        >>> pool.upload_file(on_gpu, "weights.bin", offset=4096)
        """
        target = _interop.device_span(device, writable=True)
        size = target.size if size is None else size
        if size is None:
            raise InvalidError("a bare address needs a size")
        if target.size is not None and size > target.size:
            raise InvalidError(f"{size} bytes do not fit in the device's {target.size}")
        with ExitStack() as stack:
            if isinstance(file, str | os.PathLike):
                file = stack.enter_context(open(_files.as_typed(file), "rb", buffering=0))
            file = _files.unwrapped(file)
            descriptor = _files.descriptor_of(file)
            handle = stack.enter_context(_interop.entered_for(device, target, stream))
            if descriptor is not None:
                _native.upload_file(self, target.address, descriptor, offset, size, direct, handle)
                return
            for place, chunk in stack.enter_context(closing(_files.chunks_of(file, offset, size))):
                self.upload(target.address + place, chunk, handle)

    def stats(self) -> Stats:
        """Retires completed uses, and returns the pool's figures, as in pool.stats().live_bytes."""
        return unpack_stats(_native.pool_stats(self))

    def report(self, *, json: bool = False) -> str:
        """Returns text, or JSON, that says what keeps the pool's memory: print(pool.report())."""
        return _native.report(self, json)

    def reserve(self, size: int, *, progress: Callable[[int, int], object] | None = None) -> None:
        """Raises the reserve to size bytes: pins what it lacks now, and keeps it.

        progress gets the bytes that are reserved so far and size, between steps and at the end.
        Raises BudgetError if there is no room; what was pinned until then stays.

        >>> pool.reserve(8 << 30, progress=print)
        """

        def show() -> None:
            if progress:
                progress(min(self.stats().reserved_bytes, size), size)

        _native.reserve(self, size, show if progress else None)
        show()

    def register(self, buffer: object, *, read_only: bool | None = None) -> Registration:
        """Pins a contiguous buffer where it is, and returns the Registration that unpins it.

        read_only says that nothing will write to it, as by default for a buffer that forbids that.
        Raises BudgetError, or InvalidError for memory that is pinned already or cannot be.

        >>> with pool.register(table): pool.upload(on_gpu, table)
        """
        span = _interop.host_span(buffer, writable=read_only is False, any_order=True)
        if read_only is None:
            read_only = isinstance(span.keeper, memoryview) and span.keeper.readonly
        if is_pinning(self):
            _pytorch.listen()
        return Registration(self, span.address, span.size or 0, span.keeper, read_only=read_only)

    def trim(self, keep_bytes: int = 0) -> None:
        """Unpins idle memory beyond keep_bytes. Except on vmm, that waits for the whole GPU."""
        _pytorch.free_dropped()
        _native.close_leftovers(False)
        _native.trim(self, keep_bytes)

    def reset_peak(self) -> None:
        """Sets peak_pinned_bytes to pinned_bytes."""
        _native.reset_peak(self)

    def cancel_waits(self) -> None:
        """Makes the calls that are waiting on this pool now raise CancelledError."""
        _native.cancel_waits(self)

    def close(self) -> None:
        """Waits for pending blocks and unpins everything. Raises BusyError while a buffer lives."""
        _pytorch.free_dropped()
        _native.close_leftovers(False)
        _native.close_handle(self)


def is_pinning(pool: Pool) -> bool:
    return _native.describe(pool)[0] != "pageable"


def _common_size(host: _interop.Span, device: _interop.Span) -> int:
    if device.size not in (None, host.size):
        raise InvalidError(f"the host has {host.size} bytes, and the device {device.size}")
    return host.size or 0


class _DefaultPool(Pool):
    options = ""  # the program's, for a forked child

    def __init__(self, options: str | None) -> None:
        _native.open_pool(self, options, True)
        if options:
            _DefaultPool.options = options

    def close(self) -> None:
        raise InvalidError("the default pool is the whole process's; trim it instead")


def default_pool(options: str | None = None, /, **more: Option) -> Pool:
    """Returns the process's own pool, which C code, PyTorch and CuPy share.

    The options are Pool's, and PINPOOL_CONF wins over them. Once the pool exists, options that
    differ from its own raise BusyError. If none names a source, that is shared_or_hostalloc.

    >>> print(pinpool.default_pool(max_pinned="16G").report())
    """
    return _DefaultPool(option_text(options, more))


@cache
def _pool_of_process(pid: int, options: str) -> Pool:
    return Pool(options)


def pool_for(*, pinned: bool) -> Pool:
    """The package's own memory. A child that was forked before CUDA began may pin too."""
    if not pinned:
        return _pool_of_process(os.getpid(), "source=pageable")
    try:
        return default_pool()
    except ForkedError:  # the trace's file is the parent's
        options = f"{_DefaultPool.options},{os.environ.get('PINPOOL_CONF', '')},trace=off"
        return _pool_of_process(os.getpid(), f"source=shared_or_hostalloc,{options}")
