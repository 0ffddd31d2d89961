"""install(): what it refuses, and PyTorch's own calls on it."""

import gc
import gzip
import os
import pwd
import re
import threading

import pytest
import torch

import pinpool
from pinpool.torch import _install, _shims
from runtime import CAPTURE_KERNEL, MIB, eventually, run_python, stopped

ACTIVE, PINNED = "active_bytes", "allocated_bytes"
if torch.__version__ < "2.10":
    ACTIVE, PINNED = "allocated_bytes", "reserved_bytes"
pytestmark = pytest.mark.skipif(
    _install.pytorchs_version() < _install.OLDEST, reason="install() needs a later PyTorch"
)


@pytest.mark.parametrize("version", ["2.7.1+cu128", "2.17.0a0+git1", "3.0.0"])
def test_another_pytorch_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(pinpool.UnsupportedError, match=r"supports PyTorch 2\.8 to 2\.16"):
        pinpool.torch.install()
    assert _install._shim is None


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-c++", r"found no C\+\+"), ("false", "could not compile")]
)
def test_a_missing_or_failing_compiler_is_a_clear_error(monkeypatch, tmp_path, compiler, message):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_install, "_PREBUILT", tmp_path)
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(pinpool.UnsupportedError, match=message):
        pinpool.torch.install()
    assert _install._shim is None
    assert not list(tmp_path.rglob("*.so"))


def test_a_user_with_no_home_gets_as_far_as_the_compiler(monkeypatch):
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(_install, "_PREBUILT", _install._PREBUILT / "absent")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(pinpool.UnsupportedError, match="could not compile"):
        pinpool.torch.install()


@pytest.mark.parametrize(
    ("version", "minors"),
    [
        ("2.14.0+cu130", ["14"]),
        ("2.14.0a0+1a.nv26", ["14", "13"]),
        ("2.14.0.dev2026", ["14", "13"]),
    ],
)
def test_a_nightly_may_have_the_last_releases_interface(monkeypatch, tmp_path, version, minors):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv("CXX", f"""sh -c 'echo "$@" >>{tmp_path}/tried' sh""")
    with pytest.raises(pinpool.UnsupportedError, match="could not compile"):
        _install._compile(tmp_path / "shim.so")
    assert re.findall(r"MINOR=(\d+)", (tmp_path / "tried").read_text()) == minors


def test_a_pytorch_without_its_headers_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_install, "_TORCH", tmp_path)
    with pytest.raises(pinpool.UnsupportedError, match="needs PyTorch's headers"):
        pinpool.torch.install()


def test_the_shim_is_compiled_once_and_again_if_damaged_and_a_ready_one_needs_no_folder(tmp_path):
    program = f"""
        import pathlib, pinpool, runtime, tempfile, torch
        pinpool.torch._install._PREBUILT = pathlib.Path({str(tmp_path)!r})
        tempfile.tempdir = "/dev/null"
        pinpool.torch.install()
        pinpool.torch.install()
        assert not torch.cuda.is_initialized()
        assert "/dev/nvidia" not in open("/proc/self/maps").read()
        assert pinpool.default_pool(max_pinned="2M").stats().pinned_bytes == 0
    """
    cache = tmp_path / "a cache; $(of) 'mine'"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        path = _install._cached_path()
        path.parent.mkdir(parents=True)
        path.write_text("damaged")
        assert run_python(program) == ""
        assert run_python(program, env={**os.environ, "CXX": "no-such-c++"}) == ""
        (tmp_path / f"{path.stem}.gz").write_bytes(gzip.compress(path.read_bytes()))
        patch.setenv("XDG_CACHE_HOME", os.devnull)
        assert run_python(program, env={**os.environ, "CXX": "no-such-c++"}) == ""


def test_a_prebuilt_shim_is_for_the_headers_that_it_was_made_with(tmp_path):
    def fingerprint(has_cxx11_abi=True):
        return _shims.fingerprint(tmp_path, 11, has_cxx11_abi=has_cxx11_abi)

    header = tmp_path / "ATen/core/CachingHostAllocator.h"
    header.parent.mkdir(parents=True)
    header.write_text("struct HostAllocator {};")
    first = fingerprint()
    assert fingerprint() == first != fingerprint(has_cxx11_abi=False)
    header.write_text("struct HostAllocator { int more; };")
    assert fingerprint() != first


