"""Huge pages for a collate_fn that fills torch.zeros, as timm's does.

malloc maps a large batch anew each time, and its page faults take as long as all the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pinpool import _native
from pinpool.torch._storage import is_plain

MIN_BYTES = 32 << 20  # malloc keeps smaller blocks for the next batch


def _zeros(stock: Callable[..., torch.Tensor], *size: Any, **options: Any) -> torch.Tensor:
    if options.keys() <= {"dtype", "device"}:
        tensor = torch.empty(*size, **options)
        if is_plain(tensor):
            _native.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
            return tensor.zero_()
    return stock(*size, **options)


def collate_on_huge_pages(collate: Callable[[Any], Any], samples: Any) -> Any:
    """A TorchFunctionMode would slow each of its other calls down."""
    stock = torch.zeros
    try:
        torch.zeros = partial(_zeros, stock)
        return collate(samples)
    finally:
        torch.zeros = stock
