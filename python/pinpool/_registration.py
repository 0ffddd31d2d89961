"""The program's own memory, pinned in place."""

import sys
from collections.abc import Callable

from pinpool import _native, _pytorch
from pinpool._errors import BudgetError, InvalidError


class Registration(_native.Handle):
    """What Pool.register returns. It ends with its with statement, close or its last reference."""

    def __init__(
        self, pool: _native.Handle, address: int, size: int, keeper: object, *, read_only: bool
    ) -> None:
        self.address, self._is_open = address, False
        if not size:
            return
        arguments = self, pool, address, size, read_only, (pool, keeper)
        try:
            _native.register_memory(*arguments)
        except (BudgetError, InvalidError):  # dropped memory may be in the way, or hold the budget
            _native.close_leftovers(True)
            _native.register_memory(*arguments)
        self._is_open = True

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._is_open and not is_finalizing():
            _pytorch.wait_for_unheard_copies()

    def close(self) -> None:
        """Waits for the memory's uses, and unpins it. Raises BusyError while a graph holds it."""
        if self._is_open:
            _pytorch.wait_for_unheard_copies()
        _native.close_handle(self)
        self._is_open = False
