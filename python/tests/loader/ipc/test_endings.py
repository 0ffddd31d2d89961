"""What outlives a loader, and what must not."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from multiprocessing.util import Finalize
from pathlib import Path

import pytest
import torch

import pinpool
import runtime
import samples
from pinpool.torch import DataLoader
from runtime import MIB, eventually, open_files, run_python, stopped, thread_names
from samples import Made, channel_of

pytestmark = pytest.mark.filterwarnings("error::pinpool.torch.FallbackWarning")


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def footprint():
    gc.collect()
    names = [*(name for name, _ in open_files()), *thread_names().values()]
    stats = pinpool.default_pool().stats()
    return (
        multiprocessing.active_children(),
        sum("pinpool-channel" in name for name in names),
        Path("/proc/self/maps").read_text().count("pinpool-channel"),
        stats.pinned_bytes - stats.cached_bytes,
    )


def assert_empties(channel):
    eventually(lambda: channel.stats().live_bytes == 0)


def break_early(loader):
    for _ in loader:
        time.sleep(0.2)
        break


def meet_an_exception(loader):
    with pytest.raises(KeyError, match="broken"):
        list(loader)


def meet_a_death(loader):
    with pytest.raises(RuntimeError, match=r"exited unexpectedly|killed by signal"):
        list(loader)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("make", "end"),
    [
        (samples.numbered, break_early),
        (samples.failing, meet_an_exception),
        (samples.dying, meet_a_death),
    ],
)
@pytest.mark.slow
def test_an_early_end_leaves_nothing_behind(mode, make, end, persistent):
    eventually(lambda: not footprint()[0])  # the workers of earlier tests
    before = footprint()
    loader = DataLoader(Made(make, 60), 2, num_workers=2, persistent_workers=persistent, **mode)
    end(loader)
    gc.collect()
    if not persistent:
        assert_empties(channel_of(loader))
    del loader
    assert footprint() == before


def test_a_sampler_that_fails_at_the_start_leaves_the_channel_empty(mode):
    def indices():
        yield from (0, 1)
        eventually(lambda: channel_of(loader).stats().live_blocks == 4)
        raise KeyError("no third")

    loader = DataLoader(Made(samples.numbered), sampler=indices(), num_workers=2, **mode)
    with pytest.raises(KeyError, match="no third"):
        iter(loader)
    gc.collect()
    assert_empties(channel_of(loader))


def test_an_error_during_the_shutdown_leaves_the_channel_empty(mode):
    def fail(timeout):
        del worker.join
        raise RuntimeError("a worker is killed")

    loader = DataLoader(Made(samples.numbered), num_workers=1, **mode)
    batches = iter(loader)
    eventually(lambda: channel_of(loader).stats().live_blocks == 4)
    [worker] = batches._workers
    worker.join = fail
    with pytest.raises(RuntimeError, match="killed"):
        batches._shutdown_workers()
    assert_empties(channel_of(loader))


def test_persistent_workers_do_not_fill_the_channel_over_many_breaks(mode):
    arguments = {"num_workers": 2, "persistent_workers": True, "channel_size": 4 * MIB}
    loader = DataLoader(Made(samples.numbered), **arguments, **mode)
    for _ in range(20):
        assert next(iter(loader)).cpu().eq(0).all()
    assert channel_of(loader).stats().live_blocks <= 2 * 6


def test_an_exception_in_a_later_epoch_ends_quietly(mode):
    loader = DataLoader(Made(samples.numbered), 2, num_workers=1, **mode)
    assert sum(1 for _ in loader) == 11
    loader.dataset.make = samples.failing
    meet_an_exception(loader)
    del loader
    assert footprint()[1] == 0


def test_a_batch_outlives_its_loader(mode):
    batch = next(iter(DataLoader(Made(samples.numbered), 2, num_workers=1, **mode)))
    gc.collect()
    assert batch[1].cpu().eq(1).all()


@pytest.mark.parametrize("mode", [{}, {"pin_memory": True}])
def test_a_forked_child_keeps_the_batch_that_it_inherited(mode):
    loader = DataLoader(Made(samples.numbered, 60), num_workers=2, channel_size=4 * MIB, **mode)
    fork = multiprocessing.get_context("fork")
    batches, epoch_is_over = iter(loader), fork.Event()
    array = next(batches).numpy()
    child = fork.Process(
        target=lambda kept: os._exit(not epoch_is_over.wait(60) or int(kept.any())), args=(array,)
    )
    child.start()
    del array
    assert sum(1 for _ in batches) == 59
    epoch_is_over.set()
    child.join()
    assert child.exitcode == 0
    assert_empties(channel_of(loader))


SMALL_TENSORS = [{key: torch.full((128,), index) for key in "abc"} for index in range(4000)]


@pytest.mark.parametrize("seed", [0, 1, *map(long, range(2, 6))])
@pytest.mark.parametrize("timeout", [0, 600])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_a_worker_that_is_killed_at_any_moment_raises_on_another_thread(seed, timeout):
    def consume():
        try:
            for _ in range(10**6):
                next(batches)
        except RuntimeError as error:
            errors.append(str(error))

    errors, numbers = [], random.Random(seed)
    sampler = (numbers.randrange(4000) for _ in range(10**9))
    arguments = {"num_workers": 2, "collate_fn": list, "timeout": timeout, "prefetch_factor": 8}
    batches = iter(DataLoader(SMALL_TENSORS, 8, sampler=sampler, **arguments))
    previous = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # which would raise on this thread
    try:
        thread = threading.Thread(target=consume, daemon=True)
        thread.start()
        time.sleep(numbers.uniform(0, 0.2))
        numbers.choice(batches._workers).kill()
        thread.join(20)
        batches._shutdown_workers()
    finally:
        signal.signal(signal.SIGCHLD, previous)
    assert len(errors) == 1 and "exited unexpectedly" in errors[0]


@pytest.mark.long
def test_workers_leave_when_their_trainer_is_killed_at_any_moment():
    """Some are blocked in sending, some in a sample, and a bystander has inherited the sockets."""
    run_python("""
        import multiprocessing, os, random, signal, time
        import pinpool.torch, runtime, samples

        def train(start_method, make, prefetch):
            loader = pinpool.torch.DataLoader(
                samples.Made(make, 10**6), 2, num_workers=2, prefetch_factor=prefetch,
                multiprocessing_context=start_method,
            )
            batches = iter(loader)
            next(batches)
            if not (bystander := os.fork()):
                time.sleep(60)
            writing.send((os.getpid(), bystander, [worker.pid for worker in batches._workers]))
            while prefetch == 2:
                next(batches)
            time.sleep(60)

        def runs(pid):
            try:
                return open(f"/proc/{pid}/stat").read().rpartition(") ")[2][0] != "Z"
            except OSError:
                return False

        reading, writing = multiprocessing.Pipe(duplex=False)
        ways = [
            ("fork", samples.image, 2), ("fork", samples.image, 500), ("fork", samples.stuck, 2),
            ("forkserver", samples.image, 2),
        ]
        for way in ways:
            if not os.fork():
                train(*way)
        families = [reading.recv() for _ in ways]
        for (trainer, *_), how in zip(families, [signal.SIGKILL, signal.SIGTERM] * 2):
            time.sleep(random.uniform(0, 0.3))
            os.kill(trainer, how)
        try:
            runtime.eventually(lambda: not any(runs(pid) for *_, pids in families for pid in pids))
        finally:
            for _, bystander, workers in families:
                for pid in filter(runs, [bystander, *workers]):
                    os.kill(pid, signal.SIGKILL)
    """)


class PreemptedError(InterruptedError):
    pass


def mixed(index):
    return {"number": index, "large": samples.numbered(index), "small": [torch.ones(9)] * 3}


@pytest.fixture
def restores_subclass_dispatch():
    """On Python 3.14, an exception in PyTorch's own profiler code can leave that turned off."""
    with torch._C._EnableTorchFunction():
        yield


