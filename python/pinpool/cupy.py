"""CuPy on pinpool."""

from typing import Any

import cupy

from pinpool import _native
from pinpool._errors import BudgetError, NoMemoryError
from pinpool._interop import packed_words
from pinpool._pool import WAIT_DEFAULT, Option, default_pool, option_text, pool_for

__all__ = ["install"]

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_GPUS = 16  # counting them would initialize CUDA


class _Block(_native.Block):
    """As a Buffer, it is kept for a forked child."""


class _Memory(cupy.cuda.PinnedMemory):  # type: ignore[misc]
    """CuPy keeps this alive until its own copies have completed, so there is nothing to record."""

    def __init__(self, buffer: _native.Block) -> None:
        self.buffer = buffer
        self.ptr = buffer.address
        self.size = len(buffer)

    def __del__(self) -> None:
        """Keeps the base class from calling cudaFreeHost."""


def _allocate(size: int) -> Any:
    try:
        buffer = _native.alloc(pool_for(pinned=True), _Block, size, 0, WAIT_DEFAULT)
    except (BudgetError, NoMemoryError) as error:
        # This is the error on which CuPy falls back to a synchronous copy.
        refusal = cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
        refusal.args = (f"pinpool: {error}",)
        raise refusal from error
    return cupy.cuda.PinnedMemoryPointer(_Memory(buffer), 0)


class _DefaultPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    """Takes the place of CuPy's, whose own method cannot be replaced."""

    def __init__(self) -> None:
        self._cupys = cupys = cupy.get_default_pinned_memory_pool()
        self.malloc, self.n_free_blocks = cupys.malloc, cupys.n_free_blocks

    def free_all_blocks(self) -> None:
        self._cupys.free_all_blocks()
        pool_for(pinned=True).trim()


def install(options: str | None = None, /, **more: Option) -> None:
    """Makes CuPy take its pinned memory from the default pool.

    It takes default_pool's options, and raises its errors.

    >>> pinpool.cupy.install(max_pinned="4G")
    """
    if (text := option_text(options, more)) is not None:
        default_pool(text)
    if not isinstance(cupy.get_default_pinned_memory_pool(), _DefaultPool):
        cupy._default_pinned_memory_pool = _DefaultPool()
        # So that the pool's growth does not wait for the work on each GPU's null stream.
        _native.watch_streams(packed_words([word for gpu in range(_GPUS) for word in (0, gpu)]))
    cupy.cuda.set_pinned_memory_allocator(_allocate)
