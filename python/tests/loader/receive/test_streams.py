"""A batch's memory is not refilled under a stream that still reads it."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import kinds
import pinpool
import samples
import soak
from pinpool.torch import DataLoader
from pinpool.torch._loader.receive import pacing
from pinpool.torch._loader.receive.upload import side_stream
from runtime import (
    CAPTURE_KERNEL,
    MIB,
    TWO_GPUS,
    Stream,
    bystander,
    calls_on_this_thread,
    eventually,
    has_shim,
    keep_busy,
    run_python,
    stopped,
)
from samples import Made

pytestmark = pytest.mark.filterwarnings("ignore::pinpool.torch.FallbackWarning")


def test_what_a_registered_collate_function_gives_may_be_refilled(monkeypatch):
    buffer = pinpool.torch.empty(1 << 16)
    monkeypatch.setitem(default_collate_fn_map, int, lambda items, **_: buffer.fill_(items[0]))
    keep_busy(torch.cuda.current_stream(), 0.05)
    assert_numbered(list(DataLoader(range(60), device="cuda")))


def numbered_loader(num_workers=2, **arguments):
    dataset = Made(samples.numbered, 60)
    return DataLoader(dataset, None, num_workers=num_workers, channel_size=4 * MIB, **arguments)


def assert_numbered(batches):
    torch.cuda.synchronize()
    assert [batch.cpu().unique().tolist() for batch in batches] == [[index] for index in range(60)]


@pytest.mark.parametrize(
    "make_stream",
    [
        torch.cuda.default_stream,
        torch.cuda.Stream,
        lambda: torch.cuda.Stream(priority=-1),
        lambda: torch.cuda.ExternalStream(Stream().handle),
    ],
)
def test_the_users_own_copies_keep_their_bytes(make_stream):
    stream, copies = make_stream(), torch.zeros(60, 1 << 16).cuda()
    torch.cuda.synchronize()
    for index, batch in enumerate(numbered_loader(pin_memory=True)):
        assert batch.is_pinned()
        with torch.cuda.stream(stream):
            if index == 0:
                keep_busy(stream, 0.5)
            copies[index].copy_(batch, non_blocking=True)
    assert_numbered(copies)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("late", ["consumer", "uploader"])
def test_a_device_batch_is_safe_on_the_current_stream(monkeypatch, workers, late):
    monkeypatch.setattr(pacing, "BATCHES_AHEAD", 60)
    consumer, copies = torch.cuda.Stream(), torch.zeros(60, 1 << 16).cuda()
    slow = consumer if late == "consumer" else side_stream(copies.device)
    torch.cuda.synchronize()
    with torch.cuda.stream(consumer):
        for index, batch in enumerate(numbered_loader(workers, device="cuda")):
            keep_busy(slow, 0.005)
            copies[index].copy_(batch)
    assert_numbered(copies)


@pytest.mark.simulator(TWO_GPUS)
def test_batches_go_to_the_named_gpu_whichever_is_current():
    batches = []
    for batch in numbered_loader(device="cuda:1"):
        keep_busy(side_stream(batch.device), 0.002)
        batches.append(batch.clone())
    assert {batch.device.index for batch in batches} == {1} and torch.cuda.current_device() == 0
    assert_numbered(batches)


@pytest.mark.simulator(TWO_GPUS)
def test_a_copy_to_another_gpu_keeps_its_bytes():
    """Not on that GPU's current stream: the loader's pacing would hide a missing record."""
    copies, stream = torch.zeros(60, 1 << 16).to("cuda:1"), torch.cuda.Stream(1)
    for index, batch in enumerate(numbered_loader(pin_memory=True)):
        with torch.cuda.stream(stream):
            if index == 0:
                keep_busy(stream, 0.5)
            copies[index].copy_(batch, non_blocking=True)
    stream.synchronize()
    assert_numbered(copies)


def test_a_slow_gpu_holds_the_loader_back_so_nothing_falls_back():
    loader = numbered_loader(device="cuda")
    for _ in loader:
        keep_busy(torch.cuda.current_stream(), 0.005)
    assert loader.stats().fast_batches == 60


def test_the_next_batch_is_on_its_way_before_it_is_asked_for():
    batches = iter(numbered_loader(device="cuda"))
    eventually(lambda: len(batches._receiver.results.peek()) == 4)
    gc.collect()  # other tests' tensors
    before = torch.cuda.memory_allocated()
    first = next(batches)
    assert torch.cuda.memory_allocated() - before == 2 * first.nbytes


@pytest.mark.parametrize("length", [1 << 16, 1 << 22], ids=["packed", "staged"])
@pytest.mark.parametrize("empty", [partial(torch.empty, pin_memory=True), pinpool.torch.empty])
def test_a_dataset_may_reuse_its_own_pinned_buffer(empty, length):
    buffer = empty(length)

    def refill(index):
        keep_busy(side_stream(torch.device("cuda", 0)), 0.05)
        return buffer.fill_(index)

    loader = DataLoader(Made(refill, 8), None, device="cuda")
    assert [batch.cpu().unique().tolist() for batch in list(loader)] == [[n] for n in range(8)]


class Converts(kinds.Opaque):
    def to(self, device):
        return self.content.to(device, torch.uint8, non_blocking=True)


WRAPPINGS = {
    "bare": lambda host: host,
    "nested": lambda host: {"x": [host], "n": 1},
    "gaps": lambda host: host[::2],
    "subclass": lambda host: host.as_subclass(samples.Tagged),
    "movable": kinds.Movable,
    "converts": Converts,
}


@pytest.mark.parametrize("size", [100, 13 * MIB])
@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_pinned_sample_is_read_after_its_download(wrap, size):
    source = torch.full((size,), 7, dtype=torch.uint8).cuda()

    def download(_):
        host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
        keep_busy(torch.cuda.current_stream(), 0.1)
        return wrap(host.copy_(source, non_blocking=True))

    loader = DataLoader(Made(download, 1), None, collate_fn=lambda x: x, device="cuda")
    [tensor] = kinds.tensors_in(next(iter(loader)))
    assert tensor.is_cuda and (tensor.cpu().numpy() == 7).all()


@pytest.mark.gpu(CAPTURE_KERNEL)
@pytest.mark.parametrize("mode", [{"pin_memory": True}, {"device": "cuda"}])
def test_batches_may_die_and_arrive_around_a_capture(mode):
    static, graph, results = torch.zeros(1 << 16, device="cuda"), torch.cuda.CUDAGraph(), []
    for index, batch in enumerate(numbered_loader(**mode)):
        static.copy_(batch, non_blocking=True)
        if index == 0:
            with torch.cuda.graph(graph):
                del batch
                output = static * 1
        graph.replay()
        results.append(output.clone())
    assert_numbered(results)


@pytest.mark.parametrize("mode", [{"pin_memory": True}, {"device": "cuda"}])
def test_growth_does_not_wait_for_an_unrelated_stream(stream, monkeypatch, mode):
    monkeypatch.setenv("PINPOOL_SIM_UNREGISTER_WAITS", "1")
    sizes = [(1 + index // 4) * MIB for index in range(40)]
    batches = iter(DataLoader(samples.Filled(sizes), num_workers=2, **mode))
    with stopped(stream.handle):
        assert sum(next(batches).nbytes for _ in sizes) == sum(sizes)
    with bystander.resting():  # the channel's end unpins
        del batches


def test_the_pace_follows_steps_that_are_longer_than_its_patience(monkeypatch):
    monkeypatch.setattr(pacing, "_PATIENCE_SECONDS", 0.02)
    stream, steps, leads = torch.cuda.current_stream(), [], []
    for _ in DataLoader(range(16), device="cuda"):
        leads.append(sum(not step.query() for step in steps))
        keep_busy(stream, 0.08)
        steps.append(stream.record_event())
    assert max(leads[-4:]) <= pacing.BATCHES_AHEAD


@pytest.mark.parametrize(("size", "fences"), [(MIB // 4, 10), (MIB, 31)])
def test_few_small_batches_are_paced_while_the_gpu_keeps_up(monkeypatch, size, fences):
    recorded = []
    monkeypatch.setattr(pacing.Pacer, "_record", lambda *_: recorded.append(0) or (0, 0))
    assert len([*DataLoader(samples.Filled([size] * 30), device="cuda")]) == 30
    assert len(recorded) == fences


def test_a_registered_collate_function_may_give_a_tensor_that_is_still_downloading(monkeypatch):
    buffer, sevens = torch.zeros(99).pin_memory(), torch.full((99,), 7.0).cuda()

    def download(*_, **__):
        keep_busy(torch.cuda.current_stream(), 0.1)
        return {"data": buffer.copy_(sevens, non_blocking=True)}

    batches = iter(DataLoader([1j], device="cuda"))
    monkeypatch.setitem(torch.utils.data._utils.collate.default_collate_fn_map, complex, download)
    assert next(batches)["data"].cpu().eq(7).all()


@pytest.mark.simulator(TWO_GPUS)
@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.long), 1])
@pytest.mark.parametrize("how", ["pin_memory=True", "device='cuda:1'"])
@pytest.mark.slow
def test_a_program_on_the_second_gpu_is_paced_there_and_gets_no_context_on_the_first(how, workers):
    run_python(f"""
        import pinpool.torch, runtime, samples, torch
        torch.ones(9).to("cuda:1")
        rows = [{{"large": torch.ones(1 << 20), "small": torch.ones(9)}}] * 6
        loader = pinpool.torch.DataLoader(rows, num_workers={workers}, {how})
        for batch in loader:
            batch["large"].to("cuda:1", non_blocking=True)
            with torch.cuda.device(1):
                runtime.keep_busy(torch.cuda.current_stream(), 0.2)
        del batch
        assert loader.stats().gpu_wait_seconds > 0.1 and not torch._C._cuda_hasPrimaryContext(0)
    """)


@pytest.mark.parametrize("way", ["pin_memory", "device"])
def test_batches_of_random_sizes_that_are_dropped_under_a_slow_gpu_keep_every_byte(way):
    assert soak.wrong_batches(400, way) == 0


class OnlyPins:
    def __init__(self, samples):
        self.tensor = torch.stack(samples)

    def pin_memory(self):
        self.tensor = self.tensor.pin_memory()
        return self


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", [{"pin_memory": True}, {"device": "cuda"}])
def test_a_batch_that_can_only_pin_itself_is_pinned(mode, workers):
    loader = DataLoader([torch.ones(3)], num_workers=workers, collate_fn=OnlyPins, **mode)
    assert next(iter(loader)).tensor.is_pinned()


class MovesInPlace:
    def __init__(self, samples):
        self.values = torch.tensor(samples)

    def to(self, device):
        self.values = self.values.to(device)


def test_an_object_that_moves_in_place_stays_in_the_batch():
    (batch,) = DataLoader([1, 2], 2, collate_fn=MovesInPlace, device="cuda")
    assert batch.values.is_cuda
    assert batch.values.tolist() == [1, 2]


def test_a_stalled_stream_that_copies_no_batch_holds_none():
    loader = DataLoader(samples.Filled([4 * MIB] * 60), num_workers=2, pin_memory=True)
    target, side = torch.empty((1, 4 * MIB), dtype=torch.uint8, device="cuda"), torch.cuda.Stream()
    batches = iter(loader)
    target.copy_(next(batches), non_blocking=True)
    with stopped(side):
        for _ in range(50):
            target.copy_(next(batches), non_blocking=True)
            torch.cuda.current_stream().synchronize()
        assert loader.stats().pinned_bytes <= (1.5 * 8 * 4 + 4 + 32) * MIB
        assert samples.channel_of(loader).stats().pending_bytes <= 4 * MIB


@pytest.mark.simulator("it counts CUDA's calls")
@pytest.mark.shim
def test_dropping_a_batch_that_nothing_copied_makes_no_cuda_call():
    batches = iter(numbered_loader(pin_memory=True))
    batch, before = next(batches), calls_on_this_thread()
    del batch
    assert calls_on_this_thread() == before


def test_with_no_shim_only_a_pinned_batch_costs_a_copy_and_the_stats_say_so():
    pinned, moved = numbered_loader(pin_memory=True), numbered_loader(device="cuda")
    assert all(batch.is_pinned() for batch in pinned)
    assert_numbered(list(moved))
    reasons = pinned.stats().slow_reasons
    assert sum(count for why, count in reasons.items() if "no shim" in why) == 60 * (not has_shim())
    assert not any("no shim" in why for why in moved.stats().slow_reasons)