@pytest.mark.usefixtures("restores_subclass_dispatch")
@pytest.mark.parametrize("error", [long(PreemptedError), long(KeyboardInterrupt), RuntimeError])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_signal_handlers_exception_reaches_the_loop_which_can_go_on(mode, error, workers):
    def handler(*_):
        fired.append(True)
        raise error("preempted")

    fired, seen, numbers = [], 0, random.Random(0)
    indices = zip(itertools.count())  # an exception would end a generator
    arguments = {"batch_sampler": indices, "num_workers": workers, "timeout": workers * 10}
    batches = iter(DataLoader(Made(mixed), **arguments, **mode))
    stream, last = torch.cuda.current_stream(), next(batches)["number"].item()
    previous = signal.signal(signal.SIGPROF, handler)
    gc.collect()
    try:
        for turn in range(100):
            try:
                signal.setitimer(signal.ITIMER_PROF, numbers.uniform(1e-4, 2e-3))
                while len(fired) == turn:
                    next(batches)
                next(batches)
            except error as raised:
                seen += str(raised) == "preempted"
            batch = next(batches)
            assert last < (last := batch["number"].item()) and batch["large"].cpu().eq(last).all()
            assert torch.cuda.current_stream() == stream
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert seen == 100


def test_an_exception_just_after_the_end_of_a_workers_data_does_not_lose_that(monkeypatch):
    batches = iter(DataLoader(samples.Streamed(), 20, num_workers=2, timeout=10))
    get = batches._receiver.results.get

    def get_and_raise(timeout):
        message = get(timeout)
        if hasattr(message[1], "worker_id"):
            monkeypatch.undo()
            raise PreemptedError
        return message

    monkeypatch.setattr(batches._receiver.results, "get", get_and_raise)
    seen = []
    with pytest.raises(PreemptedError):
        seen.extend(batches)
    assert len([*seen, *batches]) == 2


