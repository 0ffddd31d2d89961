"""Programs and libraries that reach into the stock loader, or change what is around it."""

import functools
import multiprocessing
import queue
import threading
import warnings

import pytest
import torch
from torch.utils import data
from torch.utils.data import _utils, dataloader

import pinpool.torch
from pinpool.torch._compat import checks
from runtime import run_python
from samples import fast_batches_of

pytestmark = [
    pytest.mark.installed,
    pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning"),
]


def torchdatas(*arguments, **keywords):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(*arguments, **keywords)


def hook(monkeypatch, owner, name, after):
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def hooked(*arguments, **keywords):
        result = stock(*arguments, **keywords)
        after(result, *arguments)
        return result

    monkeypatch.setattr(owner, name, hooked)


@pytest.mark.parametrize("kind", [data.DataLoader, pinpool.torch.DataLoader, torchdatas])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_hook_in_the_iterators_base_sees_only_the_real_loader(monkeypatch, kind, workers):
    seen = []

    def note(_, iterator, loader, *more):
        seen.append(loader)

    checks._what_has_changed.cache_clear()
    hook(monkeypatch, dataloader._BaseDataLoaderIter, "__init__", note)
    hook(monkeypatch, dataloader._BaseDataLoaderIter, "_reset", note)
    loader = kind(range(3), num_workers=workers, persistent_workers=workers > 0, pin_memory=True)
    with pinpool.torch.patch_dataloader():
        assert len([*loader, *loader]) == fast_batches_of(loader) == 6
    assert len(seen) >= 2 and all(each is loader for each in seen)


def test_a_resume_that_clears_the_loaders_mark_skips_only_once(monkeypatch):
    def skip(_, iterator, loader):
        for _ in range(loader.skip_to):
            next(iterator._sampler_iter)
        loader.skip_to = 0

    hook(monkeypatch, dataloader._BaseDataLoaderIter, "__init__", skip)
    loader = data.DataLoader(range(10), pin_memory=True)
    loader.skip_to = 6
    with pinpool.torch.patch_dataloader():
        assert [len(list(loader)) for _ in "123"] == [4, 10, 10]
    assert fast_batches_of(loader) == 24


@pytest.mark.parametrize(
    ("owner", "name", "why"),
    [
        (data.DataLoader, "_get_iterator", "iterator of its own"),
        (dataloader._MultiProcessingDataLoaderIter, "__init__", "_MultiProcessingDataLoaderIter"),
        (dataloader._MultiProcessingDataLoaderIter, "_next_data", "_MultiProcessingDataLoaderIter"),
        (_utils.fetch._MapDatasetFetcher, "fetch", "_MapDatasetFetcher"),
        (torch.Tensor, "pin_memory", "Tensor.pin_memory"),
        (_utils.pin_memory, "pin_memory", "PyTorch's pin_memory"),
    ],
)
def test_a_hook_that_the_fast_path_would_go_around_gets_the_stock_iterator(
    monkeypatch, owner, name, why
):
    calls = torch.zeros(()).share_memory_()
    hook(monkeypatch, owner, name, lambda *_: calls.add_(1))
    loader = data.DataLoader(range(3), num_workers=1, pin_memory=True)
    with pinpool.torch.patch_dataloader() as patch:
        assert [batch.item() for batch in loader] == [0, 1, 2]
    assert calls > 0 and fast_batches_of(loader) == 0 and why in patch.report()


class Thread(threading.Thread):
    pid = property(id)


class Queue(queue.Queue):
    close = cancel_join_thread = lambda self: None


class Threads(multiprocessing.context.SpawnContext):
    Process, Queue = Thread, Queue


class OwnQueues(multiprocessing.context.ForkContext):
    def Queue(self):
        return self.JoinableQueue()


def test_a_context_with_queues_of_its_own_gets_the_stock_iterator():
    how = {"num_workers": 1, "multiprocessing_context": OwnQueues(), "device": "cuda"}
    loader = pinpool.torch.DataLoader(range(3), **how)
    assert [batch.is_cuda for batch in loader] == [True] * 3
    assert [*loader.stats().slow_reasons] == [
        "its multiprocessing context has workers or queues of its own"
    ]


PATCHED = """
        import os, signal, time, torch, pinpool.torch
        from torch.utils.data import DataLoader
        pinpool.torch.patch_dataloader()
"""


def test_thread_workers_and_a_default_sigpipe_do_not_end_the_trainer():
    output = run_python(PATCHED + """
        import contextlib, sys, threading
        sys.path.append("launcher")
        from test_other_code import Threads
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        batches = iter(DataLoader(range(99), num_workers=1, pin_memory=True))
        with contextlib.suppress(RuntimeError):
            batches._workers[0].kill()
            batches._workers[0].join()
        batches._index_queues[0].put((98, [98]))
        while any(thread.name == "pinpool-tasks" for thread in threading.enumerate()):
            time.sleep(0.01)
        del batches
        loader = DataLoader(range(4), num_workers=2, pin_memory=True, multiprocessing_context=Threads())
        assert [batch.item() for batch in loader] == [0, 1, 2, 3]
        assert not any(thread.name == "pinpool-watch" for thread in threading.enumerate())
        print("still here")
    """)  # fmt: skip  # noqa: E501
    assert "still here" in output


def test_a_loader_works_inside_a_compiled_function():
    def epoch(loader, batches):
        return [next(batches) + 1, *(batch + 1 for batch in loader)]

    with pinpool.torch.patch_dataloader(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the compiler's, about PyTorch's own loader
        for kind, workers in [
            (data.DataLoader, 0),
            (data.DataLoader, 1),
            (pinpool.torch.DataLoader, 1),
        ]:
            torch.compiler.reset()
            loader = kind(range(2), num_workers=workers, pin_memory=True)
            results = torch.compile(epoch, backend="eager")(loader, iter(loader))
            assert [each.item() for each in results] == [1, 1, 2] and fast_batches_of(loader) == 3
