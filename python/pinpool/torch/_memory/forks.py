"""A forked child must not collect inherited garbage: freeing a tensor may call CUDA, and abort."""

import gc
import os
from functools import cache

from pinpool import _native


@cache
def freeze_gc_in_forked_children() -> None:
    os.register_at_fork(after_in_child=gc.freeze)
    os.register_at_fork(before=_native.pause_gc_in_next_child, after_in_child=_native.resume_gc)
