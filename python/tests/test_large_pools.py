"""Reserves, registrations, and what a child gets."""

import gc
import mmap
import os
import signal
import threading

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("lacks", ["", "register", "host_pointers"])
@pytest.mark.simulator("it changes what the driver can do")
def test_the_default_pool_chooses_its_source_at_its_first_pin(lacks):
    said = run_python(
        """
        import pinpool, runtime
        pool = pinpool.default_pool(arenas=2)
        assert runtime.calls_on_this_thread() == 0
        pinpool.default_pool(arenas=2).alloc(5)
        print(pool.report(), pinpool.Pool().report())
        """,
        env=os.environ | {"PINPOOL_SIM_LACKS": lacks},
    )
    assert f"source={'hostalloc' if lacks else 'shared'}, since" in said
    assert "source=hostalloc\n" in said


@pytest.mark.shim
def test_one_rank_may_hold_more_than_its_share_and_gives_that_back():
    run_python("""
        import os, pinpool, torch
        from runtime import MIB, eventually
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        os.environ["LOCAL_WORLD_SIZE"] = str(host // (20 * MIB))
        pinpool.torch.install()
        stats = pinpool.default_pool().stats
        kept = [torch.empty(36 * MIB, dtype=torch.uint8, pin_memory=True) for _ in range(9)]
        kept += pinpool.torch.to_host([torch.ones(9 * MIB)] * 2, pin_memory=True)
        assert stats().pinned_bytes <= 1.05 * 11 * 36 * MIB + 64 * MIB
        kept.append(pinpool.torch.pin_in_place(torch.ones(9 * MIB)))
        loader = pinpool.torch.DataLoader(torch.ones(4, 3 * MIB), num_workers=1, pin_memory=True)
        kept += loader
        assert all(each.is_pinned() for each in kept)
        assert stats().max_pinned_bytes <= 16.1 * MIB
        del kept, loader
        eventually(lambda: stats().pinned_bytes <= stats().max_pinned_bytes)
    """)


@pytest.mark.shim
def test_privately_mapped_weights_are_pinned(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    library.save_file(saved := {name: torch.rand(99999) for name in "ab"}, tmp_path / "file")
    for name, tensor in library.load_file(tmp_path / "file").items():
        assert pinpool.torch.pin_in_place(tensor, read_only=True).is_pinned()
        assert tensor.to("cuda", non_blocking=True).cpu().equal(saved[name])


@pytest.mark.shim
def test_an_old_kernel_leaves_a_private_tensor_unpinned():
    run_python("""
        import ctypes, pinpool, pytest, torch
        torch.ones(1).cuda()
        assert ctypes.CDLL(None).personality(0x20000) >= 0  # UNAME26
        with pytest.warns(pinpool.torch.FallbackWarning, match="share_memory_"):
            assert not pinpool.torch.pin_in_place(torch.ones(9999)).is_pinned()
        assert pinpool.torch.pin_in_place(torch.ones(9999).share_memory_()).is_pinned()
    """)
