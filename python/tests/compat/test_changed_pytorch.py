"""On a PyTorch whose private parts have changed, the stock iterator serves, with one warning."""

import importlib.abc
import importlib.util
import inspect
import sys
import warnings

import pytest
import torch
from torch.utils import data

import samples
from pinpool.torch import FallbackWarning, _warnings
from pinpool.torch._compat import backends, checks
from pinpool.torch._loader import dataloader
from samples import Made, assert_same, epochs_of

REWRITES = {
    "a field": [("_task_info", "_tasks")],
    "a rarely used field": [("_send_idx", "_next_task")],
    "a counter": [("_tasks_outstanding", "_tasks_left")],
    "a counter's meaning": [("outstanding += 1", "outstanding += 1.01")],
    "the flag for pinning": [("self._pin_memory", "self._pins"), ('"_pin_memory_', '"_pins_')],
    "a method": [("_try_get_data", "_poll")],
    "the iterator's class": [("_MultiProcessingDataLoaderIter", "_WorkersIter")],
    "the hook": [("_get_iterator", "_make_iterator")],
    "the batch's hook": [("_next_data", "_next_batch")],
    "a task's record": [("= (worker_queue_idx,)", "= [worker_queue_idx]")],
    "the queues": [("_context.Queue()", "_context.JoinableQueue()")],
}


class FromText(importlib.abc.Loader):
    def __init__(self, source):
        self.code = compile(source, "changed", "exec")

    def exec_module(self, module):
        exec(self.code, vars(module))


def run_anew(module, name, monkeypatch, rewrites=()):
    source = inspect.getsource(module)
    for old, new in rewrites:
        assert old in source
        source = source.replace(old, new)
    spec = importlib.util.spec_from_loader(name, FromText(source))
    monkeypatch.setitem(sys.modules, name, made := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(made)
    return made


def loader_on(rewrites, monkeypatch):
    """Gives our class, built on a PyTorch with those changes."""
    stock = run_anew(data.dataloader, "changed_dataloader", monkeypatch, rewrites).DataLoader
    monkeypatch.setattr(_warnings, "_given", set())
    with monkeypatch.context() as briefly:
        briefly.setattr(data, "DataLoader", stock)
        briefly.setattr(backends, "PYTORCHS", backends.PYTORCHS._replace(loader=stock))
        return run_anew(dataloader, "changed_loader", monkeypatch).DataLoader


def assert_gives_way(kind, cause="have changed", **arguments):
    """A loader with no workers may still take the fast path."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for workers in ({}, {"num_workers": 2, "persistent_workers": True}):
            stock = data.DataLoader(Made(samples.image), 4, True, **workers)
            ours = kind(Made(samples.image), 4, True, device="cuda", **workers, **arguments)
            assert_same(epochs_of(ours), epochs_of(stock), "cuda")
    assert (ours.stats().fast_batches, ours.stats().slow_batches) == (0, 12)
    (warning,) = (each for each in caught if each.category is FallbackWarning)
    assert cause in str(warning.message)


def test_a_copy_with_no_change_takes_the_fast_path(monkeypatch):
    loader = loader_on([], monkeypatch)(range(4), num_workers=1, device="cuda")
    assert len(list(loader)) == loader.stats().fast_batches == 4


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("rewrites", REWRITES.values(), ids=REWRITES)
def test_a_changed_iterator(rewrites, monkeypatch):
    assert_gives_way(loader_on(rewrites, monkeypatch))


def test_a_missing_function(monkeypatch):
    kind = loader_on([], monkeypatch)
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")
    assert_gives_way(kind, "_cuda_getCurrentRawStream")


def test_a_new_argument_matters_only_if_it_is_used(monkeypatch):
    kind = loader_on(
        [
            ("in_order: bool = True,", 'in_order: bool = True, worker_method="process",'),
            ("self.in_order = in_order", "self.worker_method = worker_method; self.in_order = 1"),
        ],
        monkeypatch,
    )
    assert_gives_way(kind, "worker_method", worker_method="thread")
    loader = kind(range(4), device="cuda")
    assert len(list(loader)) == loader.stats().fast_batches == 4


def test_the_check_draws_no_random_number_of_the_programs():
    state = torch.get_rng_state()
    assert checks._what_has_changed.__wrapped__(backends.PYTORCHS, has_workers=True) is None
    assert torch.get_rng_state().equal(state)
