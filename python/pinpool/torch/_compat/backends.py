"""The stock loaders whose iterators we build on: PyTorch's, and torchdata's."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils import data

ITERATOR_HOOK = "_get_iterator"  # the method that a loader makes its iterators with


class LoaderBackend(NamedTuple):
    name: str
    loader: Any
    single_process: str  # the iterators' names, in the loader's module
    multi_process: str
    start: Callable[[Callable[..., Any], Any], Any]  # makes one, with a loader's saved state
    answers: Callable[[], list[Any]]  # a lone worker's messages, if it gives "b" before "a"

    def iterator_class(self, num_workers: int) -> type:
        name = self.multi_process if num_workers else self.single_process
        return getattr(sys.modules[self.loader.__module__], name)  # type: ignore[no-any-return]


PYTORCHS = LoaderBackend(
    f"PyTorch {torch.__version__}",
    data.DataLoader,
    "_SingleProcessDataLoaderIter",
    "_MultiProcessingDataLoaderIter",
    start=lambda make, loader: make(),
    answers=lambda: [(1, "b"), (0, "a")],
)


def _resume(make: Callable[..., Any], loader: Any) -> Any:
    iterator = make(loader.next_iter_state)
    loader.next_iter_state = None
    return iterator


def is_torchdatas(kind: type) -> bool:
    return kind.__module__.startswith("torchdata.") and kind.__name__ == "StatefulDataLoader"


@cache
def torchdatas(loader: type) -> LoaderBackend:
    def answers() -> list[Any]:
        started = sys.modules[loader.__module__]._AckStartup(0, None)
        return [(started, started), (1, ("b", 0, None)), (0, ("a", 0, None))]

    return LoaderBackend(
        f"torchdata or PyTorch {torch.__version__}",
        loader,
        "_StatefulSingleProcessDataLoaderIter",
        "_StatefulMultiProcessingDataLoaderIter",
        _resume,
        answers,
    )


class MakesOwnIterators:
    """To be mixed with a stock loader."""

    def pinpool_iterator(self) -> Any:
        """None leaves it to the stock loader."""
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        fast = self.pinpool_iterator()
        return super()._get_iterator() if fast is None else fast  # type: ignore[misc]
