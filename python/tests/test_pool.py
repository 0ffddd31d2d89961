import copy
import ctypes
import gc
import json
import math
import os
import pickle
import re
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

import pinpool
from runtime import KIB, MIB, PACKAGE, DeviceArray, eventually, libc, run_python, stopped


def test_a_buffer_has_the_buffer_protocol(pool):
    buffer = pool.alloc(5)
    view = memoryview(buffer)
    view[:] = b"hello"
    view[0] = ord("j")
    assert (bytes(buffer), len(buffer), view.format, view.readonly) == (b"jello", 5, "B", False)
    assert np.frombuffer(buffer, np.uint8).ctypes.data == buffer.address
    assert pool.alloc(1, alignment=MIB).address % MIB == 0
    assert bytes(pool.alloc(0)) == b""


VIEWS = {
    "memoryview": lambda buffer: memoryview(buffer)[1:],
    "numpy": lambda buffer: np.frombuffer(buffer, np.uint8)[::2],
    "torch": lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8)[1:],
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
@pytest.mark.shim
def test_a_view_keeps_its_block_alive(pool, make_view):
    view = make_view(pool.alloc(100))
    assert pool.stats().live_bytes == 100
    with pytest.raises(pinpool.BusyError, match="1 live block"):
        pool.close()
    del view
    assert pool.stats().live_bytes == 0


@pytest.mark.shim
def test_a_buffer_keeps_its_pool_alive():
    pool = pinpool.Pool()
    alive, buffer = weakref.ref(pool), pool.alloc(10)
    del pool
    assert alive() is not None
    del buffer
    assert alive() is None


@pytest.mark.parametrize("dtype", [np.float16, "M8[s]", "U3", [("a", "i4"), ("b", "f8")]])
@pytest.mark.parametrize("shape", [(), 7, (2, 3), [0, 4], np.int64(3)])
def test_empty_is_numpys(pool, stream, shape, dtype):
    array, model = pool.empty(shape, dtype), np.empty(shape, dtype)
    assert (array.shape, array.dtype, array.flags.writeable) == (model.shape, model.dtype, True)
    assert pool.stats().live_bytes == model.nbytes
    pinpool.record(array, stream)
    pinpool.wait(array)


@pytest.mark.parametrize("size", [100, MIB, 70 * MIB])
@pytest.mark.shim
def test_a_recorded_copy_keeps_its_bytes(pool, stream, size):
    pool.reserve(2 * size + 2 * MIB)
    device, array = DeviceArray(size), pool.empty(size, np.uint8)
    array[:] = 5
    with stopped(stream.handle):
        stream.copy(device, array.ctypes.data)
        pinpool.record(array[::-2], stream)
        del array
        pool.empty(size, np.uint8)[:] = 6
        assert pool.stats().pending_bytes == size
    assert device.read() == b"\5" * size
    assert pool.stats().pending_bytes == 0


class OlderProtocol:
    def __init__(self, handle):
        self.__cuda_stream__ = (0, handle)


def cupys(handle):
    return pytest.importorskip("cupy").cuda.ExternalStream(handle)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        int,
        OlderProtocol,
        torch.cuda.ExternalStream,
        cupys,
    ],
)
def test_each_kind_of_stream_is_recorded(pool, stream, wrap):
    buffer, wrapped = pool.alloc(100), wrap(stream.handle)
    with stopped(stream.handle):
        buffer.record(wrapped)
        with pytest.raises(TimeoutError):
            buffer.wait(0.01)
    buffer.wait(0)


@pytest.mark.parametrize("make", [torch.cuda.current_stream, lambda: torch.Stream("cuda")])
def test_pytorchs_default_and_generic_streams_are_recorded(pool, make):
    buffer, stream = pool.alloc(100), make()
    with stream if hasattr(stream, "__enter__") else torch.cuda.stream(stream):
        handle = torch.cuda.current_stream().cuda_stream
    with stopped(handle):
        buffer.record(stream)
        with pytest.raises(TimeoutError):
            buffer.wait(0)
    buffer.wait()
    assert stream.query()


