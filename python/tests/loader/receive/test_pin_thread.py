"""What is not fully understood is left to PyTorch's own pinning, beside the training step."""

import sys
import threading

import pytest
import torch

import kinds
from pinpool import _native
from pinpool.torch import DataLoader
from pinpool.torch._loader.receive import pin_thread
from runtime import MIB, eventually, run_python
from samples import Made, Tagged

pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")


def loader_of(make, length=1, **how):
    how = how or {"pin_memory": True}
    return DataLoader(Made(make, length), None, num_workers=1, collate_fn=lambda x: x, **how)


class Noting(kinds.Opaque):
    threads = None

    def pin_memory(self):
        Noting.threads.append(threading.current_thread())
        if isinstance(self.content, BaseException):
            raise self.content
        return self


@pytest.fixture
def threads():
    Noting.threads = []
    return Noting.threads


def test_the_next_batch_is_pinned_before_it_is_asked_for_and_the_thread_ends(threads):
    batches = iter(loader_of(Noting, 3))
    eventually(lambda: batches._data_queue.qsize() == 2)
    assert next(batches).content == 0
    eventually(lambda: len(threads) >= 2)
    assert [batch.content for batch in batches] == [1, 2]
    assert len({*threads}) == 1 and not threads[0].is_alive()


@pytest.mark.shim
def test_pinning_ahead_leaves_room_for_each_batch_under_a_cap(threads):
    def make(index):
        return [torch.full((4 * MIB,), index, dtype=torch.uint8), Noting(index)]

    loader = loader_of(make, 12, pin_memory=True, prefetch_factor=12, channel_size=24 * MIB)
    batches = iter(loader)
    eventually(lambda: batches._data_queue.qsize() == 12)
    for index, (tensor, _) in enumerate(batches):
        eventually(lambda: all(b.job.wait(0) for b in batches._receiver._early.values() if b.job))
        assert tensor.is_pinned() and tensor.min() == tensor.max() == index
    assert len(threads) == 12 and threading.current_thread() not in threads
    [reason] = loader.stats().slow_reasons
    assert "too small for the prefetch" in reason


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (SystemExit, RuntimeError)])
def test_an_error_in_pinning_comes_in_its_batchs_turn(threads, raised, seen):
    batches = iter(loader_of(lambda index: Noting(raised("mine") if index == 1 else index), 3))
    assert next(batches).content == 0
    with pytest.raises(seen, match=r"(?s)in pin memory thread.*mine"):
        next(batches)
    assert [batch.content for batch in batches] == [2]


class Gated(kinds.Opaque):
    gate = threading.Event()

    def pin_memory(self):
        assert Gated.gate.wait(60)
        return self


def test_a_timeout_covers_pinning_and_loses_no_batch():
    Gated.gate.clear()
    batches = iter(loader_of(Gated, 2, pin_memory=True, timeout=0.5))
    eventually(lambda: not batches._data_queue.empty())
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    Gated.gate.set()
    eventually(lambda: batches._receiver._due.job.wait(0) and not batches._data_queue.empty())
    assert [batch.content for batch in batches] == [0, 1]


@pytest.mark.listening
def test_a_program_may_exit_while_a_batch_is_being_pinned():
    run_python("""
        import threading, time, torch, pinpool.torch
        began = threading.Event()
        class Slow:
            def __init__(self, indexes):
                self.is_slow = indexes != [0]
            def pin_memory(self):
                if self.is_slow:
                    began.set()
                    for _ in range(100):
                        torch.ones(1 << 20).pin_memory()
                return self
        loader = pinpool.torch.DataLoader(range(9), num_workers=1, collate_fn=Slow, pin_memory=True)
        batches = iter(loader)
        while len(batches._receiver.results.peek()) < 2:
            time.sleep(0.01)
        next(batches)
        assert began.wait(60)
    """)


def twice(_):
    return [tensor := kinds.large(), tensor]


@pytest.mark.shim
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (twice, "an object of type Tensor that occurs twice"),
        (lambda _: kinds.large()[:, 1:], "a view with gaps or overlaps"),
        (lambda _: kinds.large().to_sparse(), "a Tensor that has more to it than its bytes"),
        (lambda _: [kinds.large(), kinds.AttributeDict(x=kinds.small())], "type AttributeDict"),
        (lambda _: [kinds.large(), kinds.Opaque(kinds.large()), range(2)], None),
        (lambda _: kinds.large().as_subclass(Tagged), None),
        (kinds.encoding, None),
        (kinds.feature, None),
    ],
)
def test_the_stats_name_the_part_that_costs_a_copy(make, why):
    if library := kinds.missing_library(make.__name__):
        pytest.skip(f"needs {library}")
    make(0)  # so that the worker need not import its parts
    loader = loader_of(make)
    assert len(list(loader)) == 1
    assert [why in reason for reason in loader.stats().slow_reasons] == [True] * bool(why)


@pytest.mark.listening
def test_a_long_copy_lets_other_threads_run():
    source, target = torch.ones(2, 16 * MIB, dtype=torch.uint8)
    words = torch.tensor([target.data_ptr(), source.data_ptr(), source.nbytes]).numpy().tobytes()
    gather = target.data_ptr(), [source.data_ptr()], source.nbytes
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a call can give the GIL up
    try:
        for copy, arguments in [(_native.copy_pieces, [words]), (_native.gather, gather)]:
            ran = []
            (other := threading.Timer(0.01, ran.append, [True])).start()
            has_run = any(copy(*arguments) or ran for _ in range(2000))
            other.join()
            assert has_run
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("has_submitted", [False, True])
def test_an_exception_around_a_jobs_submission_loses_no_batch(monkeypatch, has_submitted):
    submit, calls = pin_thread.PinThread.submit, []

    def interrupted(thread, job):
        calls.append(job)
        if len(calls) != 2 or has_submitted:
            submit(thread, job)
        if len(calls) == 2:  # the second batch's, which is begun ahead
            raise KeyboardInterrupt

    monkeypatch.setattr(pin_thread.PinThread, "submit", interrupted)
    rows = [torch.full((4, 4), number)[:, ::2] for number in range(2)]
    batches = iter(DataLoader(rows, None, num_workers=1, pin_memory=True))
    eventually(lambda: batches._data_queue.qsize() == 2)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    batch = next(batches)
    assert batch.is_pinned() and batch.equal(rows[1])
