"""Reserves, registrations, and what a child gets."""

import gc
import mmap
import signal
import threading

import numpy as np
import pytest

import pinpool
from runtime import MIB, DeviceArray, eventually, keep_busy, run_python, stopped


def test_a_reserve_shows_its_progress_and_the_callbacks_exception_ends_it():
    pool, seen = pinpool.Pool(max_pinned="1T", reserve_chunk="2M"), []

    def show(done, total):
        seen.append((done, total))
        if len(seen) == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pool.reserve(1 << 40, progress=show)
    assert 0 < seen[0][0] < seen[1][0] == pool.stats().reserved_bytes and seen[0][1] == 1 << 40
    pool.reserve(MIB, progress=show)
    assert seen[-1] == (MIB, MIB)


@pytest.fixture
def answers_ctrl_c():
    """A shell starts a job in the background with that signal ignored."""
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


@pytest.mark.parametrize("error", [KeyboardInterrupt, pinpool.CancelledError])
def test_another_thread_allocates_during_a_reserve_and_ends_it(error, answers_ctrl_c):
    pool, main = pinpool.Pool(max_pinned="1T", reserve_chunk="2M"), threading.get_ident()

    def use_and_end():
        eventually(lambda: pool.stats().reserved_bytes)
        pool.alloc(MIB)
        if error is KeyboardInterrupt:
            signal.pthread_kill(main, signal.SIGINT)
        else:
            pool.cancel_waits()

    (thread := threading.Thread(target=use_and_end)).start()
    with pytest.raises(error):
        pool.reserve(1 << 40)
    thread.join()
    assert pool.stats().pinned_bytes == pool.stats().reserved_bytes > 0
    pool.close()


def test_a_child_may_drop_an_excluded_array_and_faults_if_it_reads_one():
    run_python("""
        import os, signal, numpy, pinpool
        array = pinpool.Pool(source="register", fork="exclude").empty(1 << 20)
        for reads in (False, True):
            if not os.fork():
                others = [numpy.ones(1 << 20) for _ in range(8)]
                reads and array.sum()
                del array
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGSEGV * reads
    """)


BUFFERS = {
    "bytearray": lambda: bytearray(b"\5" * 5000),
    "bytes": lambda: bytes([5] * 5000),
    "columns": lambda: np.full((50, 100), 5, np.uint8, order="F"),
    "view": lambda: memoryview(bytearray(b"\5" * 9000))[3:5003],
}


@pytest.mark.parametrize("make", BUFFERS.values(), ids=BUFFERS)
def test_a_with_statement_ends_after_the_recorded_copy(pool, stream, make):
    buffer, device = make(), DeviceArray(5000)
    with pool.register(buffer) as registration:
        keep_busy(stream.handle, 0.1)
        stream.copy(device, registration.address)
        pinpool.record(buffer, stream)
        with pytest.raises(TimeoutError):
            pinpool.wait(buffer, 0)
        assert pool.stats().pinned_bytes >= 5000
    assert pool.stats().streams == pool.stats().pinned_bytes == 0
    assert device.read() == b"\5" * 5000


def test_a_registered_buffer_cannot_move_or_be_registered_again(pool):
    buffer = mmap.mmap(-1, MIB)
    with pool.register(buffer), pool.register(b""):
        with pytest.raises(BufferError):
            buffer.close()
        with pytest.raises(pinpool.InvalidError, match="overlap"):
            pool.register(memoryview(buffer)[9:10])
        with pytest.raises(pinpool.BusyError, match="registered"):
            pool.close()
    buffer.close()
    with pytest.raises(pinpool.InvalidError, match="contiguous"):
        pool.register(np.ones(9)[::2])
    with pytest.raises(pinpool.BudgetError):
        pinpool.Pool(max_pinned="4K").register(bytearray(MIB))


@pytest.mark.shim
def test_a_registration_that_is_dropped_under_a_copy_keeps_its_buffer(pool, stream):
    registration, device = pool.register(np.full(40 * MIB, 5, np.uint8)), DeviceArray(MIB)
    with stopped(stream.handle):
        stream.copy(device, registration.address)
        pinpool.record(registration.address, stream)
        del registration
        gc.collect()
    pool.trim()
    assert device.read() == b"\5" * MIB and pool.stats().pinned_bytes == 0


def test_a_process_may_exit_while_its_registered_buffer_is_copied():
    run_python("""
        import numpy, pinpool, runtime
        stream, device = runtime.Stream(), runtime.DeviceArray(40 << 20)
        registration = pinpool.Pool().register(numpy.ones(device.size, numpy.uint8))
        for _ in range(100):
            stream.copy(device, registration.address)
        pinpool.record(registration.address, stream)
    """)