BAD_CALLS = [
    (lambda pool: pinpool.Pool("max_pined=1G"), ValueError, "max_pined"),
    (lambda pool: pinpool.Pool(max_pinned="1G,debug=on"), ValueError, "more than one option"),
    (lambda pool: pinpool.Pool(max_pinned=0.8), ValueError, "50%"),
    (lambda pool: pinpool.Pool(device=99), pinpool.NoDeviceError, "names no GPU"),
    (lambda pool: pinpool.Pool(max_pinned=MIB).alloc(2 * MIB), MemoryError, "max_pinned"),
    (lambda pool: pool.alloc(-1), ValueError, "-1 is no size"),
    (lambda pool: pool.alloc(2**64), ValueError, "is no size"),
    (lambda pool: pool.alloc(2**63), pinpool.BudgetError, "max_pinned"),
    (lambda pool: pool.reserve("128M"), TypeError, "a size in bytes"),
    (lambda pool: pool.alloc(1.5), TypeError, "float"),
    (lambda pool: pool.alloc(1, alignment=3), pinpool.InvalidError, "alignment"),
    (lambda pool: pool.alloc(1, timeout=-1), ValueError, "timeout"),
    (lambda pool: pool.alloc(1, timeout=math.nan), ValueError, "timeout"),
    (lambda pool: pool.empty((-1, -1)), ValueError, "negative"),
    (lambda pool: pool.empty(1, object), ValueError, "plain bytes"),
    (lambda pool: pool.alloc(1).record(None), TypeError, "a stream is"),
    (lambda pool: pool.alloc(1).record(True), TypeError, "a stream is"),
    (lambda pool: pinpool.record(bytearray(1), 0), pinpool.UnknownPointerError, "live block"),
    (lambda pool: pinpool.Buffer(), TypeError, "Buffer"),
    (lambda pool: copy.copy(pool.alloc(1)), TypeError, "cannot be copied"),
    (lambda pool: pickle.dumps(pool), TypeError, "another process"),
    (lambda pool: pinpool.default_pool().close(), ValueError, "trim"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_gets_a_fitting_exception(pool, call, error, message):
    with pytest.raises(error, match=message):
        call(pool)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (4e9, 4 * 10**9),
        (0.3 * 2**30, 322122547),
        (np.float32(2**28), 2**28),
        (np.int64(MIB), MIB),
        ("4Gi", 4 << 30),
    ],
)
def test_a_size_may_be_written_as_python_computes_it(value, size):
    assert pinpool.Pool(max_pinned=value).stats().max_pinned_bytes == size


@pytest.mark.parametrize("device", [0, "cuda", "cuda:0", torch.device("cuda", 0)])
def test_options_take_the_objects_that_programs_have(tmp_path, monkeypatch, device):
    monkeypatch.setenv("HOME", str(tmp_path))
    pool = pinpool.Pool(device=device, decay=timedelta(minutes=1), trace=Path("~/trace.json"))
    assert len(pool.alloc(1)) == 1
    pool.close()
    assert json.loads((tmp_path / "trace.json").read_text())


def test_errors_and_stats_follow_the_header():
    header = (PACKAGE / "include/pinpool.h").read_text()
    struct = header[header.index("struct pinpool_stats {") : header.index("} pinpool_stats;")]
    assert re.findall(r"uint64_t (\w+);", struct) == [field.name for field in fields(pinpool.Stats)]
    statuses = re.findall(r"PINPOOL_ERR_(\w+) = (\d+)", header)
    assert len(statuses) == len(pinpool._errors.BY_STATUS) - 1
    for name, number in statuses:
        error = pinpool._errors.BY_STATUS[int(number)]
        assert error.__name__.upper() == name.replace("_", "") + "ERROR"
        assert pickle.loads(pickle.dumps(error("text"))).args == ("text",)