def stats():
    return pinpool.default_pool().stats()


def filled(value):
    return torch.empty(MIB, dtype=torch.uint8, pin_memory=True).fill_(value)


def churn():
    assert all(tensor.is_pinned() for tensor in [filled(6) for _ in range(8)])


@pytest.mark.installed
class TestInstalled:
    @pytest.fixture(autouse=True)
    def side(self):
        gc.collect()
        churn()  # so that nothing has to be pinned or loaded behind a stopped stream
        self.device = torch.zeros(MIB, dtype=torch.uint8).cuda()
        self.stream = torch.cuda.Stream()
        torch.cuda.synchronize()

    @pytest.mark.parametrize(
        "pin",
        [
            lambda: torch.ones(1000).pin_memory(),
            lambda: torch.ones(1000).cuda().to("cpu", non_blocking=True),
            lambda: next(iter(torch.utils.data.DataLoader([torch.ones(1000)], pin_memory=True))),
        ],
    )
    def test_pinned_tensors_are_the_pools(self, pin):
        before, tensor = stats().live_bytes, pin()
        assert tensor.is_pinned()
        assert stats().live_bytes == before + 4000
        assert torch.empty(0, pin_memory=True).numel() == 0

    def test_the_stock_loaders_pin_thread_uses_the_pool(self):
        before, data = stats().total_blocks, torch.arange(64.0).view(16, 4)
        loader = torch.utils.data.DataLoader(data, 2, num_workers=2, pin_memory=True)
        copies = [batch.cuda(non_blocking=True) for batch in loader]
        assert torch.cat([copy.cpu() for copy in copies]).equal(data)
        assert stats().total_blocks == before + 8

    @pytest.mark.parametrize("detour", [lambda t: t, lambda t: torch.from_numpy(t.numpy()[1:])])
    def test_a_copy_keeps_its_bytes_when_another_thread_drops_the_tensor(self, detour):
        tensors = [detour(filled(5))]
        target = self.device[: len(tensors[0])]
        with stopped(self.stream.cuda_stream), torch.cuda.stream(self.stream):
            target.copy_(tensors[0], non_blocking=True)
            thread = threading.Thread(target=tensors.clear)
            thread.start()
            thread.join()
            churn()
            assert stats().pending_bytes == MIB
        assert target.cpu().eq(5).all()

    def test_what_came_before_keeps_working(self, from_before_install):
        tensor = from_before_install.pop("tensor")
        assert tensor.is_pinned()
        with stopped(self.stream.cuda_stream), torch.cuda.stream(self.stream):
            self.device.copy_(tensor, non_blocking=True)
            before = torch.cuda.host_memory_stats()[f"{ACTIVE}.current"]
            del tensor
            assert torch.cuda.host_memory_stats()[f"{ACTIVE}.current"] == before
        assert self.device.cpu().eq(5).all()
        if graph := from_before_install.pop("graph", None):  # the simulator has none
            graph.replay()
            graph.reset()

    def test_host_memory_stats_follow_the_pool(self):
        torch._C._host_emptyCache()
        torch.cuda.reset_peak_host_memory_stats()
        before = torch.cuda.host_memory_stats()
        tensor = torch.empty(100 * MIB, dtype=torch.uint8, pin_memory=True)
        after = torch.cuda.host_memory_stats()
        for key in (f"{ACTIVE}.current", f"{PINNED}.current", f"{PINNED}.peak"):
            assert after[key] - before[key] == tensor.nbytes
        assert after["num_host_alloc"] == before["num_host_alloc"] + 1

    @pytest.mark.gpu(CAPTURE_KERNEL)
    @pytest.mark.parametrize("made_inside", [False, True])
    def test_a_graph_replays_from_a_dead_tensor_and_then_lets_go(self, made_inside):
        before, graph = stats().held_bytes, torch.cuda.CUDAGraph()
        tensors = [] if made_inside else [filled(5)]
        with torch.cuda.graph(graph):
            self.device.copy_(tensors.pop() if tensors else filled(5), non_blocking=True)
        for _ in range(2):
            churn()
            self.device.zero_()
            graph.replay()
            assert self.device.eq(5).all()
        assert made_inside or stats().held_bytes >= MIB
        del graph
        eventually(lambda: stats().held_bytes <= before)

    @pytest.mark.gpu(CAPTURE_KERNEL)
    def test_a_tensor_may_die_in_a_capture_of_a_stream_that_it_used(self):
        before, tensor, graph = stats().live_bytes, filled(5), torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            self.device.copy_(tensor, non_blocking=True)
        with torch.cuda.graph(graph, stream=self.stream):
            del tensor
            self.device += 1
        assert stats().live_bytes == before
        graph.replay()
        assert self.device.eq(6).all()

    @pytest.mark.parametrize("priority", [None, 0, -2])
    def test_growth_does_not_wait_for_pytorchs_work_and_shrinks_without_it(self, priority):
        def pinned_after(size):
            torch.empty(size * MIB, dtype=torch.uint8, pin_memory=True)
            return stats().pinned_bytes

        torch.cuda.synchronize()
        torch._C._host_emptyCache()
        before, stream = stats().pinned_bytes, torch.cuda.default_stream()
        pinned_after(96)
        with stopped(stream if priority is None else torch.cuda.Stream(priority=priority)):
            assert pinned_after(160) == before + 256 * MIB
        assert pinned_after(400) == before + 400 * MIB

    @pytest.mark.parametrize(("budget", "is_kept"), [("64M", True), ("4M", False)])
    def test_a_forked_child_keeps_a_tensor_or_the_budget_warns(self, budget, is_kept):
        output = run_python(f"""
            import os, pinpool, torch
            pinpool.torch.install(max_pinned="{budget}")
            staged = torch.full((1 << 20,), 7.0).pin_memory()
            reading, writing = os.pipe()
            if not os.fork():
                os._exit(os.read(reading, 1) and int((staged.numpy() != 7).any()))
            del staged
            later = [torch.zeros(3 << 17, pin_memory=True) for _ in range(2)]
            os.write(writing, b"x")
            assert (os.wait()[1] == 0) == {is_kept}
        """)
        assert output.count("a forked child may still read") == (not is_kept)

    @pytest.mark.skipif(_install.pytorchs_version() < (2, 14), reason="needs PyTorch 2.14")
    def test_the_memory_snapshot_keeps_pytorchs_own_blocks(self):
        run_python("""
            import pinpool, torch
            torch.cuda.memory._record_memory_history(record_pinned_host_memory=True)
            kept = torch.empty(1 << 20, pin_memory=True)
            before = torch.cuda.memory._snapshot()["host_segments"]
            pinpool.torch.install()
            assert torch.cuda.memory._snapshot()["host_segments"] == before != []
        """)

    @pytest.mark.parametrize("source", ["register", "vmm"])
    def test_the_other_sources_are_pinned_to_pytorch(self, source):
        program = f"""
            import pinpool, torch
            pinpool.torch.install(source={source!r})
            tensor = torch.arange(5 << 20).pin_memory()
            assert tensor.is_pinned() and tensor[4 << 20 :].is_pinned()
            assert tensor.cuda(non_blocking=True).cpu().equal(tensor)
            assert pinpool.default_pool().stats().live_bytes == tensor.nbytes
        """
        assert run_python(program) == ""

    def test_a_thread_with_the_gil_does_not_queue_behind_a_waiter_that_needs_it(self):
        program = """
            import pinpool, threading, torch
            from runtime import MIB, eventually
            pinpool.torch.install(max_pinned="16M", reserve="16M")
            pool = pinpool.default_pool()
            kept = [pool.alloc(10 * MIB)]

            def make_small_tensors():
                eventually(lambda: pool.stats().waiters == 1)
                for _ in range(5000):
                    torch.tensor([1, 2, 3], pin_memory=True)
                kept.clear()

            threading.Thread(target=make_small_tensors).start()
            pool.alloc(10 * MIB, timeout=60)  # the main thread's wait takes the GIL for signals
            assert pool.stats().total_waits == 1
        """
        assert run_python(program) == ""
