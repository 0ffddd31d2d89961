"""The shim, driven from C++ as PyTorch's operators and graphs drive it."""

import ctypes
import subprocess
from ctypes import c_int64, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch

import pinpool
from runtime import KIB, MIB, DeviceArray, eventually, run_python, stopped

pytestmark = pytest.mark.installed
with_graph_hooks = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs PyTorch 2.11")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    library, root = tmp_path_factory.mktemp("host") / "host.so", Path(torch.__file__).parent
    source = Path(__file__).with_name("host_allocator.cpp")
    flags = [f"-I{root}/include", f"-L{root}/lib", "-ltorch_cpu", "-lc10"]
    flags += [f"-DPYTORCH_MINOR={torch.__version__.split('.')[1]}"]
    subprocess.run(
        ["c++", "-std=c++20", "-fPIC", "-shared", "-o", library, source, *flags], check=True
    )
    host = ctypes.CDLL(str(library))
    host.allocate.restype = host.address_of.restype = c_void_p
    host.allocate.argtypes = c_size_t, ctypes.c_char_p, c_size_t
    host.address_of.argtypes = host.release.argtypes = (c_void_p,)
    host.name_stream.argtypes = c_void_p, c_void_p, c_int64
    host.begin_graph.argtypes = (c_int64,)
    return host


def allocate(host, size, value=5):
    pointer = host.allocate(size, None, 0)
    ctypes.memset(host.address_of(pointer), value, size)
    return pointer, host.address_of(pointer)


def stats():
    return pinpool.default_pool().stats()


def test_a_stream_named_before_the_copy_protects_it(host, stream):
    device, (pointer, address) = DeviceArray(MIB), allocate(host, MIB)
    assert host.name_stream(address + 100, None, stream.handle)
    with stopped(stream.handle):
        stream.copy(device, address)
        host.release(pointer)
        host.release(allocate(host, MIB, 6)[0])
        assert stats().pending_bytes == MIB
    assert device.read() == b"\5" * MIB


def test_foreign_memory_is_ignored_and_a_pools_buffer_is_recorded(host, pool, stream):
    assert not host.name_stream(ctypes.create_string_buffer(8), 12345, stream.handle)
    assert not host.name_stream(None, None, stream.handle)
    buffer = pool.alloc(KIB)
    with stopped(stream.handle):
        assert host.name_stream(buffer.address, None, stream.handle)
        del buffer
        assert pool.stats().pending_bytes == KIB


def test_a_use_named_under_capture_is_the_graphs(host, stream):
    pointer, address = allocate(host, KIB)
    before = stats().held_bytes
    with stream.capturing() as destroy_graph:
        host.name_stream(address, None, stream.handle)
    host.release(pointer)
    assert stats().held_bytes == before + KIB
    destroy_graph()


@with_graph_hooks
def test_what_is_allocated_under_capture_is_the_graphs_with_no_stream_named(host, stream):
    eventually(lambda: stats().held_bytes == 0)
    host.begin_graph(-1)
    current = torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))
    with current, stream.capturing() as destroy_graph:
        host.release(allocate(host, KIB)[0])
    host.end_graph()
    assert stats().held_bytes == KIB
    destroy_graph()


@with_graph_hooks
def test_a_graphs_temporaries_are_reused_in_that_graph_alone(host, stream):
    addresses, current = set(), torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))
    host.begin_graph(stream.handle)
    with current, stream.capturing() as destroy_graph:
        for _ in range(50):
            pointer, address = allocate(host, 4 * MIB)
            addresses.add(address)
            host.release(pointer)
    pointer, elsewhere = allocate(host, 4 * MIB)
    host.end_graph()
    host.release(pointer)
    destroy_graph()
    assert len(addresses) == 1 and elsewhere not in addresses


def test_a_free_waits_for_the_end_of_a_later_capture(host, stream):
    before = stats().live_bytes
    pointer, address = allocate(host, KIB)
    with stopped(stream.handle):
        host.name_stream(address, None, stream.handle)
        host.begin_graph(-1)
        with stream.capturing() as destroy_graph:
            host.release(pointer)
            assert stats().live_bytes == before + KIB
        host.end_graph()
        if torch.__version__ < "2.11":  # which does not tell of the end
            host.release(allocate(host, KIB)[0])
        assert (stats().live_bytes, stats().pending_bytes) == (before, KIB)
    destroy_graph()


def test_the_budget_is_pytorchs_out_of_memory_error(host):
    message = ctypes.create_string_buffer(500)
    assert host.allocate(1 << 50, message, len(message)) is None
    assert b"max_pinned" in message.value


def test_the_figures_count_from_their_reset(host):
    def read():
        figures = (c_int64 * 12)()
        host.read_stats(figures)
        return list(figures)

    host.empty_cache_and_reset()
    before = read()
    host.release(allocate(host, 200 * MIB)[0])
    pointer, _ = allocate(host, 100 * MIB)
    change = [now - then for now, then in zip(read(), before, strict=True)]
    active, pinned = [100 * MIB, 200 * MIB, 300 * MIB, 200 * MIB], [200 * MIB] * 3 + [0]
    assert change == [*active, *pinned, 1, 1, 1, 0]
    host.release(pointer)
    host.empty_cache_and_reset()
    assert read() == before


def test_a_child_forked_before_cuda_began_can_pin(host, tmp_path):
    program = f"""
        import ctypes, os, pinpool, torch
        pinpool.torch.install(max_pinned="8M", trace="{tmp_path}/trace.json")
        assert not torch.cuda.is_initialized()
        host = ctypes.CDLL({host._name!r})
        host.allocate.restype = ctypes.c_void_p
        if os.fork() == 0:
            os._exit(not host.allocate(100, None, 0) or bool(host.allocate(9 << 20, None, 0)))
        assert os.wait()[1] == 0
    """
    run_python(program)