@pytest.mark.long
@pytest.mark.listening
def test_in_an_orderly_end_a_worker_has_as_long_as_the_stock_loaders():
    ended = torch.zeros(2).share_memory_()

    def start(worker):
        Finalize(None, lambda: (time.sleep(6.5), ended[worker].add_(1)), exitpriority=0)

    assert len(list(DataLoader(range(2), num_workers=2, worker_init_fn=start))) == 2
    assert ended.tolist() == [1, 1]


def test_forks_beside_a_kept_batch_leave_no_descriptors():
    kept = next(iter(DataLoader(Made(samples.numbered), num_workers=1)))
    counts = []
    for _ in range(5):
        os.waitpid(os.fork() or os._exit(0), 0)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[0] and kept.eq(0).all()


@pytest.mark.slow
def test_near_the_limit_on_descriptors_a_loader_works_or_raises():
    output = run_python("""
        import os, resource, signal, warnings
        import pinpool.torch, samples
        warnings.simplefilter("ignore")

        def attempt(spare):
            os.close(2)
            os.open(os.devnull, os.O_WRONLY)
            signal.alarm(60)
            limit = len(os.listdir("/proc/self/fd")) + spare
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            try:
                rows = samples.Filled([1 << 14] * 64)
                assert len(list(pinpool.torch.DataLoader(rows, 4, num_workers=4))) == 16
            except (OSError, RuntimeError):
                os._exit(3)
            os._exit(0)

        children = [os.fork() or attempt(spare) for spare in range(0, 36)]
        print(sorted({os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children}))
    """)
    assert output.strip() == "[0, 3]"


def littering(index):
    [{"key": [number]} for number in range(20000)]
    gc.collect()
    return samples.numbered(index)


class Step:
    def __init__(self, batch):
        self.batch, self.itself = batch, self


@pytest.mark.parametrize("mode", [{"pin_memory": True}, {"device": "cuda"}])
@pytest.mark.parametrize("next_kind", [DataLoader, torch.utils.data.DataLoader])
def test_a_forked_worker_leaves_inherited_garbage_alone(mode, next_kind):
    gc.disable()
    try:
        for large, small in DataLoader(
            [(torch.ones(MIB), torch.ones(9))] * 2, num_workers=1, **mode
        ):
            Step([large, small, small.to("cuda", non_blocking=True)])
        running = iter(DataLoader(range(9), num_workers=1, **mode))
        steps = [Step(running)]
        del large, small, running
        assert len(list(next_kind(Made(littering, 2), num_workers=1))) == 2
        assert len(list(steps.pop().batch)) == 9
    finally:
        gc.enable()


@pytest.mark.parametrize("how", [{"pin_memory": True}, {"device": "cuda"}])
def test_a_loader_may_start_while_the_last_ones_channel_is_closing(how):
    def loader(length, **more):
        return DataLoader(samples.Filled([MIB] * length), num_workers=1, timeout=20, **more)

    stream = torch.cuda.Stream()
    first = next(iter(loader(2, pin_memory=True)))
    with stopped(stream):
        with torch.cuda.stream(stream):
            copy = first.to("cuda", non_blocking=True)
        del first
        batches = iter(loader(12, **how))
        seen = [next(batches)]
    assert len(list(loader(2))) == 2
    pinpool.Pool().trim()
    seen += batches
    assert all(map(samples.is_filled, [copy, *seen], [0, *range(12)])) and len(seen) == 12
    del batches, seen
    eventually(lambda: footprint()[1] == 0)


@pytest.mark.parametrize("mode", [{}, {"pin_memory": True}])
def test_a_forked_childs_batch_outlasts_the_channel(mode):
    batch = next(iter(DataLoader(samples.Filled([MIB] * 9), sampler=[7], num_workers=1, **mode)))
    is_intact = runtime.fork_reader(batch.numpy(), 7)
    del batch
    eventually(lambda: footprint()[1] == 0)
    assert len(list(DataLoader(samples.Filled([MIB] * 5), num_workers=1, **mode))) == 5
    assert is_intact()


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.slow
def test_a_childs_collector_is_as_its_parents_when_threads_fork_at_once(is_on):
    run_python(f"""
        import gc, os, sys, threading, pinpool.torch
        list(pinpool.torch.DataLoader([1], pin_memory=True))
        gc.enable() if {is_on} else gc.disable()
        sys.setswitchinterval(1e-6)
        seen = []

        def fork_often():
            for _ in range(30):
                child = os.fork() or os._exit(gc.isenabled())
                seen.extend([gc.isenabled(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])])

        threads = [threading.Thread(target=fork_often) for _ in range(4)]
        [*map(threading.Thread.start, threads), *map(threading.Thread.join, threads)]
        assert seen == [{is_on}] * 240
    """)
