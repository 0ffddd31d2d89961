"""StatefulDataLoader beside torchdata's."""

import itertools
import pickle

import pytest
import torch
from torch.utils import data

import pinpool.torch
import samples
from runtime import run_python
from samples import Made, assert_same, epochs_of, seed_everything

Stock = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
Ours = pinpool.torch.StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")


class Stateless(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        start = 100 * (worker.id if worker else 0)
        return map(samples.numbered, range(start, start + 20 - start // 9))


class Resumable(data.IterableDataset):
    """Its state has a tensor, and is larger than a packet."""

    done = 0

    def __iter__(self):
        for sample in itertools.islice(Stateless(), self.done, None):
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": torch.full((9000,), self.done)}

    def load_state_dict(self, state):
        self.done = int(state["done"][0])


DATA = {
    "map": lambda: {"dataset": Made(samples.numbered, 29), "shuffle": True},
    "stateless": lambda: {"dataset": Stateless()},
    "resumable": lambda: {"dataset": Resumable()},
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True, "snapshot_every_n_steps": 3},
}


def labels(batches):
    return [batch.cpu()[:, 0].tolist() for batch in batches]


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize("arguments", DATA.values(), ids=DATA)
def test_a_state_of_either_resumes_in_the_other(arguments, workers):
    def make(kind):
        own = {"device": "cuda"} if kind is Ours else {}
        return kind(batch_size=2, **arguments(), **workers, **own)

    seed_everything()
    whole = labels(make(Stock))
    for saver, resumer, stop in [(Ours, Stock, 5), (Stock, Ours, 7), (Ours, Ours, len(whole) - 1)]:
        seed_everything()
        first = make(saver)
        before = labels(itertools.islice(first, stop))
        second = make(resumer)
        second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
        after = list(second)
        assert before + labels(after) == whole
        if resumer is Ours:
            assert all(batch.is_cuda for batch in after)
            assert second.stats().fast_batches >= len(after) and not second.stats().slow_batches


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_epochs_are_torchdatas(mode, workers):
    seed_everything()  # its sampler draws a seed when it is made
    stock = Stock(Made(samples.nested), 4, True, pin_memory="pin_memory" in mode, **workers)
    seed_everything()
    ours = Ours(Made(samples.nested), 4, True, **mode, **workers)
    assert_same(epochs_of(ours), epochs_of(stock), mode.get("device", "cpu"))
    assert isinstance(ours, Stock) and isinstance(ours, pinpool.torch.DataLoader)


def test_a_state_from_before_the_first_batch_loses_none():
    loader = Ours(range(6), num_workers=2, device="cuda")
    state = loader.state_dict()
    assert [batch.item() for batch in loader] == list(range(6))
    loader.load_state_dict(state)
    assert [batch.item() for batch in loader] == list(range(6))


class Viewing(Made):
    def state_dict(self):
        return {"place": torch.zeros(1 << 20)[:4]}

    def load_state_dict(self, state):
        pass


def test_a_view_in_a_workers_state_leaves_its_storage_behind():
    loader = Ours(Viewing(samples.numbered), num_workers=1)
    assert len(pickle.dumps(loader.state_dict())) < 1 << 16


def test_a_workers_error_and_death_are_raised():
    with pytest.raises(KeyError, match="sample 9 is broken"):
        list(Ours(Made(samples.failing), num_workers=2, device="cuda"))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(Ours(Made(samples.dying), num_workers=1, device="cuda"))


@pytest.mark.parametrize("kind", [Ours, pinpool.torch.DataLoader])
def test_an_exception_before_an_epochs_first_batch_loses_none(kind, monkeypatch):
    def interrupted(timeout):
        monkeypatch.undo()
        raise KeyboardInterrupt

    loader = kind(range(6), num_workers=2, persistent_workers=True)
    assert len(list(loader)) == 6
    batches = iter(loader)
    monkeypatch.setattr(batches._receiver.results, "get", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [next(batches).item() for _ in range(6)] == list(range(6))


@pytest.mark.installed
def test_the_patch_covers_torchdatas_class():
    first, second = (Stock(range(9), num_workers=2, pin_memory=True) for _ in "12")
    assert next(iter(first)) == 0
    second.load_state_dict(first.state_dict())
    with pinpool.torch.patch_dataloader():
        assert [batch.item() for batch in second] == list(range(1, 9))
    assert samples.fast_batches_of(second) == 8


def test_only_that_class_needs_torchdata():
    assert "pip install torchdata" in run_python("""
        import sys
        sys.modules["torchdata"] = None
        from pinpool.torch import *
        try:
            from pinpool.torch import StatefulDataLoader
        except ImportError as error:
            print(error)
    """)
