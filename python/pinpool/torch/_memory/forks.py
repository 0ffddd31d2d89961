"""A forked child must not collect inherited garbage: freeing a tensor may call CUDA, and abort."""

import gc
import os
from functools import cache, partial

from pinpool import _native


@cache
def freeze_gc_in_forked_children() -> None:
    os.register_at_fork(before=partial(_native.freeze_in_next_child, gc.freeze))