def test_trim_reserve_and_close():
    pool = pinpool.Pool("max_pinned=64M", shrink_before_growth=False, decay=None)
    pool.alloc(8 * MIB)
    pool.trim()
    assert (pool.stats().pinned_bytes, pool.stats().peak_pinned_bytes) == (0, 8 * MIB)
    pool.reserve(2 * MIB)
    pool.reset_peak()
    assert pool.stats().peak_pinned_bytes == 2 * MIB
    pool.close()
    pool.close()
    with pytest.raises(ValueError, match="closed"):
        pool.alloc(1)


def test_a_pool_reports_and_traces(tmp_path):
    pool = pinpool.Pool(trace=tmp_path / "My trace.json")
    buffer = pool.alloc(3 * MIB)
    assert json.loads(pool.report(json=True))["stats"]["live_bytes"] == len(buffer)
    assert "3 MiB" in pool.report()
    del buffer
    pool.close()
    assert "pin" in {
        event["name"] for event in json.loads((tmp_path / "My trace.json").read_text())
    }


def test_a_waiter_lets_other_threads_run_and_keeps_the_pool_open():
    pool = pinpool.Pool(max_pinned="2M")
    buffer = pool.alloc(2 * MIB)
    with pytest.raises(pinpool.TimeoutError):
        pool.alloc(KIB, timeout=0.01)
    with ThreadPoolExecutor() as threads:
        cancelled = threads.submit(pool.alloc, KIB, timeout=math.inf)
        eventually(lambda: pool.stats().waiters == 1)
        with pytest.raises(pinpool.BusyError):
            pool.close()
        pool.cancel_waits()
        assert isinstance(cancelled.exception(), pinpool.CancelledError)
        served = threads.submit(pool.alloc, KIB, timeout=math.inf)
        eventually(lambda: pool.stats().waiters == 1)
        del buffer
        assert len(served.result()) == KIB


@contextmanager
def interrupted():
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.shim
def test_every_wait_answers_ctrl_c(stream):
    pool, device = pinpool.Pool(max_pinned="2M"), DeviceArray(KIB)
    buffer = pool.alloc(2 * MIB)
    with stopped(stream.handle):
        buffer.record(stream)
        with interrupted():
            buffer.wait()
        with interrupted():
            pool.alloc(KIB, timeout=math.inf)
        with interrupted():
            pool.download(bytearray(KIB), device, stream)
        with interrupted():
            pool.upload(device, bytes(KIB), stream)
        del buffer
        gc.collect()
        with interrupted():
            pool.alloc(KIB)
        with interrupted():
            pool.close()
        assert pool.stats().waiters == 0
    assert len(pool.alloc(KIB)) == KIB


def is_mapped(address):
    return libc.msync(ctypes.c_void_p(address), 1, 1) == 0


@pytest.mark.shim
def test_a_pool_that_a_graph_held_is_closed_later(stream):
    buffer = pinpool.Pool(source="register").alloc(MIB)
    address = buffer.address
    with stream.capturing() as destroy_graph:
        buffer.record(stream)
    del buffer
    assert is_mapped(address)
    destroy_graph()
    eventually(lambda: not is_mapped(address))


@pytest.mark.shim
def test_a_pool_with_a_stuck_block_is_dropped_now_and_closed_later(stream):
    buffer = pinpool.Pool(source="register").alloc(MIB)
    address = buffer.address
    with stopped(stream.handle):
        buffer.record(stream)
        del buffer
        assert is_mapped(address)
    eventually(lambda: not is_mapped(address))


def test_a_fork_and_an_exit_with_blocks_in_use_are_silent():
    program = """
        import os, sys, pinpool, runtime
        pool, stream = pinpool.Pool(), runtime.Stream()
        live = pool.alloc(100)
        memoryview(live)[0] = 7
        pool.alloc(100).record(stream)
        if os.fork() == 0:
            assert bytes(live)[0] == 7
            try:
                pool.alloc(1)
            except pinpool.ForkedError:
                del live, pool
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
    """
    assert run_python(program, "-Wignore::DeprecationWarning") == ""
